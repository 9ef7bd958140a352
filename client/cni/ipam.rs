//! What the two modes have in common.

use std::net::IpAddr;

use crate::{address::Address, attachment::Attachment, error::Error};

/// One way to give addresses to pods.
pub trait Ipam {
    async fn add(&self, attachment: &Attachment) -> Result<Vec<Address>, Error>;
    async fn del(&self, attachment: &Attachment) -> Result<(), Error>;
    /// A DEL that no runtime sent. It looks again under the attachment's lock, and returns whether it freed.
    async fn free_if_ended(&self, attachment: &Attachment) -> Result<bool, Error>;
    /// Fails unless the attachment holds addresses that `verify` accepts. If the server gives no answer, or has them
    /// for nobody, the host's own record decides.
    async fn check(
        &self,
        attachment: &Attachment,
        verify: impl Fn(&[IpAddr]) -> Result<(), Error>,
    ) -> Result<(), Error>;
    /// The network's attachments on this host, and an error if there may be more.
    async fn attachments(&self) -> (Vec<Attachment>, Option<Error>);
    /// Brings the host's state up to date, if the server can be reached.
    async fn refresh(&self) -> Result<(), Error>;
    /// Records addresses that a running pod already has.
    async fn adopt(&self, attachment: &Attachment) -> Result<(), Error>;
}
