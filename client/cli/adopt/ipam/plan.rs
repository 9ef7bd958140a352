//! The pools as a file would leave them. No I/O.

use std::{collections::HashMap, net::IpAddr};

use cidrd::{AdoptRequest, Cidr, Pool, PoolKind, PoolSpec, Span, cidr_index::CidrIndex};

use super::{
    source::{IMPORTED_LABEL, Prefix, Range},
    summary::{Effect, Summary},
};
use crate::adopt::report::Report;

/// A container that is too small for the usual block size is divided into 2^4 blocks.
const SMALL_CONTAINER_BITS: u8 = 4;

/// Starts the name of a pool that only keeps the exclusions of ranges that came before their prefix.
const PLACEHOLDER: &str = "ranges-";

/// A pool as it is to be.
pub struct Draft {
    pub spec: PoolSpec,
    /// `None` for a new pool.
    pub current: Option<Pool>,
    /// A placeholder, which is deleted as this new pool takes its range.
    pub replaces: Option<Pool>,
    /// The first row that changes it.
    pub row: Option<usize>,
}

pub struct Plan<'a> {
    /// What the flags say of every row.
    common: &'a AdoptRequest,
    /// The existing pools, and then the new ones, parents first.
    drafts: Vec<Draft>,
    spaces: HashMap<String, Space>,
}

/// Positions in `drafts`.
#[derive(Default)]
struct Space {
    by_name: HashMap<String, usize>,
    by_range: CidrIndex<usize>,
}

impl<'a> Plan<'a> {
    pub fn new(pools: Vec<Pool>, common: &'a AdoptRequest) -> Self {
        let mut plan = Self { common, drafts: Vec::new(), spaces: HashMap::new() };
        for pool in pools {
            plan.push(Draft { spec: pool.spec.clone(), current: Some(pool), replaces: None, row: None });
        }
        plan
    }

    /// Those to update, and then those to create, parents first.
    pub fn changes(&self) -> impl Iterator<Item = &Draft> {
        self.drafts.iter().filter(|draft| draft.row.is_some())
    }

    /// The pool, its parent, and so on up.
    pub fn lineage<'b>(&'b self, draft: &'b Draft) -> impl Iterator<Item = &'b Draft> {
        std::iter::successors(Some(draft), |Draft { spec, .. }| self.named(&spec.space, spec.parent.as_ref()?))
    }

    pub fn named(&self, space: &str, name: &str) -> Option<&Draft> {
        Some(&self.drafts[*self.spaces.get(space)?.by_name.get(name)?])
    }

    pub fn has_pool_around(&self, space: &str, cidr: Cidr) -> bool {
        self.around(space, cidr).next().is_some()
    }

    pub fn add_prefixes(&mut self, mut prefixes: Vec<Prefix>, report: &mut Report, summary: &mut Summary) {
        prefixes.sort_by(|a, b| (&a.space, a.cidr).cmp(&(&b.space, b.cidr)));
        prefixes.dedup_by(|repeat, first| {
            let is_repeat = (&repeat.space, repeat.cidr) == (&first.space, first.cidr);
            if is_repeat {
                first.is_closed |= repeat.is_closed;
                report.warn(repeat.row, format!("left out, since row {} has {} too", first.row, first.cidr));
                summary.count(&repeat.space, Effect::LeftOut);
            }
            is_repeat
        });
        for (at, prefix) in prefixes.iter().enumerate() {
            // In address order, the next prefix is inside this one if any later one is.
            let has_inner =
                prefixes.get(at + 1).is_some_and(|it| it.space == prefix.space && prefix.cidr.contains(it.cidr));
            let effect = self.add_prefix(prefix, pool_name(prefix.cidr), has_inner, report).unwrap_or_else(|why| {
                report.warn(prefix.row, format!("left out, since {why}"));
                Effect::LeftOut
            });
            summary.count(&prefix.space, effect);
        }
    }

    pub fn add_ranges(&mut self, mut ranges: Vec<Range>, report: &mut Report, summary: &mut Summary) {
        ranges.sort_by(|a, b| (&a.subnet.space, a.subnet.cidr, a.span).cmp(&(&b.subnet.space, b.subnet.cidr, b.span)));
        for Range { span, subnet } in ranges {
            let Prefix { row, space, cidr, .. } = &subnet;
            if self.home_of(space, span).is_none() {
                let name = format!("{PLACEHOLDER}{}", pool_name(*cidr));
                match self.add_prefix(&subnet, name.clone(), false, report) {
                    Ok(_) => report.warn(*row, format!("in no pool, so {name} keeps it until its prefix is imported")),
                    // Left out, its addresses could be granted.
                    Err(why) => report.problems.push((*row, format!("no pool contains {span}, and {why}"))),
                }
            }
            let Some(at) = self.home_of(space, span) else { continue };
            if self.lineage(&self.drafts[at]).any(|pool| pool.spec.exclusions.contains(&span)) {
                summary.count(space, Effect::Unchanged);
            } else {
                self.edit(at, *row).exclusions.push(span);
                summary.count(space, Effect::Added);
            }
        }
    }

