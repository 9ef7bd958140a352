//! What the Node controller knows: its settings, the Nodes, and the server's records. It is all plain data.

pub mod flags;
pub mod index;
pub mod instance;
pub mod node;
pub mod settings;
pub mod source;
pub mod state;
