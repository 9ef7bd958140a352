//! Which changes to pools a caller may make. None may widen what it can reach, or alter a pool outside its scope.
//!
//! A refusal never names a pool that the request did not, since the caller may not see it.

use std::iter;

use cidrd::{CreatePoolRequest, DeletePoolRequest, PoolField, PoolSpec, UpdatePoolRequest};

use super::scope::{Denied, Scope};
use crate::ledger::Ledger;

impl Scope {
    pub fn check_create_pool(&self, ledger: &Ledger, request: &CreatePoolRequest) -> Result<(), Denied> {
        let spec = &request.spec;
        // Carving takes from the parent.
        iter::once(&spec.name).chain(&spec.parent).try_for_each(|pool| self.check_pool(&spec.space, pool))?;
        if let Some(owner) = &request.reservation {
            self.check_owner(ledger, &spec.space, owner)?;
            let held = ledger.held_by(&spec.space, owner);
            let pools = held.iter().flat_map(|held| &held.blocks).filter_map(|block| block.pool.as_ref());
            self.check_all(spec, pools, || format!("take a range from the pool that {owner:?} is in"))?;
        }
        self.check_new_ranges(ledger, spec)?;
        if request.absorb { self.check_siblings(ledger, spec, spec.parent.as_ref()) } else { Ok(()) }
    }

    pub fn check_update_pool(&self, ledger: &Ledger, request: &UpdatePoolRequest) -> Result<(), Denied> {
        let spec = &request.spec;
        self.check_pool(&spec.space, &spec.name)?;
        let Some(current) = ledger.pool_spec(&spec.space, &spec.name) else { return Ok(()) };
        let parent = if request.reparent { &spec.parent } else { &current.parent };
        let is_moved = *parent != current.parent;
        if is_moved {
            parent.iter().try_for_each(|parent| self.check_pool(&spec.space, parent))?;
            self.check_all(spec, &current.parent, || format!("take pool {:?} from its parent", spec.name))?;
        }
        // A pool that grows takes from its parent, or takes in the blocks that are held in its new ranges.
        let is_new = |&range| !current.ranges.iter().any(|had| had.contains(range));
        let grows = request.fields.contains(&PoolField::Ranges) && spec.ranges.iter().any(is_new);
        if grows {
            self.check_all(spec, parent, || format!("take more from the parent of pool {:?}", spec.name))?;
            self.check_new_ranges(ledger, spec)?;
        }
        if request.absorb {
            self.check_siblings(ledger, if grows { spec } else { current }, parent.as_ref())
        } else {
            Ok(())
        }
    }

    /// A pool that moves up by itself takes its ranges out of each pool on the way.
    pub fn check_pools_left(&self, ledger: &Ledger, request: &UpdatePoolRequest) -> Result<(), Denied> {
        let spec = &request.spec;
        let parent_of = |name: &str| ledger.pool_spec(&spec.space, name)?.parent.as_ref();
        let ancestors = iter::successors(parent_of(&spec.name).filter(|_| request.reparent), |name| parent_of(name));
        let left = ancestors.take_while(|&name| Some(name) != spec.parent.as_ref());
        self.check_all(spec, left, || format!("take pool {:?} out of a pool that is not its own", spec.name))
    }

    pub fn check_delete_pool(&self, ledger: &Ledger, request: &DeletePoolRequest) -> Result<(), Denied> {
        self.check_pool(&request.space, &request.name)?;
        let Some(spec) = ledger.pool_spec(&request.space, &request.name).filter(|_| request.dissolve) else {
            return Ok(());
        };
        let heirs = children_in(ledger, spec, Some(&spec.name)).chain(&spec.parent);
        self.check_all(spec, heirs, || format!("dissolve pool {:?}, whose parent or child is not its own", spec.name))
    }

    fn check_siblings(&self, ledger: &Ledger, spec: &PoolSpec, parent: Option<&String>) -> Result<(), Denied> {
        self.check_all(spec, children_in(ledger, spec, parent), || "absorb a pool that is not its own".into())
    }

    fn check_all<'a>(
        &self,
        spec: &PoolSpec,
        pools: impl IntoIterator<Item = &'a String>,
        what: impl FnOnce() -> String,
    ) -> Result<(), Denied> {
        self.check(self.pools.is_none() || pools.into_iter().all(|pool| self.has_pool(&spec.space, pool)), what)
    }

    /// A pool takes in the blocks that are held inside its ranges, and its admins could then release them.
    fn check_new_ranges(&self, ledger: &Ledger, spec: &PoolSpec) -> Result<(), Denied> {
        // An owner prefix guards other owners wherever their blocks are, but not from being adopted over.
        if !self.adopts_only_in_pools && (self.pools.is_none() || self.has_owner_bound()) {
            return Ok(());
        }
        spec.ranges.iter().try_for_each(|&range| {
            // A larger block stays outside the pool, but a confined caller could then adopt inside it.
            let is_safe = |(block, holder): (_, std::sync::Arc<_>)| {
                self.sees(&holder) || !(range.contains(block) || self.adopts_only_in_pools)
            };
            self.check(ledger.holders_outside_pools(&spec.space, range).all(is_safe), || {
                format!("put {range} in a pool, since someone outside its scope holds a block there")
            })
        })
    }
}

/// The children of `parent`, or the pools at the top, that overlap the ranges of `spec`.
fn children_in<'a>(
    ledger: &'a Ledger,
    spec: &'a PoolSpec,
    parent: Option<&'a String>,
) -> impl Iterator<Item = &'a String> {
    let overlapping = spec.ranges.iter().flat_map(|&range| ledger.pools_overlapping(&spec.space, range));
    overlapping.filter(move |other| other.parent.as_ref() == parent).map(|other| &other.name)
}