    /// Fails with why the address cannot be its subnet's gateway.
    pub fn add_gateway(&mut self, row: usize, space: &str, gateway: IpAddr) -> Result<(), &'static str> {
        let at = self.home_of(space, Cidr::from(gateway).into()).ok_or("it is in no pool")?;
        let subnets = self.lineage(&self.drafts[at]).take_while(|pool| pool.spec.kind == PoolKind::Addresses);
        let subnet = &subnets.last().ok_or("it is in a pool of blocks")?.spec;
        let current = subnet.gateways_by_range().find(|(range, _)| range.contains(gateway.into()));
        match current {
            Some((_, current)) if current == gateway => {}
            Some(_) => return Err("its subnet has another"),
            None => self.edit(self.spaces[space].by_name[&subnet.name], row).gateways.push(gateway),
        }
        Ok(())
    }

    /// `has_inner` tells if the file has prefixes inside it. Fails with why it gets no pool.
    fn add_prefix(
        &mut self,
        prefix: &Prefix,
        name: String,
        mut has_inner: bool,
        report: &mut Report,
    ) -> Result<Effect, String> {
        let Prefix { row, ref space, cidr, .. } = *prefix;
        let replaces = self.take_placeholder(space, cidr);
        let home = self.home_of(space, cidr.into());
        if let Some(at) = home.filter(|&at| self.drafts[at].spec.ranges.contains(&cidr)) {
            return self.refresh(at, prefix, report);
        }
        let inner = self.spaces.get(&**space).into_iter().flat_map(|space| space.by_range.within(cidr));
        for (_, &at) in inner {
            let PoolSpec { name, ranges, .. } = &self.drafts[at].spec;
            if let Some(outside) = ranges.iter().find(|&&range| !cidr.contains(range)) {
                return Err(format!("{cidr} would hold only part of the pool {name}, which also has {outside}"));
            }
            has_inner = true;
        }
        let mut spec = PoolSpec::new(name, [cidr]);
        if self.named(space, &spec.name).is_some() {
            report.problems.push((row, format!("the pool {} exists, and does not have {cidr}", spec.name)));
            return Ok(Effect::LeftOut);
        }
        let parent = home.map(|at| &self.drafts[at].spec);
        (spec.space, spec.parent, spec.paused) = (space.to_string(), parent.map(|it| it.name.clone()), true);
        if let Some(subnet) = parent.filter(|parent| parent.kind == PoolKind::Addresses) {
            report.warn(row, format!("made a slice of the address pool {}, with its mask and gateway", subnet.name));
            spec.kind = PoolKind::Addresses;
            // On the wire it may well be a subnet of its own.
            spec.exclusions = spec.reserved_addresses().map(|edge| Cidr::from(edge).into()).collect();
        } else if has_inner || prefix.is_container == Some(true) {
            if prefix.is_container == Some(false) {
                report.warn(row, "made a pool of blocks though it is no container, since it has prefixes inside");
            }
            let (family, length) = (cidr.family(), cidr.prefix_length());
            if length >= spec.prefix_length(family) {
                spec.set_prefix_length(family, family.width().min(length + SMALL_CONTAINER_BITS));
            }
        } else {
            spec.kind = PoolKind::Addresses;
        }
        let is_in_drain = |it: &PoolSpec| it.draining || it.draining_ranges.iter().any(|range| range.overlaps(cidr));
        if prefix.is_closed {
            report
                .warn(row, "made a draining pool, which grants nothing, since it is deprecated or marked as utilized");
        } else if let Some(parent) = parent.filter(|parent| is_in_drain(parent)) {
            report.warn(row, format!("made a draining pool, since its parent {} drains", parent.name));
        }
        spec.draining = prefix.is_closed || parent.is_some_and(is_in_drain);
        self.describe(&mut spec, prefix);
        spec.exclusions.extend(replaces.iter().flat_map(|placeholder| &placeholder.spec.exclusions));
        self.push(Draft { spec, current: None, replaces, row: Some(row) });
        Ok(Effect::Added)
    }

    /// One that was resumed or has children may be relied on by name, so it stays.
    fn take_placeholder(&mut self, space: &str, cidr: Cidr) -> Option<Pool> {
        let pool = self.named(space, &format!("{PLACEHOLDER}{}", pool_name(cidr)))?.current.clone()?;
        let space = self.spaces.get_mut(space)?;
        let is_untouched =
            pool.spec.paused && pool.spec.ranges == [cidr] && pool.spec.labels.get(IMPORTED_LABEL).is_some();
        if !is_untouched || space.by_range.within(cidr).nth(1).is_some() {
            return None;
        }
        space.by_range.remove(cidr, space.by_name.remove(&pool.spec.name)?);
        Some(pool)
    }

    /// For a prefix that has its pool. Whether that grants is now up to its operators, so only its notes change.
    fn refresh(&mut self, at: usize, prefix: &Prefix, report: &mut Report) -> Result<Effect, String> {
        let mut spec = self.drafts[at].spec.clone();
        let name = spec.name.clone();
        if prefix.is_closed && !spec.draining {
            report.warn(prefix.row, format!("deprecated or marked as utilized, but the pool {name} does not drain"));
        }
        if spec.labels.get(IMPORTED_LABEL).is_none() {
            return Err(format!("the pool {name} has {}, and no import made it", prefix.cidr));
        }
        if prefix.is_container == Some(true) && spec.kind == PoolKind::Addresses {
            report.warn(prefix.row, format!("a container, but {name} is an address pool, and a pool keeps its kind"));
        }
        if name.starts_with(PLACEHOLDER) {
            report.warn(prefix.row, format!("stays the pool of blocks {name}, since that was resumed or has children"));
        }
        self.describe(&mut spec, prefix);
        if spec == self.drafts[at].spec {
            return Ok(Effect::Unchanged);
        }
        *self.edit(at, prefix.row) = spec;
        Ok(Effect::Changed)
    }

    fn describe(&self, spec: &mut PoolSpec, Prefix { notes, .. }: &Prefix) {
        self.common.labels.iter().chain(notes.labels()).for_each(|(key, value)| spec.labels.insert(key, value));
        if let Some(description) = [notes.description(), &self.common.description].into_iter().find(|it| !it.is_empty())
        {
            description.clone_into(&mut spec.description);
        }
    }

    /// The innermost pool that has all of `span` in one range.
    fn home_of(&self, space: &str, span: Span) -> Option<usize> {
        let around = self.around(space, span.first().into()).filter(|(range, _)| range.contains(span.last().into()));
        // A child may have the same range as its parent.
        let nesting = |&(range, at): &(Cidr, usize)| (range.prefix_length(), self.lineage(&self.drafts[at]).count());
        around.max_by_key(nesting).map(|(_, at)| at)
    }

    fn around(&self, space: &str, cidr: Cidr) -> impl Iterator<Item = (Cidr, usize)> {
        let ranges = self.spaces.get(space).into_iter().flat_map(move |space| space.by_range.containing(cidr));
        ranges.map(|(range, &at)| (range, at))
    }

    fn edit(&mut self, at: usize, row: usize) -> &mut PoolSpec {
        self.drafts[at].row.get_or_insert(row);
        &mut self.drafts[at].spec
    }

    fn push(&mut self, draft: Draft) {
        let (space, at) = (self.spaces.entry(draft.spec.space.clone()).or_default(), self.drafts.len());
        space.by_name.insert(draft.spec.name.clone(), at);
        draft.spec.ranges.iter().for_each(|&range| space.by_range.insert(range, at));
        self.drafts.push(draft);
    }
}

/// `10.1.0.0-16` or `2001-db8-1-48`. A name can have no `/` or `:`, and cannot start with `-`.
fn pool_name(cidr: Cidr) -> String {
    let address = cidr.address().to_string();
    let zero = if address.starts_with(':') { "0" } else { "" };
    format!("{zero}{}-{}", address.trim_end_matches(':').replace(':', "-"), cidr.prefix_length())
}

#[test]
fn each_prefix_has_a_name_of_its_own() {
    for (cidr, name) in [
        ("10.1.0.0/16", "10.1.0.0-16"),
        ("2001:db8:1::/48", "2001-db8-1-48"),
        ("2001:db8::1/128", "2001-db8--1-128"),
        ("::/0", "0-0"),
        ("::1/128", "0--1-128"),
    ] {
        assert_eq!(pool_name(cidr.parse().unwrap()), name);
    }
}
