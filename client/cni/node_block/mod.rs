//! Node-block mode: the host has one block of each family from the server, and serves pods from it by itself.

mod blocks;
mod leases;

use std::{net::IpAddr, path::PathBuf};

use cidrd::{Cidr, wire::listed};
use tokio::time::Instant;

use self::{
    blocks::Blocks,
    leases::{Lease, Leases},
};
use crate::{
    address::Address,
    attachment::Attachment,
    config::Config,
    error::{Code, Error, warn},
    files::{self, Survive, digest},
    host::Host,
    ipam::Ipam,
    result_cache::{self, CachedResult},
};

pub struct NodeBlock<'a> {
    config: &'a Config,
    host: &'a Host,
    /// One for a whole space, so that networks which share a block never share an address.
    folder: PathBuf,
    blocks: Blocks<'a>,
}

impl<'a> NodeBlock<'a> {
    pub fn new(config: &'a Config, host: &'a Host) -> Result<Self, Error> {
        let folder = files::folder(host.folder.join(digest(&format!("node-block {}", config.ipam.space))))?;
        Ok(Self { config, host, blocks: Blocks::new(config, host, &folder), folder })
    }

    pub async fn adopt_blocks(&self) -> Result<Vec<Cidr>, Error> {
        self.blocks.adopt().await
    }

    async fn leases(&self) -> Result<Leases, Error> {
        Leases::lock(self.host, &self.folder, self.config.deadline).await
    }

    /// The running pods of this network, as the runtime knows them.
    fn cached_results(&self) -> Result<Vec<CachedResult>, Error> {
        let mut results = result_cache::read_all(&self.config.network)?;
        results.retain(|result| result.attachment.network == self.config.network);
        Ok(results)
    }

    /// The blocks to serve from. `in_use` are addresses of running pods that the cache may not show.
    async fn blocks(&self, in_use: &[IpAddr]) -> Result<Vec<Cidr>, Error> {
        let has_pods = |block: Cidr| {
            let cached = self.cached_results()?.into_iter().flat_map(|result| result.addresses);
            Ok(cached.chain(in_use.iter().copied()).any(|address| block.contains(address.into())))
        };
        self.blocks.get(has_pods).await
    }

    /// Running pods may have addresses in blocks that `dataDir` has never served from: it was wiped, or another plugin
    /// served them. So before the first grant, whatever the runtime has cached in these blocks gets a lease.
    fn rebuild_once(&self, leases: &Leases, blocks: &[Cidr]) -> Result<(), Error> {
        let done = self.folder.join(digest(&format!("{} {blocks:?}", self.config.network))).with_extension("rebuilt");
        if done.exists() {
            return Ok(());
        }
        for CachedResult { path, attachment, addresses } in result_cache::read_all(&self.config.network)? {
            let new = || Lease { attachment: attachment.clone(), addresses: Vec::new(), rebuilt_from: Some(path) };
            let mut lease = leases.get(&attachment)?.unwrap_or_else(new);
            let count = lease.addresses.len();
            for address in addresses.into_iter().filter_map(|address| in_blocks(blocks, address)) {
                if leases.holder(address.address)?.is_none() {
                    lease.addresses.push(address);
                }
            }
            if lease.addresses.len() > count {
                leases.save(&lease)?;
            }
        }
        files::write(&done, &true, Survive::Kill)
    }

    /// The blocks as far as CHECK can tell. It never takes one from the pool.
    async fn blocks_for_check(&self, held: &[IpAddr]) -> Result<Vec<Cidr>, Error> {
        let confirmed = match self.blocks.confirm().await {
            // Another owner's blocks are only ever read.
            Ok(none) if none.is_empty() && self.config.ipam.block_owner.is_some() => self.blocks(held).await,
            confirmed => confirmed,
        };
        confirmed.or_else(|error| {
            warn(format_args!("{error}; answering from the host's own record"));
            self.blocks.known()
        })
    }
}

fn in_blocks(blocks: &[Cidr], address: IpAddr) -> Option<Address> {
    let block = blocks.iter().find(|block| block.contains(address.into()))?;
    Some(Address { address, subnet_length: block.prefix_length(), gateway: None })
}

/// A DEL that has no space to go by.
pub async fn free_in_any_space(host: &Host, attachment: &Attachment, deadline: Instant) -> Result<(), Error> {
    for folder in files::list(&host.folder)?.iter().filter(|folder| Leases::exist_in(host, folder)) {
        Leases::lock(host, folder, deadline).await?.remove(attachment)?;
    }
    Ok(())
}

impl Ipam for NodeBlock<'_> {
    async fn add(&self, attachment: &Attachment) -> Result<Vec<Address>, Error> {
        let blocks = self.blocks(&[]).await?;
        let sets = self.config.ranges.resolve(&blocks)?;
        let leases = self.leases().await?;
        self.rebuild_once(&leases, &blocks)?;
        leases.assign(attachment, &sets)
    }

    async fn del(&self, attachment: &Attachment) -> Result<(), Error> {
        self.leases().await?.remove(attachment)
    }

    async fn check(
        &self,
        attachment: &Attachment,
        verify: impl Fn(&[IpAddr]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let lease = self.leases().await?.get(attachment)?;
        let held = match lease {
            Some(lease) => Vec::from_iter(lease.ips()),
            // With `dataDir` wiped and no ADD since, the runtime's cache is all that the host has.
            None if self.blocks.known()?.is_empty() => {
                let cached = self.cached_results()?.into_iter().find(|it| it.attachment.path() == attachment.path());
                return verify(&cached.map(|cached| cached.addresses).unwrap_or_default());
            }
            None => return verify(&[]),
        };
        let blocks = self.blocks_for_check(&held).await?;
        match held.iter().find(|&&address| in_blocks(&blocks, address).is_none()) {
            Some(address) => Err(Error::new(Code::NotHeld, format!("{address} is in a block that the host has lost"))),
            None => verify(&held),
        }
    }

    async fn attachments(&self) -> (Vec<Attachment>, Option<Error>) {
        let leases = self.leases().await.and_then(|leases| leases.all());
        let attachments = leases.iter().flatten().map(|lease| lease.attachment.clone());
        (attachments.filter(|it| it.network == self.config.network).collect(), leases.err())
    }

    async fn refresh(&self) -> Result<(), Error> {
        self.blocks.confirm().await.map(drop)
    }

    async fn adopt(&self, attachment: &Attachment) -> Result<(), Error> {
        let blocks = self.blocks(&attachment.fixed).await?;
        self.config.ranges.resolve(&blocks)?;
        // What is inside the blocks is protected even if the rest is an error.
        let addresses = Vec::from_iter(attachment.fixed.iter().filter_map(|&address| in_blocks(&blocks, address)));
        if !addresses.is_empty() {
            self.leases().await?.save(&Lease { attachment: attachment.clone(), addresses, rebuilt_from: None })?;
        }
        match attachment.fixed.iter().find(|&&address| in_blocks(&blocks, address).is_none()) {
            Some(address) => {
                Err(Error::new(Code::AddressUnavailable, format!("{address} is not in the host's {}", listed(&blocks))))
            }
            None => Ok(()),
        }
    }
}
