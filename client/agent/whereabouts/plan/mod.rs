//! From what the cluster and the server have, to what a move must change.
//!
//! - `definition` finds and replaces the `ipam` section of a NetworkAttachmentDefinition, and `network` reads its keys.
//! - `group` gathers the networks that must move together, `layout` gives them pools, and `creation` asks for those.
//! - `records` is who has which address, by whereabouts and by Multus.
//! - `adoption` turns those into allocations, and `hand_back` does the reverse.

pub mod adoption;
pub mod creation;
pub mod definition;
pub mod group;
pub mod hand_back;
pub mod layout;
pub mod network;
pub mod records;
#[cfg(test)]
mod tests;

pub struct Settings {
    pub cluster_name: String,
    pub cluster_id: String,
    /// For networks with no `network_name`.
    pub space: String,
    pub pool_prefix: String,
    /// The hosts' whereabouts.conf.
    pub defaults: Option<serde_json::Map<String, serde_json::Value>>,
    pub drop_static_addresses: bool,
    pub whereabouts_namespace: Option<String>,
}
