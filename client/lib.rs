//! The Rust client of cidrd, an IP address management service.
//!
//! ```
//! use cidrd::{AllocateRequest, Client, PoolSpec, ReleaseRequest};
//!
//! # #[cfg(not(feature = "server"))] fn main() {}
//! # #[cfg(feature = "server")] #[tokio::main]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let server = doc_server::start()?;
//! # let url = &server.url;
//! // "http://127.0.0.1:7431", or "unix:/run/cidrd/cidrd.sock"
//! let client = Client::new(url.parse()?);
//! client.create_pool(PoolSpec::new("pods", ["10.32.0.0/12".parse()?])).await?;
//!
//! let grant = client.allocate(AllocateRequest::new("web-01").pool("pods")).await?;
//! assert_eq!(grant.blocks[0].cidr.to_string(), "10.32.0.0/24");
//!
//! // Frees this very grant, and never a later one to the same owner.
//! assert!(client.release(ReleaseRequest::of(&grant)).await?.is_released());
//! # Ok(())
//! # }
//! # #[cfg(feature = "server")]
//! # mod doc_server { include!(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/doc/server.rs")); }
//! ```
//!
//! With `default-features = false` this crate is the client alone. Everything documented here is
//! stable, except [`proto`].

#![warn(missing_docs)]

mod allocation;
mod backup;
mod cidr;
mod client;
mod count;
mod credentials;
mod endpoint;
mod error;
mod event;
mod filter;
mod labels;
mod paging;
mod pool;
mod revision;
mod selector;
mod server;
mod span;
mod text;
mod watch;

// Shared by this package's programs, and free to change.
#[doc(hidden)]
pub mod cidr_index;
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod monitoring;
#[doc(hidden)]
pub mod pem {
    pub use crate::credentials::{read_authorities, read_certificates, read_key, read_text};
}
#[cfg(feature = "program")]
#[doc(hidden)]
pub mod program;
#[doc(hidden)]
pub mod wire;

pub use allocation::{
    AdoptRequest, Adopted, AllocateRequest, Allocation, Block, BlockRequest, Conflict, ReleaseOutcome, ReleaseRequest,
};
pub use backup::{Export, Imported};
pub use cidr::{AddressError, Cidr, Family, parse_address};
pub use client::Client;
pub use count::Count;
pub use credentials::{Credentials, CredentialsError};
pub use endpoint::{Endpoint, EndpointError};
pub use error::{Error, Reason};
pub use event::{Change, Event, EventKind, History};
pub use filter::Filter;
pub use labels::Labels;
pub use paging::List;
pub use pool::{
    CreatePoolRequest, Management, Pool, PoolField, PoolKind, PoolSpec, SavedPool, Strategy, UpdatePoolRequest, Usage,
};
pub use revision::Revision;
pub use selector::{Selector, SelectorError};
pub use span::Span;
pub use text::UnknownWord;
pub use watch::Changes;

/// The space that a request is in unless it names another.
pub const DEFAULT_SPACE: &str = "default";

/// Stands for the name of a pool or an owner that the caller may not see.
pub const OUT_OF_SCOPE: &str = "(out of scope)";

/// The generated gRPC API. The wire format is stable; these Rust types follow prost and tonic, and are not.
#[allow(missing_docs, clippy::doc_overindented_list_items, clippy::doc_lazy_continuation)]
pub mod proto {
    tonic::include_proto!("cidrd.v1");

    /// The service's full name.
    pub const SERVICE: &str = "cidrd.v1.IpamService";

    /// The names of the RPCs.
    pub fn methods() -> impl Iterator<Item = &'static str> {
        include_str!(concat!(env!("OUT_DIR"), "/methods.txt")).lines()
    }

    /// The API's encoded `FileDescriptorSet`.
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}
