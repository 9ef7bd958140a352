//! Keeps what the watches report, and notes which objects each change concerns.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use cidrd::{Event, kubernetes::ClaimKind};
use kube::{Resource, ResourceExt};
use tracing::{info, warn};

use super::inputs::{Input, Served};
use crate::{
    cluster_api::{self, objects::Objects},
    kube::{custom::Custom, events::Subject, watch::Change},
    resources::{
        claim,
        objects::{ADDRESS_CLAIM, ADDRESS_POOL, AddressClaim, AddressPool},
        pool,
        step::{Decision, Pass},
        view::{ClaimId, Identity, Place, View},
    },
};

const CLUSTER_API: [&str; 3] = ["IPAddressClaim", "IPAddress", "Cluster"];

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Key {
    Pool(String),
    Claim(ClaimId),
}

/// What has happened since the loop last looked.
#[derive(Default)]
pub struct PendingChanges {
    pub changed: Vec<Key>,
    /// They wait behind the objects on which work has begun.
    pub created: Vec<Key>,
    /// Something has changed that any waiting object could be waiting for.
    pub wakes_all: bool,
    pub has_changed_pools: bool,
}

pub struct State {
    pub view: View,
    pub news: PendingChanges,
    /// The AddressPools whose usage may differ from their status.
    pub stale_usage: BTreeSet<String>,
    served: Served,
    address_claims: BTreeMap<ClaimId, AddressClaim>,
    cluster_api: Objects,
    /// Whether each kind is defined, once the API server has said.
    defined: HashMap<&'static str, bool>,
}

/// An object's namespace and name.
type Name = (String, String);

impl State {
    pub fn new(identity: Identity, served: Served) -> Self {
        let (news, stale_usage, address_claims, cluster_api, defined) = Default::default();
        Self { view: View::new(identity), news, stale_usage, served, address_claims, cluster_api, defined }
    }

    /// How many of the watches have answered.
    pub fn kinds_known(&self) -> usize {
        self.defined.len()
    }

    pub fn pools(&self) -> impl Iterator<Item = Key> {
        self.view.pools().keys().cloned().map(Key::Pool)
    }

    /// Every name that has a claim, an IPAddress or an allocation.
    pub fn claims(&self) -> impl Iterator<Item = Key> {
        let Objects { claims, addresses, .. } = &self.cluster_api;
        let ids = self.address_claims.keys().chain(claims.keys()).chain(addresses.keys()).chain(self.view.holders());
        ids.cloned().map(Key::Claim)
    }

    pub fn decide(&self, key: &Key, pass: &Pass) -> Decision {
        let (view, is_defined) = (&self.view, |kind| self.defined.get(kind) == Some(&true));
        match key {
            Key::Pool(name) => view.pools().get(name).map(|it| pool::decide(view, it, pass)).unwrap_or_default(),
            // With no definition there are no objects, which says nothing of whether their addresses are in use.
            Key::Claim(id) => match id.kind {
                ClaimKind::Address if is_defined(ADDRESS_CLAIM.name) => {
                    claim::decide(view, id, self.address_claims.get(id), pass)
                }
                ClaimKind::ClusterApi if CLUSTER_API.into_iter().all(is_defined) && self.is_served(&id.namespace) => {
                    cluster_api::decide::decide(view, &self.cluster_api, id, pass)
                }
                _ => Decision::default(),
            },
        }
    }

    fn is_served(&self, namespace: &str) -> bool {
        self.served.namespace.as_ref().is_none_or(|only| only == namespace)
    }

    pub fn subject(&self, key: &Key) -> Option<Subject> {
        Some(match key {
            Key::Pool(name) => ADDRESS_POOL.subject(self.view.pools().get(name)?),
            Key::Claim(id) if id.kind == ClaimKind::Address => ADDRESS_CLAIM.subject(self.address_claims.get(id)?),
            Key::Claim(id) => self.cluster_api.claim_kind.subject(self.cluster_api.claims.get(id)?),
        })
    }

    pub fn follow_server(&mut self, event: &Event) {
        if let Some(change) = &event.pool {
            let place = Place::from(&change.subject().spec);
            match change.after() {
                Some(pool) => self.view.server_pools.insert(place.clone(), pool.clone()),
                None => self.view.server_pools.remove(&place),
            };
            let before = self.news.changed.len();
            self.news.changed.extend(self.view.pools_at(&place).cloned().map(Key::Pool));
            self.news.wakes_all |= self.news.changed.len() > before;
            self.news.has_changed_pools = true;
            self.note_usage(&place.space, change.sides().flat_map(|pool| &pool.spec.parent));
        }
        let Some(change) = &event.allocation else { return };
        let held = change.subject();
        self.news.changed.extend(self.view.set_allocation(held, change.after().is_some()).map(Key::Claim));
        self.note_usage(&held.space, change.sides().flat_map(|it| &it.blocks).flat_map(|block| &block.pool));
        for block in change.before().into_iter().flat_map(|before| before.cidrs()) {
            // An object that shows this block must have it recorded before anyone else is given it.
            let waiting = self.view.unrecorded().overlapping(block);
            self.news.changed.extend(waiting.map(|(_, id)| Key::Claim(id.clone())));
        }
    }

