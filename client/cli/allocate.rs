//! `cidrctl allocate`.

use std::time::Duration;

use cidrd::{AllocateRequest, Allocation, BlockRequest, Cidr, Family, Revision};

use crate::{failure::Failure, input, session::Session, terminal::note};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cidrctl allocate web-01 --pool pods                    one block of each family
  cidrctl allocate big --pool pods --ipv4-prefix-length 22
  cidrctl allocate pinned --pool pods --cidr 10.32.9.0/24
  cidrctl allocate trial --pool pods --ttl 30d --description 'Load test'
  cidrctl allocate db-01 --match rack=a                  the server chooses the pool")]
pub struct Flags {
    owner: String,
    /// [default: chosen by the server among the auto_select pools]
    #[arg(long, env = "CIDRD_POOL", value_parser = input::name)]
    pool: Option<String>,
    /// Only these families, in this order [default: those that other flags name, or else all of the pool's]
    #[arg(long, value_name = "ipv4|ipv6", value_delimiter = ',')]
    family: Vec<Family>,
    /// An IPv4 block of this size
    #[arg(long, value_name = "N")]
    ipv4_prefix_length: Option<u8>,
    /// An IPv6 block of this size
    #[arg(long, value_name = "N")]
    ipv6_prefix_length: Option<u8>,
    /// Exactly this block or address
    #[arg(long, value_parser = Cidr::parse_block, value_delimiter = ',')]
    cidr: Vec<Cidr>,
    /// A label for pools' selectors to match; not stored
    #[arg(long = "match", value_name = "KEY=VALUE", value_parser = input::label)]
    match_labels: Vec<(String, String)>,
    /// A label to store
    #[arg(long, value_name = "KEY=VALUE", value_parser = input::label)]
    label: Vec<(String, String)>,
    #[command(flatten)]
    details: Details,
    #[command(flatten)]
    precondition: Precondition,
}

#[derive(clap::Args)]
pub struct Details {
    /// Have the server release it after this long, such as 30d; `update` renews it
    #[arg(long, value_name = "DURATION", value_parser = cidrd::text::parse_duration)]
    ttl: Option<Duration>,
    /// Free text to store
    #[arg(long, value_name = "TEXT", value_parser = input::name)]
    description: Option<String>,
}

impl Details {
    /// The ttl and the description, once the server is known to store them.
    pub async fn checked(self, session: &Session) -> Result<(Option<Duration>, String), Failure> {
        if self.ttl.is_some() || self.description.is_some() {
            session.require_support(if self.ttl.is_some() { "a ttl" } else { "a description" }).await?;
        }
        Ok((self.ttl, self.description.unwrap_or_default()))
    }
}

/// The agent and the plugin label what they hold, and renew nothing.
pub fn warn_of_expiry_in_use(allocation: &Allocation) {
    let is_in_use = ["cidrd.io/cluster-id", "cidrd.io/host"].iter().any(|key| allocation.labels.get(key).is_some());
    if is_in_use && allocation.expiry.is_some() {
        note(format_args!(
            "warning: {:?} belongs to a Node or a pod, and will expire even while in use; `update --no-ttl` prevents that",
            allocation.owner
        ));
    }
}

#[derive(clap::Args)]
pub struct Precondition {
    /// The owner's incarnation
    #[arg(long, value_parser = input::name)]
    pub uid: Option<String>,
    /// Act only if the allocation is at this revision
    #[arg(long, value_name = "N")]
    revision: Option<u64>,
    /// The epoch of that revision
    #[arg(long, value_name = "ID", requires = "revision", value_parser = input::name)]
    epoch: Option<String>,
}

impl Precondition {
    pub fn revision(&self) -> Option<Revision> {
        self.revision.map(|number| Revision::new(self.epoch.as_deref().unwrap_or_default(), number))
    }
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let mut request = AllocateRequest::new(flags.owner).space(&session.space);
    request.blocks = flags.family.into_iter().map(BlockRequest::of).collect();
    for cidr in flags.cidr {
        match request.blocks.iter_mut().find(|block| block.family == Some(cidr.family()) && block.cidr.is_none()) {
            Some(block) => block.cidr = Some(cidr),
            None => request.blocks.push(BlockRequest::exact(cidr)),
        }
    }
    for (family, length) in [(Family::Ipv4, flags.ipv4_prefix_length), (Family::Ipv6, flags.ipv6_prefix_length)] {
        match request.blocks.iter_mut().find(|block| block.family == Some(family)) {
            Some(block) => block.prefix_length = length,
            None => request.blocks.extend(length.map(|length| BlockRequest::sized(family, length))),
        }
    }
    request.pool = flags.pool;
    request.labels = input::labels(flags.label);
    request.match_labels = input::labels(flags.match_labels);
    (request.revision, request.uid) = (flags.precondition.revision(), flags.precondition.uid);
    (request.ttl, request.description) = flags.details.checked(session).await?;
    let allocation = session.client.allocate(request.clone()).await?;
    warn_of_expiry_in_use(&allocation);
    request.warnings(&allocation).iter().for_each(|warning| note(format_args!("warning: {warning}")));
    session.note_dry_run();
    session.out.allocation(&allocation)
}
