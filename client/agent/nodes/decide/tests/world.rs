//! A small model of the server and the API server, which answers the actions of a pass.

use std::{collections::BTreeMap, rc::Rc, time::SystemTime};

use cidrd::{AdoptRequest, AllocateRequest, Allocation, Cidr, Labels, Pool, Reason, Revision};

use crate::nodes::{
    decide::action::{Action, CallError, Holders, Reply},
    model::{node::Node, state::State},
};

pub const CLUSTER_ID: &str = "ours";

#[derive(Default)]
pub struct World {
    pub nodes: BTreeMap<String, Node>,
    /// By owner. The conflict flags are filled in by `get`.
    allocations: BTreeMap<String, Allocation>,
    pub pools: BTreeMap<String, Pool>,
    pub epoch: u32,
    pub revision: u64,
    /// As servers did before the field existed.
    pub ignores_refuse_overlap: bool,
}

/// The blocks that Allocate grants unless the request names one.
pub fn block(at: u8) -> Cidr {
    format!("10.0.{at}.0/24").parse().unwrap()
}

pub const BLOCKS: u8 = 6;

pub fn refusal(reason: Reason) -> CallError {
    CallError { reason: Some(reason), message: reason.to_string(), ..CallError::default() }
}

impl World {
    pub fn get(&self, owner: &str) -> Option<Allocation> {
        let mut held = self.allocations.get(owner)?.clone();
        held.blocks.iter_mut().for_each(|block| block.conflict = self.others_on(block.cidr, owner).next().is_some());
        Some(held)
    }

    pub fn all(&self) -> Vec<Allocation> {
        self.allocations.keys().filter_map(|owner| self.get(owner)).collect()
    }

    pub fn others_on(&self, block: Cidr, owner: &str) -> impl Iterator<Item = &Allocation> {
        let overlaps = move |held: &&Allocation| held.cidrs().any(|cidr| cidr.overlaps(block));
        self.allocations.values().filter(overlaps).filter(move |held| held.owner != owner)
    }

    pub fn put(&mut self, owner: &str, blocks: &[Cidr], uid: Option<String>, labels: Labels) {
        let mut held = Allocation::new("default".into(), owner.into(), SystemTime::UNIX_EPOCH);
        (held.uid, held.labels, held.revision) = (uid, labels, self.next_revision());
        held.blocks = blocks.iter().map(|&cidr| cidr.into()).collect();
        self.allocations.insert(owner.into(), held);
    }

    pub fn remove(&mut self, owner: &str) {
        self.allocations.remove(owner);
    }

    pub fn lose_store(&mut self) {
        self.allocations.clear();
        self.epoch += 1;
    }

    pub fn next_revision(&mut self) -> Revision {
        self.revision += 1;
        Revision::new(self.epoch.to_string(), self.revision)
    }

    /// Brings an agent's cache of the server up to date.
    pub fn fill_cache(&self, state: &mut State) {
        state.load_cache(&self.epoch.to_string(), self.all(), self.pools.values().cloned().collect());
    }

    pub fn call(&mut self, action: &Action) -> Result<Reply, CallError> {
        let held = |world: &Self, owner: &str| Reply::Allocation(world.get(owner).map(Rc::new));
        Ok(match action {
            Action::ReadAllocation { owner, .. } => held(self, owner),
            Action::ReadNode { name, .. } => Reply::Node(self.nodes.get(name).cloned()),
            Action::ReadPool(name) => Reply::Pool(self.pools.get(name).cloned()),
            Action::ReadHolders(block) => Reply::Holders(Holders {
                allocations: self.others_on(*block, "").cloned().collect(),
                has_withheld: false,
            }),
            Action::Allocate(request) => self.allocate(request).map(|()| held(self, &request.owner))?,
            Action::AdoptUnused(request) | Action::AdoptInUse { request, .. } => {
                self.adopt(request).map(|()| held(self, &request.owner))?
            }
            Action::Release { held, .. } if self.get(&held.owner).is_some_and(|now| now.revision == held.revision) => {
                self.remove(&held.owner);
                Reply::Done
            }
            Action::Release { .. } => Reply::Unchanged,
            Action::CreatePool(spec) => {
                let pool = Pool::new(spec.clone(), self.next_revision());
                Reply::Pool(Some(self.pools.entry(spec.name.clone()).or_insert(pool).clone()))
            }
            Action::DeletePool(pool) => self.pools.remove(&pool.spec.name).map_or(Reply::Unchanged, |_| Reply::Done),
            Action::SetPodCidrs { node, grant } => {
                let blocks = Vec::from_iter(grant.cidrs());
                let live = self.nodes.get_mut(&node.name).filter(|live| live.uid == node.uid);
                live.filter(|live| live.blocks.is_empty() || live.blocks == blocks)
                    .ok_or_else(CallError::default)?
                    .blocks = blocks.clone();
                Reply::Done
            }
            Action::SetNetworkAvailable(_) | Action::SetAddresses { .. } => Reply::Done,
        })
    }

    fn allocate(&mut self, request: &AllocateRequest) -> Result<(), CallError> {
        let blocks = match self.get(&request.owner) {
            Some(held) if held.uid.is_some() && held.uid != request.uid => return Err(refusal(Reason::UidConflict)),
            Some(held) if !request.blocks.iter().map(|it| it.family).eq(held.cidrs().map(|it| Some(it.family()))) => {
                return Err(refusal(Reason::OwnerConflict));
            }
            Some(held) if held.uid.is_some() => return Ok(()),
            Some(reserved) => reserved.cidrs().collect(),
            None => {
                let is_free = |block: &Cidr| {
                    self.others_on(*block, "").next().is_none() && !request.avoid.iter().any(|it| it.overlaps(*block))
                };
                let choose = |wanted: &cidrd::BlockRequest| match wanted.pool.as_ref().map(|name| &self.pools[name]) {
                    Some(pool) => Cidr::around(pool.spec.ranges[0].address(), wanted.prefix_length?),
                    None => wanted.cidr.or((0..BLOCKS).map(block).find(is_free)),
                };
                request.blocks.iter().map(choose).collect::<Option<Vec<_>>>().ok_or(refusal(Reason::PoolExhausted))?
            }
        };
        self.put(&request.owner, &blocks, request.uid.clone(), request.labels.clone());
        Ok(())
    }

    fn adopt(&mut self, request: &AdoptRequest) -> Result<(), CallError> {
        let holder = request.blocks.iter().find_map(|&block| self.others_on(block, &request.owner).next());
        if let Some(holder) = holder.filter(|_| request.refuse_overlap && !self.ignores_refuse_overlap) {
            return Err(CallError {
                details: [("holder", holder.owner.clone())].into(),
                ..refusal(Reason::BlockTaken)
            });
        }
        match (self.get(&request.owner), &request.revision) {
            (Some(held), _) if held.uid == request.uid && held.cidrs().eq(request.blocks.clone()) => return Ok(()),
            (Some(held), Some(revision)) if held.revision == *revision => {}
            (Some(held), _) if held.uid.is_some() && held.uid != request.uid => {
                return Err(refusal(Reason::UidConflict));
            }
            (_, Some(_)) => return Err(refusal(Reason::RevisionMismatch)),
            (_, None) => {}
        }
        self.put(&request.owner, &request.blocks, request.uid.clone(), request.labels.clone());
        Ok(())
    }
}
