//! Questions about pools that the commands and the access rules ask.

use cidrd::{Allocation, Cidr, Pool, PoolSpec};

use super::{Ledger, Refusal, pool_state::PoolState, space::Space, walk};

impl Ledger {
    pub fn get_pool(&self, space: &str, name: &str) -> Result<Pool, Refusal> {
        let (space, state) = self.find_pool(space, name)?;
        Ok(space.report(state))
    }

    pub fn pool_spec(&self, space: &str, name: &str) -> Option<&PoolSpec> {
        Some(self.spaces.get(space)?.pool(name)?.spec())
    }

    pub fn cooling_in(&self, space: &str, name: &str, most: usize) -> Result<Vec<Cidr>, Refusal> {
        let (space, state) = self.find_pool(space, name)?;
        let cooling = state.spec().ranges.iter().flat_map(|&range| space.cooling().overlapping(range));
        Ok(cooling.map(|(block, _)| block.cidr).take(most).collect())
    }

    /// The subnets that a slice is cut from, each with its gateway.
    pub fn subnets_of_slice(&self, space: &str, name: &str) -> Result<Vec<(Cidr, Option<std::net::IpAddr>)>, Refusal> {
        let (space, state) = self.find_pool(space, name)?;
        let Some(subnet) = space.subnet_of(state).filter(|_| !space.is_subnet(state)) else { return Ok(Vec::new()) };
        let has_part = |range: &&Cidr| state.spec().ranges.iter().any(|&part| range.contains(part));
        Ok(subnet.spec().ranges.iter().filter(has_part).map(|&range| (range, subnet.gateway_of(range))).collect())
    }

    /// The innermost pool that contains `cidr`, then its parent, and so on up.
    pub fn pools_around(&self, space: &str, cidr: Cidr) -> Vec<&str> {
        let Some(space) = self.spaces.get(space) else { return Vec::new() };
        let lineage = space.home_of(cidr).into_iter().flat_map(|(_, home)| space.lineage(&home.spec().name));
        lineage.map(|state| &*state.spec().name).collect()
    }

    /// The pools that have a range wholly inside `cidr`.
    pub fn pools_covered_by(&self, space: &str, cidr: Cidr) -> impl Iterator<Item = &str> {
        let ranges = self.spaces.get(space).into_iter().flat_map(move |space| space.ranges_overlapping(cidr));
        ranges.filter(move |&(range, _)| cidr.contains(range)).map(|(_, state)| &*state.spec().name)
    }

    /// The allocations with a block that overlaps `range` and is in no pool, each with that block.
    pub fn holders_outside_pools(
        &self,
        space: &str,
        range: Cidr,
    ) -> impl Iterator<Item = (Cidr, std::sync::Arc<Allocation>)> {
        self.spaces.get(space).into_iter().flat_map(move |space| {
            let around = space.held().containing(range).filter(|&(block, _)| space.home_of(block).is_none());
            let strays = around.chain(walk::skipping(space.held(), range, |block| Some(space.home_of(block)?.0)));
            strays.filter_map(|(block, owner)| Some((block, space.allocations().get(owner)?)))
        })
    }

    /// The pools with a range that overlaps `cidr`.
    pub fn pools_overlapping(&self, space: &str, cidr: Cidr) -> impl Iterator<Item = &PoolSpec> {
        let ranges = self.spaces.get(space).into_iter().flat_map(move |space| space.ranges_overlapping(cidr));
        ranges.map(|(_, state)| state.spec())
    }

    pub(super) fn find_pool(&self, space: &str, name: &str) -> Result<(&Space, &PoolState), Refusal> {
        let found = self.spaces.get(space).and_then(|space| Some((space, space.pool(name)?)));
        found.ok_or_else(|| Refusal::PoolNotFound { space: space.to_owned(), pool: name.to_owned() })
    }
}
