//! Which attachment has which address of the host's blocks, in one space and one boot.
//!
//! An attachment's lease is the truth about its addresses. Each address in use also has a link to that lease, so that
//! a free one is found without reading them all. A link whose lease does not list the address is left from a killed
//! call, and counts as free.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, Write},
    net::IpAddr,
    path::{Path, PathBuf},
};

use cidrd::Cidr;
use serde::{Deserialize, Serialize};
use tokio::time::Instant;

use crate::{
    address::{Address, bits_of, from_bits},
    attachment::Attachment,
    config::ranges::RangeSet,
    error::{Code, Error},
    files::{self, Survive, digest},
    host::Host,
};

const LEASES: &str = "attachments";
const LINKS: &str = "addresses";
const GATEWAYS: &str = "gateways";

#[derive(Serialize, Deserialize)]
pub struct Lease {
    pub attachment: Attachment,
    pub addresses: Vec<Address>,
    /// The cached result that it was rebuilt from. Its DEL may never reach us, so it ends when that file goes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rebuilt_from: Option<PathBuf>,
}

/// The leases, locked until this is dropped.
pub struct Leases {
    folder: PathBuf,
    _lock: File,
}

impl Lease {
    pub fn ips(&self) -> impl Iterator<Item = IpAddr> {
        self.addresses.iter().map(|held| held.address)
    }
}

impl Leases {
    pub async fn lock(host: &Host, space_folder: &Path, deadline: Instant) -> Result<Self, Error> {
        let folder = host.folder_for_this_boot(space_folder)?;
        files::folder(folder.join(LEASES))?;
        files::folder(folder.join(LINKS))?;
        Ok(Self { _lock: files::lock(&folder.join("lock"), deadline).await?, folder })
    }

    /// Whether a folder of the host's has leases in this boot.
    pub fn exist_in(host: &Host, space_folder: &Path) -> bool {
        host.path_for_this_boot(space_folder).join(LINKS).is_dir()
    }

    fn path(&self, attachment: &Attachment) -> PathBuf {
        self.folder.join(LEASES).join(attachment.file_name())
    }

    fn link(&self, address: IpAddr) -> PathBuf {
        self.folder.join(LINKS).join(address.to_string())
    }

    /// Removes the lease instead if it has ended.
    fn read(&self, path: &Path) -> Result<Option<Lease>, Error> {
        match files::read::<Lease>(path)? {
            Some(ended) if ended.rebuilt_from.as_deref().is_some_and(files::is_gone) => {
                self.remove(&ended.attachment).map(|()| None)
            }
            lease => Ok(lease),
        }
    }

    pub fn get(&self, attachment: &Attachment) -> Result<Option<Lease>, Error> {
        self.read(&self.path(attachment))
    }

    pub fn all(&self) -> Result<Vec<Lease>, Error> {
        files::read_all(&self.folder.join(LEASES))
    }

    pub fn holder(&self, address: IpAddr) -> Result<Option<Attachment>, Error> {
        let lease = self.read(&self.link(address))?;
        Ok(lease.filter(|lease| lease.ips().any(|held| held == address)).map(|lease| lease.attachment))
    }

    /// Fails if another attachment holds one of its addresses.
    pub fn save(&self, lease: &Lease) -> Result<(), Error> {
        for address in lease.ips() {
            match self.holder(address)? {
                Some(holder) if holder.path() == lease.attachment.path() => continue,
                Some(holder) => {
                    let message = format!("{address} is held by {}", holder.path());
                    return Err(Error::new(Code::AddressUnavailable, message));
                }
                None => {}
            }
            let (link, target) = (self.link(address), Path::new("..").join(LEASES).join(lease.attachment.file_name()));
            files::remove(&link)?;
            std::os::unix::fs::symlink(target, &link).map_err(Error::io(&link))?;
        }
        files::write(&self.path(&lease.attachment), lease, Survive::Kill)
    }

    pub fn remove(&self, attachment: &Attachment) -> Result<(), Error> {
        let lease = files::read::<Lease>(&self.path(attachment)).ok().flatten();
        files::remove(&self.path(attachment))?;
        lease.iter().flat_map(Lease::ips).try_for_each(|address| files::remove(&self.link(address)))
    }

