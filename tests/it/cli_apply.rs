//! The plan in a file: apply, diff and plan.
