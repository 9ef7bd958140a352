//! The host has one block of each family from the server, and serves pods from it by itself.
//!
//! An attachment's record is the truth about its addresses. Each address in use also has a link to that
//! record, so that a free one is found without reading them all. A link whose record does not list the
//! address is left from a killed call, and counts as free.

use std::{
    fs::{self, File},
    net::IpAddr,
    path::PathBuf,
    time::Duration,
};

use cidrd::{AllocateRequest, Allocation, Cidr, Client, Family, ReleaseRequest};
use serde::{Deserialize, Serialize};

use crate::{
    Ipam,
    attachment::Attachment,
    config::Config,
    error::{Code, Error},
    files::{self, Survive, digest},
    host::Host,
    result::Address,
};

/// How long a pod waits for a silent server, once the host has its blocks.
const CHECK_TIMEOUT: Duration = Duration::from_secs(1);

pub struct NodeBlock<'a> {
    config: &'a Config,
    host: &'a Host,
    client: Client,
    owner: String,
    /// The blocks, as the server last confirmed them.
    blocks: PathBuf,
    this_boot: PathBuf,
    records: PathBuf,
    links: PathBuf,
}

#[derive(Serialize, Deserialize)]
struct Record {
    attachment: Attachment,
    addresses: Vec<Address>,
}

impl<'a> NodeBlock<'a> {
    pub fn new(config: &'a Config, host: &'a Host) -> Result<Self, Error> {
        // One folder for a space, so that networks which share a block never share an address.
        let folder = host.folder.join(digest(&format!("node-block {}", config.ipam.space)));
        let owner =
            config.ipam.block_owner.clone().unwrap_or_else(|| format!("cni-block/{}/{}", host.id, config.network));
        let this_boot = host.folder_for_this_boot(&folder)?;
        let (records, links) =
            (files::folder(this_boot.join("attachments"))?, files::folder(this_boot.join("addresses"))?);
        Ok(Self {
            config,
            host,
            client: config.client()?,
            blocks: folder.join(digest(&owner)),
            owner,
            this_boot,
            records,
            links,
        })
    }

    async fn lock(&self) -> Result<File, Error> {
        files::lock(&self.this_boot.join("lock"), self.config.deadline).await
    }

    fn known_blocks(&self) -> Result<Vec<Cidr>, Error> {
        Ok(files::read(&self.blocks)?.unwrap_or_default())
    }

    /// The host's blocks: the server's word if it answers, and otherwise its last.
    async fn current_blocks(&self) -> Result<Vec<Cidr>, Error> {
        let (known, space) = (self.known_blocks()?, &self.config.ipam.space);
        if !known.is_empty() {
            let server =
                self.client.clone().without_retries().with_deadline(CHECK_TIMEOUT.min(self.config.time_left() / 2));
            match server.get_allocation(space, &self.owner).await {
                Ok(held) if !held.iter().flat_map(Allocation::cidrs).eq(known.iter().copied()) => {}
                _ => return Ok(known),
            }
        }
        // One call at a time asks and writes, so that an older answer never replaces a newer one.
        let _lock = files::lock(&self.blocks.with_extension("lock"), self.config.deadline).await?;
        let latest = self.known_blocks()?;
        if latest != known && !latest.is_empty() {
            return Ok(latest);
        }
        if !latest.is_empty() {
            files::write(&self.blocks, &[(); 0], Survive::PowerCut)?;
        }
        let blocks: Vec<_> =
            self.obtain(&self.client.clone().with_deadline(self.config.time_left())).await?.cidrs().collect();
        files::write(&self.blocks, &blocks, Survive::PowerCut)?;
        Ok(blocks)
    }

    async fn obtain(&self, server: &Client) -> Result<Allocation, Error> {
        let ipam = &self.config.ipam;
        if ipam.block_owner.is_some() {
            let missing =
                || Error::new(Code::TryAgainLater, format!("ipam.blockOwner: {:?} holds no block", self.owner));
            return server.get_allocation(&ipam.space, &self.owner).await?.ok_or_else(missing);
        }
        let mut request = AllocateRequest::new(&self.owner).space(&ipam.space).pool(&ipam.pool);
        request.labels = self.host.labels(&self.config.network);
        let allocation = server.allocate(request).await?;
        if let Some(block) = allocation.cidrs().find(|&block| usable(block).is_empty()) {
            server.release(ReleaseRequest::of(&allocation)).await?;
            return Err(Error::config(
                "ipam.pool",
                format!("{:?} grants {block}, which has no room for a gateway and a pod", ipam.pool),
            ));
        }
        Ok(allocation)
    }

    fn record(&self, attachment: &Attachment) -> Result<Option<Record>, Error> {
        files::read(&self.records.join(attachment.file_name()))
    }

    fn holder(&self, address: IpAddr) -> Result<Option<Attachment>, Error> {
        let record = files::read::<Record>(&self.links.join(address.to_string()))?;
        Ok(record
            .filter(|record| record.addresses.iter().any(|held| held.address == address))
            .map(|record| record.attachment))
    }

    fn cursor(&self, block: Cidr) -> PathBuf {
        self.this_boot.join(digest(&block.to_string()))
    }

    /// In place, which is much cheaper than a new file. A wrong cursor only changes the order of reuse.
    fn move_cursor(&self, block: Cidr, address: IpAddr) -> std::io::Result<()> {
        let mut file = File::options().create(true).write(true).truncate(false).open(self.cursor(block))?;
        std::io::Write::write_all(&mut file, &Cidr::from(address).first_bits().to_be_bytes())
    }

