//! The host's blocks: how it gets them from the server, and when it stops using them.
//!
//! The *known* blocks are those that the server last confirmed. The host serves from them while the server is away.
//! The *lost* blocks are the last that the server denied. The host does not serve from them, but tries to regain them.

use std::{
    fs::File,
    path::{Path, PathBuf},
};

use cidrd::{
    AdoptRequest, AllocateRequest, Allocation, Block, BlockRequest, Cidr, Reason, ReleaseRequest, wire::listed,
};

use crate::{
    config::{Config, Mode, ranges::has_room},
    decide::{blocks_to_keep, holds_all},
    error::{Code, Error, warn},
    files::{self, Survive, digest},
    host::Host,
    result_cache,
};

pub struct Blocks<'a> {
    pub config: &'a Config,
    pub host: &'a Host,
    pub owner: String,
    pub known: PathBuf,
    lost: PathBuf,
}

impl<'a> Blocks<'a> {
    pub fn new(config: &'a Config, host: &'a Host, space_folder: &Path) -> Self {
        let owner =
            config.ipam.block_owner.clone().unwrap_or_else(|| format!("cni-block/{}/{}", host.name, config.network));
        let known = space_folder.join(digest(&owner));
        Self { config, host, owner, lost: known.with_extension("lost"), known }
    }

    fn known(&self) -> Result<Vec<Cidr>, Error> {
        Ok(files::read(&self.known)?.unwrap_or_default())
    }

    fn lost(&self) -> Result<Vec<Cidr>, Error> {
        Ok(files::read(&self.lost)?.unwrap_or_default())
    }

    /// The lost blocks or, if `dataDir` was wiped, the subnets of the pods that run.
    fn to_regain(&self) -> Result<Vec<Cidr>, Error> {
        let (lost, network) = (self.lost()?, &self.config.network);
        if !lost.is_empty() || self.config.ipam.block_owner.is_some() {
            return Ok(lost);
        }
        // Under the same name, another plugin or mode may have served a subnet that many hosts share.
        let is_from_own_block = |Config { ipam, .. }| {
            ipam.mode == Mode::NodeBlock && ipam.block_owner.is_none() && ipam.space == self.config.ipam.space
        };
        let newest = result_cache::read_all(network)?.into_iter().find(|result| {
            result.attachment.network == *network
                && result.attachment.has_netns()
                && result.our_config().is_some_and(is_from_own_block)
        });
        Ok(newest.map(|result| result.subnets).unwrap_or_default())
    }

    /// One call at a time asks for blocks and writes them down, so that an older answer never replaces a newer one.
    pub async fn lock(&self) -> Result<File, Error> {
        files::lock(&self.known.with_extension("lock"), self.config.deadline).await
    }

    pub async fn held_on_server(&self) -> Result<Option<Allocation>, Error> {
        Ok(self.config.client()?.get_allocation(&self.config.ipam.space, &self.owner).await?)
    }

    /// The known blocks, after a brief check with the server. Empty if there are none, or they are lost.
    pub async fn confirm(&self) -> Result<Vec<Cidr>, Error> {
        let known = self.known()?;
        if known.is_empty() {
            return Ok(known);
        }
        match self.config.impatient_client()?.get_allocation(&self.config.ipam.space, &self.owner).await {
            Ok(held) => self.update(known, held.as_ref()).await,
            Err(error) if error.is_unavailable() => Ok(known),
            Err(refusal) => Err(refusal.into()),
        }
    }

    /// Like [`Self::confirm`], but it fails while the server is away.
    pub async fn drop_lost(&self) -> Result<(), Error> {
        // An ADD that is under way may have a block from the store that was lost.
        drop(self.lock().await?);
        let known = self.known()?;
        if !known.is_empty() {
            self.update(known, self.held_on_server().await?.as_ref()).await?;
        }
        Ok(())
    }

    /// Brings the known blocks in line with what the server says that the owner holds.
    async fn update(&self, known: Vec<Cidr>, held: Option<&Allocation>) -> Result<Vec<Cidr>, Error> {
        if let Some(held) = held.filter(|held| holds_all(held, &known)) {
            self.warn_of_other_pool(held);
            self.refuse_conflicts(held, |block| Ok(known.contains(&block))).unwrap_or_else(warn);
        }
        let current = blocks_to_keep(&known, held);
        if current == known {
            return Ok(known);
        }
        let _lock = self.lock().await?;
        if self.known()? == known {
            if current.is_empty() {
                files::write(&self.lost, &known, Survive::PowerCut)?;
            }
            files::write(&self.known, &current, Survive::PowerCut)?;
        }
        self.known()
    }

