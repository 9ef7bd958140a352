//! Freed blocks that wait out a cooldown.

use std::{collections::BTreeSet, sync::Arc, time::SystemTime};

use cidrd::{Cidr, cidr_index::CidrIndex};

use super::CoolingBlock;

/// A block, with the end of its cooldown.
pub type CoolingEntry = Arc<(CoolingBlock, SystemTime)>;
/// A clone is a snapshot, and costs nothing until one side changes.
pub type CoolingBlocks = imbl::OrdMap<Cidr, CoolingEntry>;

#[derive(Default)]
pub struct Cooling {
    blocks: CoolingBlocks,
    by_address: CidrIndex<()>,
    by_end: BTreeSet<(SystemTime, Cidr)>,
}

impl Cooling {
    /// Sets or removes a block's entry, and returns the one that it had. Only its last owner may have a block back.
    pub fn replace(&mut self, cidr: Cidr, entry: Option<CoolingEntry>) -> Option<CoolingEntry> {
        let before = self.blocks.remove(&cidr);
        if let Some((_, end)) = before.as_deref() {
            self.by_address.remove(cidr, ());
            self.by_end.remove(&(*end, cidr));
        }
        if let Some(entry) = entry {
            self.by_address.insert(cidr, ());
            self.by_end.insert((entry.1, cidr));
            self.blocks.insert(cidr, entry);
        }
        before
    }

    /// The blocks that overlap `cidr`, each with the end of its cooldown.
    pub fn overlapping(&self, cidr: Cidr) -> impl Iterator<Item = &(CoolingBlock, SystemTime)> {
        self.by_address.overlapping(cidr).filter_map(|(found, ())| self.blocks.get(&found).map(Arc::as_ref))
    }

    pub fn index(&self) -> &CidrIndex<()> {
        &self.by_address
    }

    pub fn snapshot(&self) -> CoolingBlocks {
        self.blocks.clone()
    }

    pub fn first_to_end(&self) -> Option<(SystemTime, Cidr)> {
        self.by_end.first().copied()
    }
}
