//! Random commands on pools. The model takes the ledger's word for the pools that result, and checks what follows.

use std::collections::{BTreeMap, BTreeSet};

use cidrd::{
    ApplyPoolsRequest, Cause, Cidr, CreatePoolRequest, DeletePoolRequest, Family, PoolField, PoolKind, PoolSpec,
    UpdatePoolRequest,
};

use super::{
    commands::{Events, Trial},
    dice::POOLS,
};
use crate::ledger::{Call, Ledger, Refusal};

#[derive(Clone, Copy, PartialEq)]
enum Way {
    Rename,
    Split,
    Resize,
    Remove,
}

/// The pool with other ranges, which drain wherever it did.
fn with_ranges(pool: &PoolSpec, ranges: Vec<Cidr>) -> PoolSpec {
    let mut spec = pool.clone();
    let drains = |range: &Cidr| pool.draining_ranges.iter().any(|it| it.overlaps(*range));
    spec.draining_ranges = ranges.iter().copied().filter(drains).collect();
    spec.ranges = ranges;
    spec
}

impl Trial {
    pub fn create_pool(&mut self, ledger: &mut Ledger) -> Events {
        let mut request = self.new_pool();
        let Self { dice, model, .. } = self;
        let parent = request.spec.parent.as_ref().and_then(|parent| model.pools.get(parent));
        let mut carved = None;
        if let Some(parent) = parent.filter(|_| dice.random.u8(..3) == 0) {
            let family = parent.ranges[0].family();
            let length = dice.length(family, 2..4);
            (request.spec.ranges, request.spec.gateways, request.spec.draining_ranges) = Default::default();
            request.carve = vec![(family, length)];
            carved = Some(model.next_block(&parent.name, family, length, &[]));
        }
        let (name, absorbs, before) = (request.spec.name.clone(), request.absorb, self.model.clone());
        let events = self.change_pools(ledger, |ledger, call| ledger.create_pool(call, request).map(drop))?;
        let spec = self.model.pools[&name].clone();
        if let Some(carved) = carved {
            assert_eq!(Some(spec.ranges[0]), carved);
            self.model.cursors.insert((spec.parent.clone().unwrap(), spec.ranges[0].family()), spec.ranges[0]);
        }
        if spec.parent.is_some() {
            assert!(absorbs || events == 1, "a child took something in unasked");
            self.model.assert_nothing_opened_since(&before, self.call.now);
        }
        let has_children = self.model.pools.values().any(|pool| pool.parent.as_ref() == Some(&name));
        self.saw("a level inserted", has_children);
        self.saw("blocks absorbed", spec.parent.is_some() && !has_children && events > 1);
        self.saw("a slice", self.model.subnet_of(&name).is_some_and(|subnet| subnet.name != name));
        Ok(events)
    }

    pub fn update_pool(&mut self, ledger: &mut Ledger) -> Events {
        let request = self.pool_update();
        self.change_pools(ledger, |ledger, call| ledger.update_pool(call, request).map(drop))
    }

    pub fn move_pool(&mut self, ledger: &mut Ledger) -> Events {
        let mut request = UpdatePoolRequest::new(PoolSpec::new(self.likely_pool(), []), []);
        (request.spec.parent, request.reparent) = (self.dice.random.bool().then(|| self.likely_pool()), true);
        let before = self.model.clone();
        let events = self.change_pools(ledger, |ledger, call| ledger.update_pool(call, request).map(drop))?;
        self.model.assert_nothing_opened_since(&before, self.call.now);
        self.saw("a pool moved", events > 0);
        Ok(events)
    }

    pub fn delete_pool(&mut self, ledger: &mut Ledger) -> Events {
        let mut request = DeletePoolRequest::new("default", self.dice.pick(&POOLS));
        request.dissolve = self.dice.random.bool();
        let before = self.model.clone();
        let outcome = self.change_pools(ledger, |ledger, call| ledger.delete_pool(call, &request));
        if !request.dissolve {
            assert_eq!(outcome.is_ok(), before.can_delete(&request.name));
        }
        let events = outcome?;
        let pool = &before.pools[&request.name];
        // An empty subnet's gateway ends with its pool.
        if request.dissolve && pool.kind == PoolKind::Blocks {
            self.model.assert_nothing_opened_since(&before, self.call.now);
        }
        self.saw("a level dissolved", request.dissolve && events > 1);
        Ok(events)
    }