    /// The blocks to serve from. `has_pods` says whether running pods have addresses in a block.
    pub async fn get(&self, has_pods: impl Fn(Cidr) -> Result<bool, Error>) -> Result<Vec<Cidr>, Error> {
        let confirmed = self.confirm().await?;
        if !confirmed.is_empty() {
            return Ok(confirmed);
        }
        let _lock = self.lock().await?;
        let known = self.known()?;
        if !known.is_empty() {
            return Ok(known);
        }
        let allocation = match self.config.ipam.block_owner {
            Some(_) => self.held_on_server().await?.ok_or_else(|| self.owner_holds_nothing(""))?,
            None => self.allocate().await?,
        };
        self.warn_of_other_pool(&allocation);
        let lost = self.lost()?;
        self.refuse_conflicts(&allocation, |block| Ok(!lost.contains(&block) && has_pods(block)?))?;
        for block in &allocation.blocks {
            let is_regained = self.config.ipam.block_owner.is_none() && lost.contains(&block.cidr);
            if !is_regained && !has_pods(block.cidr)? {
                self.refuse_if_paused(block).await?;
            }
        }
        self.start_using(&allocation)
    }

    /// Makes sure that the server has the blocks that the host last served from, even if no pod runs. Returns them.
    pub async fn adopt(&self) -> Result<Vec<Cidr>, Error> {
        self.drop_lost().await?;
        let _lock = self.lock().await?;
        let last = Some(self.known()?).filter(|known| !known.is_empty()).map_or_else(|| self.to_regain(), Ok)?;
        if last.is_empty() {
            return Ok(last);
        }
        let allocation = match self.held_on_server().await? {
            Some(held) if holds_all(&held, &last) => held,
            Some(held) => {
                let (last, held) = (listed(&last), listed(held.cidrs()));
                let message = format!("the host last served from {last}, but {:?} holds {held}", self.owner);
                return Err(Error::new(Code::AddressUnavailable, message));
            }
            None if self.config.ipam.block_owner.is_some() => {
                let blocks = Vec::from_iter(last.iter().map(Cidr::to_string)).join(" ");
                let hint = format!("; the host last served from {blocks}, so start the agent or run cidrctl adopt");
                return Err(self.owner_holds_nothing(&hint));
            }
            None => self.adopt_if_free(&last).await?,
        };
        self.refuse_conflicts(&allocation, |_| Ok(false))?;
        // A restored record may show another owner's block as this one's again, so `get` decides when to go back to it.
        if self.config.ipam.block_owner.is_some() {
            Ok(allocation.cidrs().collect())
        } else {
            self.start_using(&allocation)
        }
    }

    /// The caller holds the lock.
    fn start_using(&self, allocation: &Allocation) -> Result<Vec<Cidr>, Error> {
        let blocks = Vec::from_iter(allocation.cidrs());
        files::write(&self.known, &blocks, Survive::PowerCut).map(|()| blocks)
    }

    /// Another host may serve from a block that is flagged as a conflict, so this one never starts to.
    fn refuse_conflicts(
        &self,
        allocation: &Allocation,
        is_in_use: impl Fn(Cidr) -> Result<bool, Error>,
    ) -> Result<(), Error> {
        for block in allocation.blocks.iter().filter(|block| block.conflict).map(|block| block.cidr) {
            if !is_in_use(block)? {
                let problem = format!("{block} of {:?} is in conflict with another owner's block", self.owner);
                return Err(Error::new(Code::TryAgainLater, format!("{problem}; see cidrctl whois {block}")));
            }
        }
        Ok(())
    }

