//! A few CIDRs that cover any number of blocks.

use cidrd::Cidr;

const MOST: usize = 32;

/// It may cover more than was added, and never less. In address order, with no overlaps.
#[derive(Clone, Default)]
pub struct Coverage(Vec<Cidr>);

impl Coverage {
    pub fn cidrs(&self) -> &[Cidr] {
        &self.0
    }

    pub fn overlaps(&self, cidr: Cidr) -> bool {
        self.0.iter().any(|covered| covered.overlaps(cidr))
    }

    pub fn add(&mut self, cidr: Cidr) {
        if self.0.iter().any(|covered| covered.contains(cidr)) {
            return;
        }
        self.0.retain(|covered| !cidr.contains(*covered));
        self.0.insert(self.0.partition_point(|covered| *covered < cidr), cidr);
        if self.0.len() > MOST {
            // Joining the two that are closest covers the least that was never added.
            let joined = self.0.array_windows().filter_map(|&[low, high]| supernet(low, high));
            joined
                .max_by_key(|joined| joined.prefix_length() + (128 - joined.family().width()))
                .into_iter()
                .for_each(|joined| self.add(joined));
        }
    }
}

fn supernet(low: Cidr, high: Cidr) -> Option<Cidr> {
    let family = Some(low.family()).filter(|&family| family == high.family())?;
    let shared_bits = (low.first_bits() ^ high.last_bits()).leading_zeros() as u8 - (128 - family.width());
    Some(Cidr::from_bits(family, low.first_bits(), shared_bits))
}