    fn note_usage<'a>(&mut self, space: &str, pools: impl Iterator<Item = &'a String>) {
        for name in pools {
            self.stale_usage.extend(self.view.pools_at(&Place { space: space.into(), name: name.clone() }).cloned());
        }
    }

    pub fn follow_cluster(&mut self, input: Input) {
        let names = |ids: &mut dyn Iterator<Item = &ClaimId>| {
            Vec::from_iter(ids.map(|id| (id.namespace.clone(), id.name.clone())))
        };
        match input {
            Input::Namespace(change) => {
                let known = |it: &Self| it.view.namespaces.keys().map(|name| (String::new(), name.clone())).collect();
                for ((_, name), namespace) in self.updates("Namespace", change, known) {
                    let (before, labels) =
                        (self.view.namespaces.remove(&name), namespace.map(|it| it.labels().clone()));
                    self.news.wakes_all |= before != labels;
                    self.view.namespaces.extend(labels.map(|labels| (name, labels)));
                }
            }
            Input::Pool(change) => {
                let known = |it: &Self| it.view.pools().keys().map(|name| (String::new(), name.clone())).collect();
                for ((_, name), pool) in self.updates(ADDRESS_POOL.name, change, known) {
                    let after = pool.as_ref().map(what_claims_read);
                    self.news.wakes_all |= self.view.set_pool(&name, pool).as_ref().map(what_claims_read) != after;
                    self.news.changed.push(Key::Pool(name));
                }
            }
            Input::AddressClaim(change) => {
                for (name, claim) in self.updates(ADDRESS_CLAIM.name, change, |it| names(&mut it.address_claims.keys()))
                {
                    let id = id(ClaimKind::Address, name);
                    self.view.set_shown(&id, claim.as_ref().and_then(claim::shown));
                    self.news.store(&mut self.address_claims, id, claim);
                }
            }
            Input::Claim(change, kind) => {
                self.cluster_api.claim_kind = kind;
                for (name, claim) in self.updates(kind.name, change, |it| names(&mut it.cluster_api.claims.keys())) {
                    let id = id(ClaimKind::ClusterApi, name);
                    self.news.store(&mut self.cluster_api.claims, id.clone(), claim);
                    self.view.set_shown(&id, self.cluster_api.shown(&id));
                }
            }
            Input::Address(change, kind) => {
                self.cluster_api.address_kind = kind;
                self.cluster_api.are_addresses_stale = matches!(change, Change::Disconnected);
                for (name, address) in self.updates(kind.name, change, |it| names(&mut it.cluster_api.addresses.keys()))
                {
                    let id = id(ClaimKind::ClusterApi, name);
                    self.news.changed.push(Key::Claim(id.clone()));
                    self.news.store(&mut self.cluster_api.addresses, id.clone(), address);
                    self.view.set_shown(&id, self.cluster_api.shown(&id));
                }
            }
            Input::Cluster(change) => {
                let known = |it: &Self| it.cluster_api.clusters.keys().cloned().collect();
                for (name, cluster) in self.updates("Cluster", change, known) {
                    self.set_paused(name, cluster.map(|cluster| cluster.is_paused()));
                }
            }
        }
    }

    fn set_paused(&mut self, name: Name, is_paused: Option<bool>) {
        let Objects { claims, clusters, .. } = &mut self.cluster_api;
        if clusters.remove(&name) != is_paused {
            let (namespace, cluster) = &name;
            let start = id(ClaimKind::ClusterApi, (namespace.clone(), String::new()));
            let nearby = claims.range(start..).take_while(|(id, _)| id.namespace == *namespace);
            let own = nearby.filter(|(_, claim)| claim.cluster_name() == Some(cluster));
            self.news.changed.extend(own.map(|(id, _)| Key::Claim(id.clone())));
        }
        clusters.extend(is_paused.map(|is_paused| (name, is_paused)));
    }

    /// Each object that a change is about, or `None` for one that is gone. `known` lists those that were there.
    fn updates<K: Resource>(
        &mut self,
        kind: &'static str,
        change: Change<K>,
        known: impl FnOnce(&Self) -> Vec<Name>,
    ) -> BTreeMap<Name, Option<K>> {
        let name = |object: &K| (object.namespace().unwrap_or_default(), object.name_any());
        let present = |mut object: K| {
            object.meta_mut().managed_fields = None;
            (name(&object), Some(object))
        };
        let (all, is_defined) = match change {
            Change::Applied(object) => return [present(object)].into(),
            Change::Deleted(object) => return [(name(&object), None)].into(),
            Change::Disconnected | Change::Reconnected => return BTreeMap::new(),
            Change::Listed(all) => (all, true),
            Change::NotOffered(_) => (Vec::new(), false),
        };
        match (self.defined.insert(kind, is_defined), is_defined) {
            (None | Some(true), false) if CLUSTER_API.contains(&kind) => {
                warn!("waiting for Cluster API to be installed: the cluster has no definition of {kind}");
            }
            (None | Some(true), false) => warn!("waiting for the definition of {kind}; `cidrd-agent crds` prints it"),
            (Some(false), true) => {
                info!("no longer waiting for the definition of {kind}");
                self.news.created.extend(Vec::from_iter(self.claims()));
            }
            _ => {}
        }
        known(self).into_iter().map(|name| (name, None)).chain(all.into_iter().map(present)).collect()
    }
}

impl PendingChanges {
    fn store<Spec, Status>(
        &mut self,
        objects: &mut BTreeMap<ClaimId, Custom<Spec, Status>>,
        id: ClaimId,
        object: Option<Custom<Spec, Status>>,
    ) {
        let list = if objects.remove(&id).is_some() { &mut self.changed } else { &mut self.created };
        list.push(Key::Claim(id.clone()));
        objects.extend(object.map(|object| (id, object)));
    }
}

fn id(kind: ClaimKind, (namespace, name): Name) -> ClaimId {
    ClaimId { kind, namespace, name }
}

/// Its usage changes often, and must not wake thousands of claims.
fn what_claims_read(pool: &AddressPool) -> (Option<String>, Option<i64>, i64, Option<String>) {
    (pool.metadata.uid.clone(), pool.metadata.generation, pool.status.observed_generation, pool.status.epoch.clone())
}
