//! Everything in a space, for the tests that compare it before and after an undone transaction.

use std::{collections::BTreeMap, fmt::Debug};

use super::Space;

impl Space {
    pub fn state(&self) -> impl PartialEq + Debug + use<> {
        // Every field by name, so that a new one is not forgotten.
        let Self {
            pools,
            allocations,
            cooling,
            cooling_counts,
            ranges,
            outside_gateways,
            auto_selected,
            held,
            counts,
            expiries,
            undo_log,
        } = self;
        assert!(undo_log.is_none(), "an undo log outlived its transaction");
        let pools = pools.values().map(|it| {
            let layers = [&it.usable, &it.undelegated, &it.grantable, &it.free].map(Clone::clone);
            (it.pool.clone(), layers, it.cursors.clone(), Vec::from_iter(it.room()))
        });
        let blocks = cooling.snapshot();
        let by_address = Vec::from_iter(blocks.keys().map(|&cidr| cooling.overlapping(cidr).count()));
        let counts = counts.iter().map(|(key, count)| (key.clone(), (count.held, count.conflicts, count.expiring)));
        // Whether the index has a paused allocation makes no difference.
        let expiries = expiries.iter().filter(|(_, owner)| !self.is_paused(&allocations.get(owner).unwrap())).cloned();
        (
            Vec::from_iter(pools),
            Vec::from_iter(allocations.clone().into_all()),
            (blocks, by_address, cooling.first_to_end()),
            format!("{cooling_counts:?} {ranges:?} {outside_gateways:?} {auto_selected:?} {held:?}"),
            BTreeMap::from_iter(counts),
            Vec::from_iter(expiries),
        )
    }
}
