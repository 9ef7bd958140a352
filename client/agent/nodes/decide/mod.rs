//! What to do about a Node. Nothing here does I/O, so the controller, `audit` and the tests all run the same rules.
//!
//! The work on one Node is a [`pass::Pass`]. [`reconcile::decide`] names the next call to make, the caller makes it and
//! hands the reply to the pass, and so on until the decision is to finish.
//!
//! `spec.podCIDRs` can be written only once, and any call can be delayed for any time. So:
//!
//! - Blocks are written to a Node only if the server granted them in the same pass, flagged no conflict, and no other
//!   known Node has them.
//! - Before an allocation is released or taken over, it is read, then the Node is read live, and then the change is
//!   sent with the allocation's revision. That way no delay can free a newer grant.

pub mod action;
mod adopt;
mod annotations;
mod assign;
pub mod host_prefix;
pub mod pass;
pub mod pools;
pub mod problem;
pub mod reconcile;
mod request;
mod status;
pub mod sweep;
#[cfg(test)]
mod tests;
pub mod warnings;