    /// A restored record can show a block that has gone to another host since, so this one does not start to use it.
    pub async fn refuse_if_paused(&self, block: &Block) -> Result<(), Error> {
        // The daemon's credential does not cover the pool of its Node's block. It reads the Node instead.
        let Some(name) = block.pool.as_ref().filter(|&name| name != cidrd::OUT_OF_SCOPE) else { return Ok(()) };
        if self.config.client()?.get_pool(&self.config.ipam.space, name).await?.is_some_and(|pool| pool.spec.paused) {
            let problem = format!("{:?} holds {}, but pool {name:?} is paused", self.owner, block.cidr);
            return Err(Error::new(Code::TryAgainLater, problem));
        }
        Ok(())
    }

    fn warn_of_other_pool(&self, allocation: &Allocation) {
        let pool = &self.config.ipam.pool;
        if !pool.is_empty() && allocation.blocks.iter().all(|block| block.pool.as_ref() != Some(pool)) {
            let blocks = listed(allocation.cidrs());
            warn(format_args!("ipam.pool: {pool:?} has no effect, as {:?} holds {blocks} outside it", self.owner));
        }
    }

    fn owner_holds_nothing(&self, hint: &str) -> Error {
        Error::new(Code::TryAgainLater, format!("ipam.blockOwner: {:?} holds no block{hint}", self.owner))
    }

    /// For exactly these blocks or, with none, for any.
    fn request(&self, blocks: &[Cidr]) -> AllocateRequest {
        let mut request = AllocateRequest::new(&self.owner).space(&self.config.ipam.space).pool(&self.config.ipam.pool);
        request.labels = self.host.labels(&self.config.network);
        request.blocks = blocks.iter().copied().map(BlockRequest::exact).collect();
        request
    }

    async fn allocate(&self) -> Result<Allocation, Error> {
        if let Some(regained) = self.regain().await? {
            return Ok(regained);
        }
        let (ranges, subnets) = (&self.config.ranges, self.config.ranges.subnets());
        let allocation = match self.config.client()?.allocate(self.request(&subnets)).await {
            Err(refusal) if ranges.are_optional && !subnets.is_empty() && !refusal.is_unavailable() => {
                self.config.client()?.allocate(self.request(&[])).await?
            }
            outcome => outcome?,
        };
        if let Some(block) = allocation.cidrs().find(|&block| !has_room(block)) {
            self.config.client()?.release(ReleaseRequest::of(&allocation)).await?;
            let pool = &self.config.ipam.pool;
            let problem = format!("{pool:?} grants {block}, which has no room for a gateway and a pod");
            return Err(Error::config("ipam.pool", problem));
        }
        Ok(allocation)
    }

    /// Pods may still use blocks that the server has forgotten, as it does in a restore. Takes them back if they are free.
    async fn regain(&self) -> Result<Option<Allocation>, Error> {
        let lost = self.to_regain()?;
        if lost.is_empty() || self.config.ranges.resolve(&lost).is_err() {
            return Ok(None);
        }
        match self.config.client()?.allocate(self.request(&lost)).await {
            Ok(regained) => Ok(Some(regained)),
            Err(error) if error.is_unavailable() => Err(error.into()),
            Err(error) if error.reason() == Reason::PoolPaused => match self.adopt_if_free(&lost).await {
                Err(taken) if taken.code == Code::AddressUnavailable => Ok(None),
                adopted => adopted.map(Some),
            },
            Err(_) => Ok(None),
        }
    }

    /// For an owner that holds nothing. Unlike Allocate, Adopt works on a paused pool.
    async fn adopt_if_free(&self, blocks: &[Cidr]) -> Result<Allocation, Error> {
        let mut request = AdoptRequest::new(&self.owner, blocks.iter().copied()).space(&self.config.ipam.space);
        request.labels = self.host.labels(&self.config.network);
        (request.keep_held, request.refuse_overlap) = (true, true);
        let taken = |holder: &str| {
            let message = format!("cannot take back the host's {}: {holder:?} holds it, or a part", listed(blocks));
            Error::new(Code::AddressUnavailable, message)
        };
        let adopted = match self.config.client()?.adopt(request).await {
            Err(error) if error.reason() == Reason::BlockTaken => Err(taken(error.metadata("holder").unwrap_or("")))?,
            adopted => adopted?,
        };
        // Version 0.1.0 of the server ignores `refuse_overlap`, and records the conflict.
        let Some(other) = adopted.conflicts.first() else { return Ok(adopted.allocation) };
        self.config.client()?.release(ReleaseRequest::of(&adopted.allocation)).await?;
        Err(taken(&other.owner))
    }
}