    pub fn apply_pools(&mut self, ledger: &mut Ledger) -> Events {
        let (mut request, mut named) = (ApplyPoolsRequest::default(), BTreeSet::new());
        (0..self.dice.random.u8(..3)).for_each(|_| request.create.push(self.new_pool()));
        (0..self.dice.random.u8(..3)).for_each(|_| request.update.push(self.pool_update()));
        request.create.retain(|it| named.insert(it.spec.name.clone()));
        request.update.retain(|it| named.insert(it.spec.name.clone()));
        self.change_pools(ledger, |ledger, call| ledger.apply_pools(call, request).map(drop))
    }

    /// An ApplyPools in which one pool gives up addresses. No setting of a pool that stays changes, so nothing may open.
    pub fn hand_over(&mut self, ledger: &mut Ledger) -> Events {
        let name = self.likely_pool();
        let unused = POOLS.iter().find(|&&name| !self.model.pools.contains_key(name));
        let (Some(pool), Some(unused)) = (self.model.pools.get(&name).cloned(), unused) else { return Ok(0) };
        let (mut request, mut before, mut heir) = (ApplyPoolsRequest::default(), self.model.clone(), self.heir(&pool));
        heir.name = unused.to_string();
        let children = Vec::from_iter(self.model.pools.values().filter(|it| it.parent.as_ref() == Some(&name)));
        let way = self.dice.pick(&[Way::Rename, Way::Rename, Way::Split, Way::Resize, Way::Remove]);
        if matches!(way, Way::Rename | Way::Remove) {
            let parent = if way == Way::Rename { Some(&heir.name) } else { pool.parent.as_ref() };
            for &child in &children {
                let mut update = UpdatePoolRequest::new(child.clone(), []);
                (update.spec.parent, update.reparent) = (parent.cloned(), true);
                request.update.push(update);
            }
            request.delete.push(DeletePoolRequest::new("default", &name));
        } else {
            let mut ranges = pool.ranges.clone();
            let range = ranges.remove(0);
            if way == Way::Split && !range.is_single_address() {
                let half = |bits| Cidr::from_bits(range.family(), bits, range.prefix_length() + 1);
                ranges.push(half(range.first_bits()));
                heir = with_ranges(&heir, vec![half(range.last_bits())]);
            } else {
                ranges.extend(self.dice.resized(range));
            }
            let fields = [PoolField::Ranges, PoolField::DrainingRanges];
            request.update.push(UpdatePoolRequest::new(with_ranges(&pool, ranges), fields));
        }
        request.create.extend(matches!(way, Way::Rename | Way::Split).then(|| heir.into()));
        // The exclusions of what only goes back to the parent end.
        if way == Way::Resize || (way == Way::Remove && children.is_empty()) {
            before.pools.get_mut(&name).unwrap().exclusions.clear();
        }

        let events = self.change_pools(ledger, |ledger, call| ledger.apply_pools(call, request).map(drop))?;
        match pool.kind {
            PoolKind::Blocks => self.model.assert_nothing_opened_since(&before, self.call.now),
            // A subnet's gateway and edges move with its ranges.
            _ => self.model.assert_hosts_keep_their_networks(&before),
        }
        self.saw("a range moved with what is in it", way == Way::Rename && events > 2);
        self.saw("a range split between two pools", way == Way::Split);
        self.saw("a pool removed by a plan", way == Way::Remove);
        Ok(events)
    }

    /// A copy that may lack what keeps the pool's addresses from being granted.
    fn heir(&mut self, pool: &PoolSpec) -> PoolSpec {
        let (mut heir, other) = (pool.clone(), self.dice.pool());
        let fields = [PoolField::Paused, PoolField::Exclusions, PoolField::Cooldown];
        fields.into_iter().filter(|_| self.dice.random.u8(..3) == 0).for_each(|field| heir.copy_field(field, &other));
        if self.dice.random.u8(..3) == 0 {
            (heir.draining, heir.draining_ranges) = Default::default();
        }
        if self.dice.random.u8(..3) == 0 {
            (heir.kind, heir.gateways) = (PoolKind::Blocks, Vec::new());
        }
        heir
    }

