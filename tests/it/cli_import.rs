//! Bringing in a plan from NetBox, phpIPAM or a workbook.
