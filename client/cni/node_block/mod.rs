//! The host has one block of each family from the server, and serves pods from it by itself.
//!
//! An attachment's record is the truth about its addresses. Each address in use also has a link to that
//! record, so that a free one is found without reading them all. A link whose record does not list the
//! address is left from a killed call, and counts as free.

use std::{
    fs::{self, File},
    net::IpAddr,
    path::PathBuf,
};

use cidrd::{AdoptRequest, AllocateRequest, Allocation, BlockRequest, Cidr, Client, Family, Reason, ReleaseRequest};
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    attachment::Attachment,
    config::Config,
    error::{Code, Error, warn},
    files::{self, Survive, digest},
    host::Host,
    ipam::Ipam,
    result::Address,
};

pub struct NodeBlock<'a> {
    config: &'a Config,
    host: &'a Host,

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
        Ok(Self { config, host, blocks: folder.join(digest(&owner)), owner, this_boot, records, links })
    }

    async fn lock(&self) -> Result<File, Error> {
        files::lock(&self.this_boot.join("lock"), self.config.deadline).await
    }

    /// The file of the blocks that the server last denied.
    fn lost_blocks(&self) -> PathBuf {
        self.blocks.with_extension("lost")
    }

    fn known_blocks(&self) -> Result<Vec<Cidr>, Error> {
        Ok(files::read(&self.blocks)?.unwrap_or_default())
    }

    /// One call at a time asks for blocks and writes them down, so that an older answer never replaces a newer one.
    async fn lock_blocks(&self) -> Result<File, Error> {
        files::lock(&self.blocks.with_extension("lock"), self.config.deadline).await
    }

    /// The host's blocks: the server's word if it answers, and otherwise its last. None if they are lost.
    async fn confirmed_blocks(&self) -> Result<Vec<Cidr>, Error> {
        let known = self.known_blocks()?;
        if known.is_empty() {
            return Ok(known);
        }
        match self.config.impatient_client()?.get_allocation(&self.config.ipam.space, &self.owner).await {
            Ok(held) if !held.iter().flat_map(Allocation::cidrs).eq(known.iter().copied()) => {}
            Err(refusal) if !refusal.is_unavailable() => return Err(refusal.into()),
            _ => return Ok(known),
        }
        let _lock = self.lock_blocks().await?;
        if self.known_blocks()? == known {
            files::write(&self.lost_blocks(), &known, Survive::PowerCut)?;
            files::write(&self.blocks, &[(); 0], Survive::PowerCut)?;
        }
        self.known_blocks()
    }

    async fn blocks_to_serve_from(&self) -> Result<Vec<Cidr>, Error> {
        let confirmed = self.confirmed_blocks().await?;
        if !confirmed.is_empty() {
            return Ok(confirmed);
        }
        let _lock = self.lock_blocks().await?;
        let mut blocks = self.known_blocks()?;
        if blocks.is_empty() {
            blocks.extend(self.obtain(&self.config.client()?).await?.cidrs());
            files::write(&self.blocks, &blocks, Survive::PowerCut)?;
        }
        Ok(blocks)
    }

    /// Pods may still use blocks that the server has forgotten, as it does in a restore. Takes them back if they are free.
    async fn regain(&self, server: &Client, mut request: AllocateRequest) -> Result<Option<Allocation>, Error> {
        let Some(lost) = files::read::<Vec<Cidr>>(&self.lost_blocks())? else { return Ok(None) };
        let mut adoption = AdoptRequest::new(&self.owner, lost.iter().copied()).space(&request.space);
        (adoption.labels, adoption.keep_held) = (request.labels.clone(), true);
        request.blocks = lost.into_iter().map(BlockRequest::exact).collect();
        match server.allocate(request).await {
            Ok(regained) => Ok(Some(regained)),
            Err(error) if error.is_unavailable() => Err(error.into()),
            Err(error) if error.reason() == Reason::PoolPaused => {
                if !server.clone().validate_only(true).adopt(adoption.clone()).await?.conflicts.is_empty() {
                    return Ok(None);
                }
                Ok(Some(server.adopt(adoption).await?.allocation))
            }
            Err(_) => Ok(None),
        }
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
        if let Some(regained) = self.regain(server, request.clone()).await? {
            return Ok(regained);
        }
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

/// A DEL that has no space to go by.
pub async fn free_in_any_space(host: &Host, attachment: &Attachment, deadline: Instant) -> Result<(), Error> {
    for this_boot in files::list(&host.folder)?.iter().map(|folder| folder.join("boots").join(&host.boot)) {
        if this_boot.join("addresses").is_dir() {
            let _lock = files::lock(&this_boot.join("lock"), deadline).await?;
            // Its links now lead nowhere, so they count as free.
            files::remove(&this_boot.join("attachments").join(attachment.file_name()))?;
        }
    }
    Ok(())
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
        let blocks = self.blocks_to_serve_from().await?;
        let _lock = self.lock().await?;
        self.assign(attachment, &blocks, false)
    }

    async fn del(&self, attachment: &Attachment) -> Result<(), Error> {
        let _lock = self.lock().await?;
        let held = self.record(attachment).ok().flatten().into_iter().flat_map(|record| record.addresses);
        files::remove(&self.records.join(attachment.file_name()))?;
        held.into_iter().try_for_each(|held| files::remove(&self.links.join(held.address.to_string())))
    }

    async fn check(
        &self,
        attachment: &Attachment,
        verify: impl Fn(&[IpAddr]) -> Result<(), Error>,
    ) -> Result<(), Error> {
        let Some(record) = self.record(attachment)? else { return verify(&[]) };
        let confirmed = match self.confirmed_blocks().await {
            // Another owner's blocks are only ever read.
            Ok(none) if none.is_empty() && self.config.ipam.block_owner.is_some() => self.blocks_to_serve_from().await,
            confirmed => confirmed,
        };
        let blocks = confirmed.or_else(|error| {
            warn(format_args!("{error}; answering from the host's own record"));
            self.known_blocks()
        })?;
        let held = Vec::from_iter(record.addresses.iter().map(|held| held.address));
        match held.iter().find(|&&address| !blocks.iter().any(|block| block.contains(address.into()))) {
            Some(address) => Err(Error::new(Code::NotHeld, format!("{address} is in a block that the host has lost"))),
            None => verify(&held),
        }
    }

    async fn attachments(&self) -> (Vec<Attachment>, Option<Error>) {
        let paths = files::list(&self.records);
        let records = paths.iter().flatten().filter_map(|path| files::read::<Record>(path).ok()?);
        (records.map(|record| record.attachment).filter(|it| it.network == self.config.network).collect(), paths.err())
    }

    async fn refresh(&self) -> Result<(), Error> {
        self.confirmed_blocks().await.map(drop)
    }

    async fn adopt(&self, attachment: &Attachment) -> Result<(), Error> {
        let blocks = self.blocks_to_serve_from().await?;
        let _lock = self.lock().await?;
        self.assign(attachment, &blocks, true).map(drop)
    }
}
