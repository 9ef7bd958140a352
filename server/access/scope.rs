//! What one caller may see and change.

use cidrd::{AdoptRequest, Allocation, Change, Event, Pool, kubernetes::Owner};

use crate::ledger::Ledger;

/// Each may do all that the one before it may.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Reader,
    Allocator,
    Admin,
}

#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("caller {caller:?} may not {what}; that is set in the server's access file")]
pub struct Denied {
    caller: String,
    what: String,
}

/// A bound of `None` allows everything. A space or a pool that ends in "*" allows all that start so.
#[derive(Debug, Clone, serde::Deserialize, serde::Serialize)]
// A bound that an older leader does not know must not be dropped.
#[serde(deny_unknown_fields)]
pub struct Scope {
    pub name: String,
    pub(super) role: Role,
    pub(super) spaces: Option<Vec<String>>,
    pub(super) pools: Option<Vec<String>>,
    pub(super) owner_prefix: Option<String>,
    /// In place of a prefix: the owners of this cluster's Nodes, pods, workloads and claims.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) cluster: Option<String>,
    /// Makes the caller the host of this Node of `cluster`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) node: Option<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(super) adopts_only_in_pools: bool,
}

fn allows(bound: &Option<Vec<String>>, name: &str) -> bool {
    let matches = |pattern: &String| pattern.strip_suffix('*').map_or(pattern == name, |start| name.starts_with(start));
    bound.as_ref().is_none_or(|patterns| patterns.iter().any(matches))
}

impl Scope {
    pub fn unbounded(name: String) -> Self {
        let (spaces, pools, owner_prefix, cluster, node, adopts_only_in_pools) = Default::default();
        Self { name, role: Role::Admin, spaces, pools, owner_prefix, cluster, node, adopts_only_in_pools }
    }

    pub fn is_unbounded(&self) -> bool {
        self.spaces.is_none() && self.pools.is_none() && !self.has_owner_bound() && !self.adopts_only_in_pools
    }

    pub(super) fn has_owner_bound(&self) -> bool {
        self.owner_prefix.is_some() || self.cluster.is_some()
    }

    pub fn has_pool_bound(&self) -> bool {
        self.pools.is_some()
    }

    pub fn has_pool(&self, space: &str, pool: &str) -> bool {
        allows(&self.spaces, space) && allows(&self.pools, pool)
    }

    pub fn has_owner(&self, owner: &str) -> bool {
        let Some(own) = &self.cluster else {
            return self.owner_prefix.as_ref().is_none_or(|prefix| owner.starts_with(prefix));
        };
        match Owner::parse(owner) {
            Some(
                Owner::Node { cluster, node }
                | Owner::Attachment { cluster, node, .. }
                | Owner::HostBlock { cluster, node, .. },
            ) => cluster == own && self.node.as_ref().is_none_or(|own| node == own),
            Some(Owner::Stable { cluster, .. }) => cluster == own,
            Some(Owner::Claim { cluster, .. } | Owner::InCluster { cluster }) => cluster == own && self.node.is_none(),
            Some(Owner::Gateway(_)) => self.node.is_some(),
            None => false,
        }
    }

    pub fn sees_pool(&self, Pool { spec, .. }: &Pool) -> bool {
        self.has_pool(&spec.space, &spec.name)
    }

    /// A caller with an owner prefix or a cluster sees its owners in any pool, since Adopt can record a block anywhere.
    pub fn sees(&self, allocation: &Allocation) -> bool {
        let is_in_pools =
            || allocation.blocks.iter().filter_map(|block| block.pool.as_ref()).any(|pool| allows(&self.pools, pool));
        allows(&self.spaces, &allocation.space)
            && if self.has_owner_bound() {
                self.has_owner(&allocation.owner)
            } else {
                self.pools.is_none() || is_in_pools()
            }
    }

    pub fn sees_event(&self, event: &Event) -> bool {
        event.allocation.iter().flat_map(Change::sides).any(|allocation| self.sees(allocation))
            || event.pool.iter().flat_map(Change::sides).any(|pool| self.sees_pool(pool))
    }

    pub fn check(&self, is_allowed: bool, what: impl FnOnce() -> String) -> Result<(), Denied> {
        if is_allowed { Ok(()) } else { Err(Denied { caller: self.name.clone(), what: what() }) }
    }

    pub fn check_role(&self, needed: Role) -> Result<(), Denied> {
        self.check(self.role >= needed, || format!("do this, which needs the role {needed:?}").to_lowercase())
    }

    /// Returns its cluster and its Node.
    pub fn check_is_host(&self) -> Result<(&str, &str), Denied> {
        let denied = || Denied { caller: self.name.clone(), what: "do this, which needs the role host".into() };
        self.cluster.as_deref().zip(self.node.as_deref()).ok_or_else(denied)
    }

    pub fn check_cluster(&self, cluster: &str) -> Result<(), Denied> {
        let has_nodes = self.has_owner_bound() && self.has_owner(&format!("node/{cluster}/"));
        self.check(self.is_unbounded() || has_nodes, || format!("speak for cluster {cluster:?}"))
    }

    pub fn check_space(&self, space: &str) -> Result<(), Denied> {
        self.check(allows(&self.spaces, space), || format!("use space {space:?}"))
    }

    pub fn check_pool(&self, space: &str, pool: &str) -> Result<(), Denied> {
        self.check_space(space)?;
        self.check(allows(&self.pools, pool), || format!("use pool {pool:?}"))
    }

    pub fn check_owner(&self, ledger: &Ledger, space: &str, owner: &str) -> Result<(), Denied> {
        self.check_space(space)?;
        self.check(self.has_owner(owner) && (self.is_unbounded() || self.sees_holder(ledger, space, owner)), || {
            format!("use owner {owner:?}")
        })
    }

    /// An adopted block stops every grant under it, so a bounded caller may not put one just anywhere.
    pub fn check_adoption(&self, ledger: &Ledger, request: &AdoptRequest) -> Result<(), Denied> {
        if self.pools.is_none() && !self.adopts_only_in_pools {
            return Ok(());
        }
        let held = ledger.held_by(&request.space, &request.owner);
        for &cidr in request.blocks.iter().filter(|&&cidr| !held.iter().flat_map(|it| it.cidrs()).any(|it| it == cidr))
        {
            let lineage = ledger.pools_around(&request.space, cidr);
            let is_in_own_pool = lineage.first().is_some_and(|home| allows(&self.pools, home));
            self.check(is_in_own_pool || !self.adopts_only_in_pools, || {
                format!("adopt {cidr}, which is in none of its pools (adopt_outside_pools is false)")
            })?;
            // A child may have the very range of its parent.
            let is_foreign = |pool: &str| !(allows(&self.pools, pool) || is_in_own_pool && lineage.contains(&pool));
            self.check(!ledger.pools_covered_by(&request.space, cidr).any(is_foreign), || {
                format!("adopt {cidr}, which covers a whole range of a pool that is not its own")
            })?;
        }
        Ok(())
    }

    pub fn sees_holder(&self, ledger: &Ledger, space: &str, owner: &str) -> bool {
        ledger.held_by(space, owner).is_none_or(|held| self.sees(&held))
    }
}
