//! What to do to each reservation. Nothing here calls the server.
//!
//! A file never frees an address: a line can be lost in a merge while the device still has it.

use cidrd::{AdoptRequest, Allocation, Cidr, wire::listed};

use super::{comparison::Comparison, declared::Key, file::Reservation, mark};

pub struct Step<'a> {
    pub key: &'a Key,
    pub action: Action<'a>,
}

pub enum Action<'a> {
    Create(AdoptRequest),
    Update(&'a Allocation, AdoptRequest),
    Unchanged,
    /// A Node or a pod has taken it up, and replaced the labels or the description that the file gives.
    InUse,
    /// For this reason. To `diff` it is only drift.
    Refuse(String),
    /// The file no longer names it.
    Keep(&'a Allocation),
}

/// A step for each reservation that the file declares, in its order.
pub fn declared(comparison: &Comparison) -> Vec<Step<'_>> {
    let mut entries = Vec::from_iter(&comparison.declared.reservations);
    entries.sort_by_key(|(_, entry)| entry.position);
    entries.into_iter().map(|(key, entry)| Step { key, action: action(comparison, key, &entry.value) }).collect()
}

fn action<'a>(comparison: &'a Comparison, key: &Key, reservation: &Reservation) -> Action<'a> {
    let Reservation { blocks, labels, description, .. } = reservation;
    if let Some(reason) = comparison.cooling.get(key) {
        return Action::Refuse(reason.clone());
    }
    let held = comparison.allocations.get(key);
    let mut wanted = AdoptRequest::new(&key.1, blocks.iter().copied()).space(&key.0);
    (wanted.labels, wanted.description) = (labels.iter().collect(), description.clone());
    // Even an empty mark tells `plan` that this is a reservation.
    let mark = comparison.mark_after(held.and_then(mark::of_allocation)).or(comparison.marks.own());
    wanted.labels.insert(mark::LABEL, mark.unwrap_or_default());
    // Whoever takes the owner or an address after it was read here keeps it.
    (wanted.keep_held, wanted.refuse_overlap) = (true, true);

    let Some(held) = held else { return Action::Create(wanted) };
    if let dropped @ [_, ..] = &Vec::from_iter(held.cidrs().filter(|cidr| !blocks.contains(cidr)))[..] {
        let fix = "apply never frees an address, so release it first";
        return Action::Refuse(format!("it holds {}, which the file does not give it; {fix}", listed(dropped)));
    }
    if held.uid.is_some() {
        let has_labels = labels.iter().all(|(key, value)| held.labels.get(key) == Some(value));
        return if gains_a_block(held, blocks) {
            Action::Refuse(format!("it is in use with only {}, so it cannot gain a block", listed(held.cidrs())))
        } else if has_labels && (description.is_empty() || *description == held.description) {
            Action::Unchanged
        } else {
            Action::InUse
        };
    }
    let has_notes = held.labels == wanted.labels && held.description == wanted.description && held.expiry.is_none();
    if has_notes && !gains_a_block(held, blocks) { Action::Unchanged } else { Action::Update(held, wanted) }
}

pub fn gains_a_block(held: &Allocation, wanted: &[Cidr]) -> bool {
    wanted.len() > held.blocks.len()
}

/// A step for each reservation that the file made and no longer names.
pub fn leftovers(comparison: &Comparison) -> impl Iterator<Item = Step<'_>> {
    let Comparison { declared, marks, allocations, .. } = comparison;
    let made = allocations.iter().filter(|(_, held)| marks.contains(mark::of_allocation(held)));
    let left = made.filter(|(key, _)| !declared.reservations.contains_key(key));
    left.map(|(key, held)| Step { key, action: Action::Keep(held) })
}
