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

// Each layer imports only those below it: rpc over wire over model.
mod model;
mod rpc;
#[cfg(feature = "program")]
mod support;
#[doc(hidden)]
pub mod wire;

pub use model::{
    DEFAULT_SPACE, OUT_OF_SCOPE,
    allocation::{
        AdoptRequest, Adopted, AllocateRequest, Allocation, Block, BlockRequest, Conflict, Expiry, ReleaseOutcome,
        ReleaseRequest, TransferRequest, UpdateAllocationRequest,
    },
    cidr::{AddressError, Cidr, Family, parse_address},
    count::Count,
    event::{Cause, Change, Event, EventKind, History},
    filter::Filter,
    forecast::{Forecast, Outlook},
    labels::Labels,
    pool::{
        AppliedPools, ApplyPoolsRequest, CreatePoolRequest, DeletePoolRequest, Management, Pool, PoolField, PoolKind,
        PoolSpec, SavedPool, Strategy, UpdatePoolRequest, Usage,
    },
    query::{AllocationQuery, FreeQuery, Order},
    revision::Revision,
    selector::{Selector, SelectorError},
    span::Span,
    text::UnknownWord,
    transaction::{Operation, Outcome},
    unheld::{AddressState, FreeBlock, Unheld},
};
// What is hidden is shared by this package's programs, and free to change.
#[doc(hidden)]
pub use model::{cidr_index, kubernetes, limits};
#[doc(hidden)]
pub use rpc::pem;
pub use rpc::{
    backup::{Export, Imported},
    client::Client,
    credentials::Credentials,
    endpoint::{Endpoint, EndpointError},
    error::{Error, Reason},
    lists::{List, Pages},
    pem::CredentialsError,
    watch::Changes,
};
#[cfg(feature = "program")]
#[doc(hidden)]
pub use support::{cell, findings, monitoring, pool_document, program, text};
#[doc(inline)]
pub use wire::proto;
