//! Freed blocks that wait out a cooldown.

use std::{
    collections::BTreeSet,
    sync::Arc,
    time::{Duration, SystemTime},
};

use cidrd::{Cidr, cidr_index::CidrIndex};

use super::CoolingBlock;

/// Each with the end of its cooldown. A clone is a snapshot, and costs nothing until one side changes.
pub type CoolingBlocks = imbl::OrdMap<Cidr, Arc<(CoolingBlock, SystemTime)>>;

#[derive(Default)]
pub struct Cooling {
    blocks: CoolingBlocks,
    by_address: CidrIndex<()>,
    by_end: BTreeSet<(SystemTime, Cidr)>,
}

impl Cooling {
    /// Replaces any entry for the same block: only its last owner may have it back.
    pub fn insert(&mut self, block: CoolingBlock, cooldown: Duration) {
        let (cidr, end) = (block.cidr, block.since + cooldown);
        self.remove(cidr);
        self.by_address.insert(cidr, ());
        self.by_end.insert((end, cidr));
        self.blocks.insert(cidr, (block, end).into());
    }

    pub fn remove(&mut self, cidr: Cidr) -> Option<CoolingBlock> {
        let (block, end) = Arc::unwrap_or_clone(self.blocks.remove(&cidr)?);
        self.by_address.remove(cidr, ());
        self.by_end.remove(&(end, cidr));
        Some(block)
    }

    /// The blocks that overlap `cidr`, each with the end of its cooldown.
    pub fn overlapping(&self, cidr: Cidr) -> impl Iterator<Item = &(CoolingBlock, SystemTime)> {
        self.by_address.overlapping(cidr).filter_map(|(found, ())| self.blocks.get(&found).map(Arc::as_ref))
    }

    pub fn snapshot(&self) -> CoolingBlocks {
        self.blocks.clone()
    }

    pub fn first_to_end(&self) -> Option<(SystemTime, Cidr)> {
        self.by_end.first().copied()
    }
}
