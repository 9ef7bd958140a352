//! The pools as a file would leave them. No I/O.

use std::{
    collections::{BTreeSet, HashMap},
    net::IpAddr,
};

use cidrd::{AdoptRequest, Cidr, Pool, PoolKind, PoolSpec, Span, cidr_index::CidrIndex};

use super::{
    names::{IMPORTED_LABEL, pool_name},
    placeholder,
    source::{Prefix, Range},
    summary::{Effect, Summary},
};
use crate::adopt::report::Report;

/// A container that is too small for the usual block size is divided into 2^4 blocks.
const SMALL_CONTAINER_BITS: u8 = 4;

/// A pool as it is to be.
pub struct Draft {
    pub spec: PoolSpec,
    /// `None` for a new pool.
    pub current: Option<Pool>,
    /// Placeholders, which are deleted as this new pool takes their ranges.
    pub replaces: Vec<Pool>,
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
            plan.push(Draft { spec: pool.spec.clone(), current: Some(pool), replaces: Vec::new(), row: None });
        }
        plan
    }

    /// Those to update, and then those to create, parents first.
    pub fn changes(&self) -> impl Iterator<Item = &Draft> {
        self.drafts.iter().filter(|draft| draft.row.is_some())
    }

    pub fn pools(&self) -> impl Iterator<Item = &Draft> {
        self.drafts.iter()
    }

    /// The innermost pool that contains `cidr`.
    pub fn home(&self, space: &str, cidr: Cidr) -> Option<&Draft> {
        Some(&self.drafts[self.home_of(space, cidr.into())?])
    }

    /// In address order.
    pub fn ranges_within(&self, space: &str, cidr: Cidr) -> impl Iterator<Item = Cidr> {
        self.within(space, cidr).map(|(range, _)| range)
    }

    pub fn exclude(&mut self, space: &str, name: &str, row: usize, spans: Vec<Span>) {
        self.edit(self.spaces[space].by_name[name], row).exclusions.extend(spans);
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
        // Of the rows of one prefix, one that is no container counts, since no block may be granted out of a live subnet.
        prefixes.sort_by(|a, b| (&a.space, a.cidr, a.is_container).cmp(&(&b.space, b.cidr, b.is_container)));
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
            let later = &prefixes[at + 1..];
            let effect = self.add_prefix(prefix, pool_name(prefix.cidr), later, report).unwrap_or_else(|why| {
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
                let name = placeholder::name(*cidr);
                match self.add_prefix(&subnet, name.clone(), &[], report) {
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

    /// `later` has the prefixes that are still to come, in order. Fails with why it gets no pool.
    fn add_prefix(
        &mut self,
        prefix: &Prefix,
        name: String,
        later: &[Prefix],
        report: &mut Report,
    ) -> Result<Effect, String> {
        let Prefix { row, ref space, cidr, .. } = *prefix;
        let (placeholders, others) = self.pools_inside(space, cidr);
        let is_its_own = |&at: &usize| self.drafts[at].spec.ranges.contains(&cidr) && !placeholders.contains(&at);
        if let Some(at) = self.home_of(space, cidr.into()).filter(is_its_own) {
            return self.refresh(at, prefix, report);
        }
        for &at in &others {
            let PoolSpec { name, ranges, .. } = &self.drafts[at].spec;
            if let Some(outside) = ranges.iter().find(|&&range| !cidr.contains(range)) {
                return Err(format!("{cidr} would hold only part of the pool {name}, which also has {outside}"));
            }
        }
        let mut spec = PoolSpec::new(name, [cidr]);
        if self.named(space, &spec.name).is_some() {
            report.problems.push((row, format!("the pool {} exists, and does not have {cidr}", spec.name)));
            return Ok(Effect::LeftOut);
        }
        // In address order, the next prefix is inside this one if any later one is.
        let has_inner = later.first().is_some_and(|it| it.space == *space && cidr.contains(it.cidr));
        let is_container = prefix.is_container.unwrap_or(has_inner || !others.is_empty());
        let replaces = self.take_placeholders(prefix, placeholders, if is_container { later } else { &[] });
        let parent = self.home(space, cidr);
        (spec.space, spec.parent, spec.paused) = (space.to_string(), parent.map(|it| it.spec.name.clone()), true);
        spec.draining = prefix.is_closed;
        if let Some(subnet) = parent.map(|it| &it.spec).filter(|parent| parent.kind == PoolKind::Addresses) {
            report.warn(row, format!("made a slice of the address pool {}, with its mask and gateway", subnet.name));
            spec.kind = PoolKind::Addresses;
            // On the wire it may well be a subnet of its own.
            spec.exclusions = spec.reserved_addresses().map(|edge| Cidr::from(edge).into()).collect();
        } else if is_container || !others.is_empty() {
            if !is_container {
                // As slices, those pools would change their hosts' mask and gateway.
                let why = "since it is no container, and the pools that are already inside it cannot become its slices";
                report.warn(row, format!("made a draining pool of blocks, which grants nothing, {why}"));
                spec.draining = true;
            }
            let (family, length) = (cidr.family(), cidr.prefix_length());
            if length >= spec.prefix_length(family) {
                spec.set_prefix_length(family, family.width().min(length + SMALL_CONTAINER_BITS));
            }
        } else {
            spec.kind = PoolKind::Addresses;
        }
        self.describe(&mut spec, prefix);
        // A placeholder's drain says nothing about the prefixes inside it.
        let above = parent.and_then(|parent| self.lineage(parent).find(|it| !placeholder::is_untouched(&it.spec)));
        let is_in_drain = |it: &&PoolSpec| it.draining || it.draining_ranges.iter().any(|range| range.overlaps(cidr));
        if prefix.is_closed && !placeholder::is_untouched(&spec) {
            report
                .warn(row, "made a draining pool, which grants nothing, since it is deprecated or marked as utilized");
        } else if let Some(parent) = above.map(|it| &it.spec).filter(is_in_drain) {
            report.warn(row, format!("made a draining pool, since its parent {} drains", parent.name));
            spec.draining = true;
        }
        spec.exclusions.extend(replaces.iter().flat_map(|placeholder| &placeholder.spec.exclusions));
        self.push(Draft { spec, current: None, replaces, row: Some(row) });
        Ok(Effect::Added)
    }

    /// In address order, the untouched placeholders that hold no other kind of pool. Then the rest.
    fn pools_inside(&self, space: &str, cidr: Cidr) -> (Vec<usize>, BTreeSet<usize>) {
        let is_placeholder =
            |at: usize| self.drafts[at].current.is_some() && placeholder::is_untouched(&self.drafts[at].spec);
        let (mut placeholders, mut others) = (Vec::new(), BTreeSet::new());
        for (range, at) in self.within(space, cidr) {
            if is_placeholder(at) && self.within(space, range).all(|(_, inner)| is_placeholder(inner)) {
                placeholders.push(at);
            } else {
                others.insert(at);
            }
        }
        (placeholders, others)
    }

    /// Leaves those that lie in one of the `later` prefixes, so that each exclusion goes to the innermost pool.
    fn take_placeholders(&mut self, prefix: &Prefix, placeholders: Vec<usize>, later: &[Prefix]) -> Vec<Pool> {
        let is_later = |cidr| later.binary_search_by(|it| (&it.space, it.cidr).cmp(&(&prefix.space, cidr))).is_ok();
        let (mut taken, mut outermost) = (Vec::new(), None::<Cidr>);
        for (at, pool) in placeholders.iter().filter_map(|&at| Some((at, self.drafts[at].current.as_ref()?))) {
            let range = pool.spec.ranges[0];
            if outermost.is_none_or(|outer| !outer.contains(range)) {
                let lengths = prefix.cidr.prefix_length()..=range.prefix_length();
                if lengths.filter_map(|length| Cidr::around(range.address(), length)).any(is_later) {
                    continue;
                }
                outermost = Some(range);
            }
            let space = self.spaces.get_mut(&*prefix.space).expect("it has this pool");
            space.by_name.remove(&pool.spec.name);
            space.by_range.remove(range, at);
            taken.push(pool.clone());
        }
        taken
    }

    /// For a prefix that has its pool. Whether that grants is now up to its operators, so only its notes change.
    fn refresh(&mut self, at: usize, prefix: &Prefix, report: &mut Report) -> Result<Effect, String> {
        let mut spec = self.drafts[at].spec.clone();
        let name = spec.name.clone();
        if placeholder::is_untouched(&spec) {
            return Err(format!("{name} has {} and has children; it drains until `cidrctl pool reopen`", prefix.cidr));
        }
        if prefix.is_closed && !spec.draining {
            report.warn(prefix.row, format!("deprecated or marked as utilized, but the pool {name} does not drain"));
        }
        if spec.labels.get(IMPORTED_LABEL).is_none() {
            return Err(format!("the pool {name} has {}, and no import made it", prefix.cidr));
        }
        if prefix.is_container == Some(true) && spec.kind == PoolKind::Addresses {
            report.warn(prefix.row, format!("a container, but {name} is an address pool, and a pool keeps its kind"));
        }
        if name == placeholder::name(prefix.cidr) {
            report.warn(prefix.row, format!("stays the pool of blocks {name}, since that was reopened"));
        } else if prefix.is_container == Some(false) && spec.kind == PoolKind::Blocks && !spec.draining {
            report.warn(
                prefix.row,
                format!("no container, but {name} grants blocks, and a pool keeps its kind; drain it"),
            );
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

    fn within(&self, space: &str, cidr: Cidr) -> impl Iterator<Item = (Cidr, usize)> {
        let ranges = self.spaces.get(space).into_iter().flat_map(move |space| space.by_range.within(cidr));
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