    /// Each pool that changes has one event, and so has each owner with a block that changes pools.
    fn change_pools(
        &mut self,
        ledger: &mut Ledger,
        command: impl FnOnce(&mut Ledger, &Call) -> Result<(), Refusal>,
    ) -> Events {
        let (before, revision) = (self.model.clone(), ledger.log().revision().clone());
        command(ledger, &self.call)?;
        let pools =
            POOLS.iter().filter_map(|&name| Some((name.to_owned(), ledger.pool_spec("default", name)?.clone())));
        let resumed = self.model.set_pools(BTreeMap::from_iter(pools), self.call.now);
        self.saw("a full ttl after a pause", resumed > 0);

        let model = &self.model;
        let has_moved = |blocks: &[Cidr]| blocks.iter().any(|&block| before.home_of(block) != model.home_of(block));
        let moved = Vec::from_iter(model.held.iter().filter(|(_, blocks)| has_moved(blocks)).map(|(owner, _)| owner));
        let moves = ledger.log().after(&revision).unwrap().filter(|event| event.cause == Some(Cause::Moved));
        let moves = Vec::from_iter(moves.map(|event| event.allocation.as_ref().unwrap()));
        assert_eq!(Vec::from_iter(moves.iter().map(|change| &change.subject().owner)), moved);
        for change in moves {
            let (then, now) = (change.before().unwrap(), change.after().unwrap());
            assert_eq!(then.revision, now.revision);
            assert!(then.blocks.iter().all(|block| block.pool.as_ref() == before.home_of(block.cidr)));
            assert!(now.blocks.iter().all(|block| block.pool.as_ref() == model.home_of(block.cidr)));
        }
        let changed = POOLS.iter().filter(|&&name| before.pools.get(name) != model.pools.get(name));
        Ok((changed.count() + moved.len()) as u64)
    }

    fn likely_pool(&mut self) -> String {
        let names = Vec::from_iter(self.model.pools.keys().cloned().chain([self.dice.pick(&POOLS).to_owned()]));
        self.dice.pick(&names)
    }

    /// Ranges that are drawn blindly seldom nest, so half of the time it lies in a pool or around one.
    fn new_pool(&mut self) -> CreatePoolRequest {
        let mut request = CreatePoolRequest::from(self.dice.pool());
        request.absorb = self.dice.random.bool();
        let (near, dice) = (self.likely_pool(), &mut self.dice);
        let Some(near) = self.model.pools.get(&near).filter(|_| dice.random.u8(..3) > 0) else { return request };
        let spec = &mut request.spec;
        spec.name = POOLS.iter().find(|&&name| !self.model.pools.contains_key(name)).unwrap_or(&POOLS[0]).to_string();
        (spec.gateways, spec.draining_ranges) = Default::default();
        if dice.random.u8(..3) == 0 {
            spec.parent.clone_from(&near.parent);
            spec.ranges = near.ranges.iter().map(|&range| dice.around(range)).collect();
        } else {
            let range = dice.pick(&near.ranges);
            (spec.parent, spec.ranges) = (Some(near.name.clone()), vec![dice.inside(range)]);
            if near.kind == PoolKind::Addresses {
                spec.kind = near.kind;
                Family::ALL.iter().for_each(|&family| spec.set_prefix_length(family, family.width()));
            }
        }
        request
    }

    fn pool_update(&mut self) -> UpdatePoolRequest {
        let (mut spec, dice) = (self.dice.pool(), &mut self.dice);
        let mut fields: Vec<_> = PoolField::ALL.iter().copied().filter(|_| dice.random.u8(..4) == 0).collect();
        match (dice.random.u8(..5), self.model.pools.get(&spec.name)) {
            (0 | 1, now) => {
                spec.paused = now.is_some_and(|now| !now.paused) && dice.random.bool();
                fields = vec![PoolField::Paused];
            }
            (2, Some(now)) => {
                spec.ranges = now.ranges.iter().flat_map(|&range| dice.resized(range)).collect();
                fields = vec![PoolField::Ranges];
            }
            _ => {}
        }
        let mut request = UpdatePoolRequest::new(spec, fields);
        (request.allow_stranded_blocks, request.absorb) = (dice.random.bool(), dice.random.bool());
        request
    }
}
