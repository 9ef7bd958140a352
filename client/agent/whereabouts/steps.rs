//! Carries out a move. Each step can be repeated, and after none of them can both allocators grant.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use cidrd::{
    Allocation, ApplyPoolsRequest, Client, Filter, Operation, Pool, UpdatePoolRequest,
    kubernetes::{AwaitedNode, WHEREABOUTS_STAGE_LABEL},
    wire::listed,
};

use super::{
    fence, objects,
    plan::{
        Settings,
        adoption::Adoptions,
        creation::Creation,
        definition::Definition,
        group::Group,
        hand_back::{HandBack, Handed, Target},
        layout::{Layout, Stage},
        network::Network,
        records::{Records, object_name},
    },
};
use crate::{kube::cluster::Cluster, output::say};

const ADOPTED_AT_ONCE: usize = Operation::MOST_IN_A_TRANSACTION / 10;

pub struct Mover<'a> {
    pub cluster: &'a Cluster,
    pub server: &'a Client,
    pub settings: &'a Settings,
}

impl Mover<'_> {
    /// What the server has in the group's subnets.
    pub async fn held(&self, group: &Group) -> Result<Vec<Allocation>> {
        let mut held = BTreeMap::new();
        for &subnet in &group.subnets {
            let list = self.server.list_allocations(&Filter::space(&group.space).address(subnet)).await?;
            ensure!(!list.has_withheld, "this credential cannot see all that is held in {subnet}");
            held.extend(list.items.into_iter().map(|allocation| (allocation.owner.clone(), allocation)));
        }
        Ok(held.into_values().collect())
    }

    pub async fn has_moved(&self, group: &Group, layout: &Layout) -> Result<bool> {
        let is_rewritten = group.networks.iter().all(Network::is_rewritten);
        Ok(is_rewritten && layout.is_at(Stage::Moved) && fence::is_up(self.cluster, group).await?)
    }

    async fn adopt(&self, group: &Group) -> Result<()> {
        let records = objects::records(self.cluster).await?;
        let Adoptions { requests, problems } = Adoptions::new(group, &records, &self.held(group).await?, self.settings);
        for requests in requests.chunks(ADOPTED_AT_ONCE) {
            self.server.transact(requests.to_vec()).await.context("cannot adopt")?;
        }
        ensure!(problems.is_empty(), "{}", problems.join("; "));
        say(format!("adopted {} attachment(s)", requests.len()));
        Ok(())
    }

    pub async fn forward(&self, group: &Group, layout: &Layout) -> Result<()> {
        let mut pools = layout.existing.clone();
        // Only records are missing. A pause is then an operator's or a restore's, and not ours to end.
        if self.has_moved(group, layout).await? {
            self.check_hosts(&pools).await?;
            self.adopt(group).await?;
            for Pool { spec, .. } in pools.iter().filter(|pool| pool.spec.paused) {
                say(format!("left {} paused; `cidrctl pool resume` ends that", spec.name));
            }
            return Ok(());
        }
        let on_server = self.server.list_pools(Some(&group.space)).await?.items;
        let Creation { request, problems } = Creation::new(layout, &on_server, &self.held(group).await?, self.settings);
        ensure!(problems.is_empty(), "{}", problems.join("; "));
        if !request.is_empty() {
            pools.extend(self.server.apply_pools(request).await?.created.into_iter().map(|saved| saved.pool));
        }
        self.check_hosts(&pools).await?;
        let pools = self.enter(Stage::Moving, pools).await?;
        say(format!("paused {}", listed(pools.iter().map(|pool| &pool.spec.name))));

        fence::raise(self.cluster, group).await?;
        say(format!("fenced whereabouts out of {}", listed(&group.subnets)));

        for (network, pool) in group.networks.iter().zip(&layout.pool_names) {
            let old = &network.definition;
            if let Some(config) = old.rewritten(network.new_section(pool)) {
                objects::save(self.cluster, Definition { config, old_config: Some(old.config.clone()), ..old.clone() })
                    .await?;
                say(format!("rewrote {}", old.path()));
            }
        }

        self.adopt(group).await?;

        // The revisions fail this if a pool was resumed meanwhile, or the server restored.
        let pools = self.enter(Stage::Moved, pools).await?;
        say(format!("resumed {}", listed(pools.iter().map(|pool| &pool.spec.name))));
        Ok(())
    }

    pub async fn back(&self, group: &Group, layout: &Layout) -> Result<()> {
        let mut definitions = Vec::from_iter(group.networks.iter().map(|network| network.definition.clone()));
        // From that stage on whereabouts may have granted, and its records are newer than the server's.
        if !layout.is_at(Stage::MovedBack) {
            // After a restore, the server may not know all that is in use.
            self.check_hosts(&layout.existing).await?;
            let pools = self.enter(Stage::MovingBack, layout.existing.clone()).await?;
            say(format!("paused {}", listed(pools.iter().map(|pool| &pool.spec.name))));

            fence::raise(self.cluster, group).await?;
            let (on_server, held) = (self.server.list_pools(Some(&group.space)).await?.items, self.held(group).await?);
            let records = objects::records(self.cluster).await?;
            let back = HandBack::new(group, layout, &on_server, &held, &records, self.settings);
            ensure!(back.problems.is_empty(), "{}", back.problems.join("; "));
            self.hand_back(group, &back, &records).await?;
            say(format!("gave whereabouts {} address(es)", back.addresses.len()));
            self.enter(Stage::MovedBack, pools).await?;
        }
        for definition in &mut definitions {
            if let Some(config) = definition.restored() {
                *definition = objects::save(self.cluster, Definition { config, ..definition.clone() }).await?;
                say(format!("restored {}", definition.path()));
            }
        }
        fence::remove(self.cluster, group).await?;
        for definition in definitions.into_iter().filter(|definition| definition.old_config.is_some()) {
            objects::save(self.cluster, Definition { old_config: None, ..definition }).await?;
        }
        say(format!("let whereabouts grant in {}", listed(&group.subnets)));
        Ok(())
    }

    async fn hand_back(&self, group: &Group, back: &HandBack, records: &Records) -> Result<()> {
        let reserved = records.reservations.iter().map(|it| ((&it.namespace, &it.name), &it.entry.podref));
        let reserved = BTreeMap::from_iter(reserved);
        for Target { namespace, name, subnet } in &back.ip_pools {
            let addresses = || back.addresses.iter().filter(|handed| handed.subnet == *subnet);
            let entries = addresses().map(|handed| (handed.offset.to_string(), &handed.entry)).collect();
            objects::write_entries(self.cluster, namespace, name, *subnet, entries).await?;
            for Handed { address, entry, .. } in addresses().filter(|handed| !handed.entry.podref.is_empty()) {
                let name = object_name(&group.prefix, address);
                let is_needed = group.networks.iter().any(|network| network.has_reservations);
                if is_needed && reserved.get(&(namespace, &name)) != Some(&&entry.podref) {
                    objects::write_reservation(self.cluster, namespace, &name, entry).await?;
                }
            }
        }
        Ok(())
    }

    async fn check_hosts(&self, pools: &[Pool]) -> Result<()> {
        for Pool { spec, .. } in pools {
            let awaited = self.server.awaited_nodes(&spec.space, &spec.name).await?;
            let line = |AwaitedNode { cluster, node, reason }: &AwaitedNode| {
                format!("{} ({reason})", node.as_ref().unwrap_or(cluster))
            };
            ensure!(awaited.is_empty(), "pool {} waits for {}", spec.name, listed(awaited.iter().map(line)));
        }
        Ok(())
    }

    /// Changes all the pools or none. They grant only once they have moved.
    async fn enter(&self, stage: Stage, pools: Vec<Pool>) -> Result<Vec<Pool>> {
        let (mut request, mut unchanged) = (ApplyPoolsRequest::default(), Vec::new());
        for pool in pools {
            let mut spec = pool.spec.clone();
            spec.paused = stage != Stage::Moved;
            spec.labels.insert(WHEREABOUTS_STAGE_LABEL, stage.as_str());
            match UpdatePoolRequest::between(&pool, spec) {
                Some(update) => request.update.push(update),
                None => unchanged.push(pool),
            }
        }
        if !request.is_empty() {
            unchanged.extend(self.server.apply_pools(request).await?.updated.into_iter().map(|saved| saved.pool));
        }
        Ok(unchanged)
    }
}
