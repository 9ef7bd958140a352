//! How much each namespace holds in each pool.

use std::collections::{BTreeMap, HashMap};

use cidrd::Family;

/// One block, as a quota sees it.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Share {
    pub account: Account,
    pub prefix_length: u8,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct Account {
    pub namespace: String,
    pub space: String,
    pub pool: String,
    pub family: Family,
}

/// For each account, the number of blocks of each size.
#[derive(Default)]
pub struct Usage(HashMap<Account, BTreeMap<u8, u32>>);

impl Usage {
    pub fn add(&mut self, share: Share) {
        *self.0.entry(share.account).or_default().entry(share.prefix_length).or_default() += 1;
    }

    pub fn remove(&mut self, Share { account, prefix_length }: &Share) {
        let Some(sizes) = self.0.get_mut(account) else { return };
        sizes.entry(*prefix_length).and_modify(|count| *count = count.saturating_sub(1));
        if sizes.values().all(|&count| count == 0) {
            self.0.remove(account);
        }
    }

    /// What the account would hold with one more block, in blocks of the size `unit`. A smaller one counts as one.
    pub fn with(&self, more: &Share, unit: u8) -> u64 {
        let held = self.0.get(&more.account).into_iter().flatten().map(|(&length, &count)| (length, count));
        let weigh = |(length, count): (u8, u32)| {
            2u64.saturating_pow(unit.saturating_sub(length).into()).saturating_mul(count.into())
        };
        held.chain([(more.prefix_length, 1)]).map(weigh).fold(0, u64::saturating_add)
    }
}