    /// Gives the attachment one address of each set. It keeps those that it has.
    pub fn assign(&self, attachment: &Attachment, sets: &[RangeSet]) -> Result<Vec<Address>, Error> {
        let unavailable = |message: String| Error::new(Code::AddressUnavailable, message);
        let gateways = self.share_gateways(&attachment.network, sets)?;
        let is_on_offer =
            |address| !gateways.contains(&address) && sets.iter().any(|set| set.range_of(address).is_some());
        if let Some(address) = attachment.fixed.iter().find(|&&address| !is_on_offer(address)) {
            let blocks = cidrd::wire::listed(sets.iter().map(|set| set.block));
            return Err(unavailable(format!("{address} is not a pod's address in the host's {blocks}")));
        }
        let held = Vec::from_iter(self.get(attachment)?.iter().flat_map(Lease::ips));
        let mut addresses = Vec::new();
        for set in sets {
            self.check_gateways(set)?;
            let held = held.iter().copied().find(|&held| set.range_of(held).is_some());
            let address = match (held, attachment.fixed_in(set.block.family())) {
                (Some(held), Some(fixed)) if held != fixed => {
                    return Err(unavailable(format!("{fixed} is not {held}, which the attachment holds")));
                }
                (Some(address), _) | (None, Some(address)) => address,
                (None, None) => self.take_next(set, &gateways)?,
            };
            let gateway = set.range_of(address).map(|range| range.gateway);
            addresses.push(Address { address, subnet_length: set.block.prefix_length(), gateway });
        }
        let lease = Lease { attachment: attachment.clone(), addresses, rebuilt_from: None };
        self.save(&lease).map(|()| lease.addresses)
    }

    /// Notes a network's gateways, and returns those of every network, since several can share a block.
    fn share_gateways(&self, network: &str, sets: &[RangeSet]) -> Result<Vec<IpAddr>, Error> {
        let path = self.folder.join(GATEWAYS);
        let own = Vec::from_iter(sets.iter().flat_map(|set| &set.ranges).map(|range| range.gateway));
        let mut all: BTreeMap<String, Vec<IpAddr>> = files::read(&path)?.unwrap_or_default();
        if all.insert(network.to_owned(), own.clone()) != Some(own) {
            files::write(&path, &all, Survive::Kill)?;
        }
        Ok(all.into_values().flatten().collect())
    }

    /// A bridge takes the gateway's address. A pod can have it if it started under other settings.
    fn check_gateways(&self, set: &RangeSet) -> Result<(), Error> {
        for gateway in set.ranges.iter().map(|range| range.gateway).filter(|&it| set.block.contains(it.into())) {
            if let Some(holder) = self.holder(gateway)? {
                let problem = format!("{gateway} is held by {}; set the gateway that it started with", holder.path());
                return Err(Error::config("ipam.gateway", problem));
            }
        }
        Ok(())
    }

    /// The first free address after the last one given, so that a freed one is reused last.
    fn take_next(&self, set: &RangeSet, gateways: &[IpAddr]) -> Result<IpAddr, Error> {
        let cursor = self.cursor(set.block);
        let last = fs::read(&cursor).ok().and_then(|bytes| bytes.try_into().ok()).map(u128::from_be_bytes);
        let mut spans = Vec::from_iter(set.ranges.iter().map(|range| range.bits.clone()));
        if let Some(last) = last
            && let Some(at) = spans.iter().position(|span| span.contains(&last))
        {
            spans.rotate_left(at);
            spans.push(*spans[0].start()..=last);
            spans[0] = last..=*spans[0].end();
            spans[0].next();
        }
        for address in spans.into_iter().flatten().map(|bits| from_bits(set.block.family(), bits)) {
            if set.range_of(address).is_some() && !gateways.contains(&address) && self.holder(address)?.is_none() {
                return move_cursor(&cursor, address).map(|()| address).map_err(Error::io(&cursor));
            }
        }
        Err(Error::new(Code::Full, format!("the host's block {} has no free address", set.block)))
    }

    fn cursor(&self, block: Cidr) -> PathBuf {
        self.folder.join(digest(&block.to_string()))
    }
}

/// In place, which is much cheaper than a new file. A wrong cursor only changes the order of reuse.
fn move_cursor(cursor: &Path, address: IpAddr) -> io::Result<()> {
    File::options().create(true).write(true).truncate(false).open(cursor)?.write_all(&bits_of(address).to_be_bytes())
}