    /// The first free address after the last one given, so that a freed one is reused last.
    fn next_free(&self, block: Cidr) -> Result<IpAddr, Error> {
        let all = usable(block);
        let last = fs::read(self.cursor(block)).ok().and_then(|bytes| bytes.try_into().ok()).map(u128::from_be_bytes);
        let start = last.filter(|last| all.contains(last)).and_then(|last| last.checked_add(1)).unwrap_or(*all.start());
        for bits in (start..=*all.end()).chain(*all.start()..start).filter(|bits| all.contains(bits)) {
            let address = address_at(block, bits);
            if self.holder(address)?.is_none() {
                return Ok(address);
            }
        }
        Err(Error::new(Code::Full, format!("the host's block {block} has no free address")))
    }

    /// The caller holds the lock.
    fn assign(&self, attachment: &Attachment, blocks: &[Cidr], only_fixed: bool) -> Result<Vec<Address>, Error> {
        let unavailable = |address, why: String| Error::new(Code::AddressUnavailable, format!("{address} {why}"));
        let is_usable = |block: Cidr, address: IpAddr| {
            block.contains(address.into()) && usable(block).contains(&Cidr::from(address).first_bits())
        };
        if let Some(&address) =
            attachment.fixed.iter().find(|&&address| !blocks.iter().any(|&block| is_usable(block, address)))
        {
            return Err(unavailable(
                address,
                format!("is not a pod's address in the host's {}", cidrd::wire::listed(blocks)),
            ));
        }
        let held: Vec<_> =
            self.record(attachment)?.into_iter().flat_map(|record| record.addresses).map(|held| held.address).collect();
        let mut addresses = Vec::new();
        for &block in blocks {
            let address = match (
                held.iter().copied().find(|&held| is_usable(block, held)),
                attachment.fixed_in(block.family()),
            ) {
                (Some(held), Some(fixed)) if held != fixed => {
                    return Err(unavailable(fixed, format!("is not {held}, which the attachment holds")));
                }
                (Some(held), _) => held,
                (None, Some(fixed)) => match self.holder(fixed)? {
                    Some(holder) => return Err(unavailable(fixed, format!("is held by {}", holder.path()))),
                    None => fixed,
                },
                (None, None) if only_fixed => continue,
                (None, None) => {
                    let address = self.next_free(block)?;
                    self.move_cursor(block, address).map_err(Error::io(self.cursor(block)))?;
                    address
                }
            };
            let gateway = Some(address_at(block, block.first_bits() + 1));
            addresses.push(Address { address, subnet_length: block.prefix_length(), gateway });
        }
        let name = attachment.file_name();
        for Address { address, .. } in addresses.iter().filter(|new| !held.contains(&new.address)) {
            link(PathBuf::from("../attachments").join(&name), self.links.join(address.to_string()))?;
        }
        files::write(
            &self.records.join(name),
            &Record { attachment: attachment.clone(), addresses: addresses.clone() },
            Survive::Kill,
        )?;
        Ok(addresses)
    }
}

fn link(target: PathBuf, path: PathBuf) -> Result<(), Error> {
    files::remove(&path)?;
    std::os::unix::fs::symlink(target, &path).map_err(Error::io(&path))
}

/// All but the network's address, the gateway after it, and the IPv4 broadcast address.
fn usable(block: Cidr) -> std::ops::RangeInclusive<u128> {
    block.first_bits().saturating_add(2)..=block.last_bits().saturating_sub((block.family() == Family::Ipv4).into())
}

fn address_at(block: Cidr, bits: u128) -> IpAddr {
    Cidr::from_bits(block.family(), bits, block.family().width()).address()
}

impl Ipam for NodeBlock<'_> {
    async fn add(&self, attachment: &Attachment) -> Result<Vec<Address>, Error> {
        let blocks = self.current_blocks().await?;
        let _lock = self.lock().await?;
        self.assign(attachment, &blocks, false)
    }

    async fn del(&self, attachment: &Attachment) -> Result<(), Error> {
        let _lock = self.lock().await?;
        let held = self.record(attachment).ok().flatten().into_iter().flat_map(|record| record.addresses);
        files::remove(&self.records.join(attachment.file_name()))?;
        held.into_iter().try_for_each(|held| files::remove(&self.links.join(held.address.to_string())))
    }

    async fn held(&self, attachment: &Attachment) -> Result<Vec<IpAddr>, Error> {
        let Some(record) = self.record(attachment)? else { return Ok(Vec::new()) };
        let (blocks, held) =
            (self.current_blocks().await?, Vec::from_iter(record.addresses.iter().map(|held| held.address)));
        match held.iter().find(|&&address| !blocks.iter().any(|block| block.contains(address.into()))) {
            Some(address) => Err(Error::new(Code::NotHeld, format!("{address} is in a block that the host has lost"))),
            None => Ok(held),
        }
    }

    async fn attachments(&self) -> (Vec<Attachment>, Option<Error>) {
        let paths = files::list(&self.records);
        let records = paths.iter().flatten().filter_map(|path| files::read::<Record>(path).ok()?);
        (records.map(|record| record.attachment).filter(|it| it.network == self.config.network).collect(), paths.err())
    }

    async fn status(&self) -> Result<(), Error> {
        if self.known_blocks()?.is_empty() {
            let trial =
                self.client.clone().without_retries().with_deadline(self.config.time_left()).validate_only(true);
            return self.obtain(&trial).await.map(drop).map_err(|error| Error::new(Code::Unavailable, error.message));
        }
        self.current_blocks().await?.into_iter().try_for_each(|block| self.next_free(block).map(drop))
    }

    async fn adopt(&self, attachment: &Attachment) -> Result<(), Error> {
        let blocks = self.current_blocks().await?;
        let _lock = self.lock().await?;
        self.assign(attachment, &blocks, true).map(drop)
    }
}
