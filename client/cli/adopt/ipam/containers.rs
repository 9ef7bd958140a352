//! In NetBox, a Global container is the parent of the prefixes of every VRF. So it must not grant them. No I/O.

use std::collections::{BTreeMap, BTreeSet};

use cidrd::{Cidr, PoolKind, PoolSpec, Span};

use super::{
    names::{IMPORTED_LABEL, Source, VRF_LABEL},
    placeholder,
    plan::{Draft, Plan},
};
use crate::adopt::report::Report;

/// Only where the container or the prefix is new, so an exclusion that an operator removed stays removed.
pub fn exclude_vrf_prefixes(plan: &mut Plan, report: &mut Report) {
    for ((space, name), (mut spans, rows)) in wanted(plan) {
        let exclusions = &plan.named(&space, &name).expect("it was found in the plan").spec.exclusions;
        let known = joined(exclusions.clone());
        let is_known = |span: &Span| {
            let before = known.partition_point(|it| it.first() <= span.first());
            known[..before].last().is_some_and(|it| span.last() <= it.last())
        };
        spans.retain(|span| !is_known(span));
        let spans = joined(spans);
        let Some(&first_row) = rows.first().filter(|_| !spans.is_empty()) else { continue };
        let warning = if exclusions.len() + spans.len() <= cidrd::limits::EXCLUSIONS {
            plan.exclude(&space, &name, first_row, spans);
            format!("the Global container {name} excludes the prefixes that VRFs have inside it")
        } else {
            format!(
                "the Global container {name} can grant prefixes that VRFs use, since they are too many to exclude; drain it"
            )
        };
        rows.into_iter().for_each(|row| report.warn(row, &*warning));
    }
}

/// By the container's space and name: what it must exclude, and the rows that bring that about.
type Wanted = BTreeMap<(String, String), (Vec<Span>, BTreeSet<usize>)>;

fn wanted(plan: &Plan) -> Wanted {
    let spaces = BTreeSet::from_iter(plan.pools().filter(|it| is_global_container(it)).map(|it| &it.spec.space));
    let mut wanted = Wanted::new();
    for prefix in plan.pools().filter(|it| is_prefix(&it.spec) && it.spec.labels.get(VRF_LABEL).is_some()) {
        for &space in spaces.iter().filter(|&&space| *space != prefix.spec.space) {
            for &cidr in &prefix.spec.ranges {
                // A prefix that is the whole container is not its child.
                let is_parent = |home: &&Draft| is_global_container(home) && !home.spec.ranges.contains(&cidr);
                let Some(container) = plan.home(space, cidr).filter(is_parent) else { continue };
                let Some(row) = [prefix, container].iter().find_map(|it| it.row.filter(|_| it.current.is_none()))
                else {
                    continue;
                };
                // An exclusion reaches into child pools, and those are Global prefixes in their own right.
                let gaps = gaps(cidr, plan.ranges_within(space, cidr));
                if !gaps.is_empty() {
                    let (spans, rows) = wanted.entry((space.clone(), container.spec.name.clone())).or_default();
                    spans.extend(gaps);
                    rows.insert(row);
                }
            }
        }
    }
    wanted
}

fn is_prefix(spec: &PoolSpec) -> bool {
    spec.labels.get(IMPORTED_LABEL) == Some(Source::Netbox.name()) && !placeholder::is_untouched(spec)
}

fn is_global_container(Draft { spec, .. }: &Draft) -> bool {
    is_prefix(spec) && spec.kind == PoolKind::Blocks && spec.labels.get(VRF_LABEL).is_none()
}

/// What is left of `cidr` without the blocks inside it, which are in address order.
fn gaps(cidr: Cidr, inner: impl Iterator<Item = Cidr>) -> Vec<Span> {
    let address = |bits| Cidr::from_bits(cidr.family(), bits, cidr.family().width()).address();
    let (mut gaps, mut next) = (Vec::new(), cidr.first_bits());
    for block in inner {
        if next < block.first_bits() {
            gaps.extend(Span::new(address(next), address(block.first_bits() - 1)));
        }
        if block.last_bits() == cidr.last_bits() {
            return gaps;
        }
        next = next.max(block.last_bits() + 1);
    }
    gaps.extend(Span::new(address(next), cidr.last_address()));
    gaps
}

/// The same addresses in the fewest spans, in order.
fn joined(mut spans: Vec<Span>) -> Vec<Span> {
    spans.sort();
    spans.dedup_by(|next, kept| {
        let touches = Cidr::from(next.first()).first_bits() <= Cidr::from(kept.last()).first_bits().saturating_add(1);
        let both = Span::new(kept.first(), next.last().max(kept.last())).ok().filter(|_| touches);
        both.map(|both| *kept = both).is_some()
    });
    spans
}
