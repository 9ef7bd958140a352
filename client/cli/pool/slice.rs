//! A slice's ranges as sets of addresses, since FIRST-LAST seldom ends where one of its CIDRs does.

use cidrd::{Cidr, PoolSpec, Span, cidr_index::CidrIndex, pool_document::without, wire::listed};

use crate::failure::Failure;

pub fn add(spec: &mut PoolSpec, span: Span) {
    spec.ranges.extend(minus(&Vec::from_iter(span.cidrs()), spec.ranges.iter().copied()));
    tidy(spec);
}

pub fn remove(spec: &mut PoolSpec, span: Span) -> Result<(), Failure> {
    check_within("ranges", &spec.ranges, span)?;
    spec.ranges = minus(&spec.ranges, span.cidrs());
    spec.draining_ranges = minus(&spec.draining_ranges, span.cidrs());
    tidy(spec);
    Ok(())
}

pub fn drain(spec: &mut PoolSpec, span: Span) -> Result<(), Failure> {
    check_within("ranges", &spec.ranges, span)?;
    spec.draining_ranges = minus(&spec.draining_ranges, span.cidrs());
    spec.draining_ranges.extend(span.cidrs());
    tidy(spec);
    Ok(())
}

pub fn reopen(spec: &mut PoolSpec, span: Span) -> Result<(), Failure> {
    check_within("draining ranges", &spec.draining_ranges, span)?;
    spec.draining_ranges = minus(&spec.draining_ranges, span.cidrs());
    tidy(spec);
    Ok(())
}

fn check_within(what: &str, ranges: &[Cidr], span: Span) -> Result<(), Failure> {
    if minus(&Vec::from_iter(span.cidrs()), ranges.iter().copied()).is_empty() {
        return Ok(());
    }
    Err(Failure::NotFound(format!("{span} is not wholly in the pool's {what}: [{}]", listed(runs(ranges.to_vec())))))
}

fn minus(ranges: &[Cidr], taken: impl Iterator<Item = Cidr>) -> Vec<Cidr> {
    let taken: CidrIndex<()> = taken.map(|cidr| (cidr, ())).collect();
    ranges.iter().flat_map(|&range| without(range, &taken)).collect()
}

/// Makes the ranges the fewest CIDRs, as a file's FIRST-LAST gives them. A draining part has CIDRs of its own.
fn tidy(spec: &mut PoolSpec) {
    spec.draining_ranges = merged(std::mem::take(&mut spec.draining_ranges));
    spec.ranges = merged(minus(&spec.ranges, spec.draining_ranges.iter().copied()));
    spec.ranges.extend(&spec.draining_ranges);
    spec.ranges.sort();
}

fn merged(ranges: Vec<Cidr>) -> Vec<Cidr> {
    runs(ranges).into_iter().flat_map(Span::cidrs).collect()
}

/// In address order, with the ranges that adjoin joined.
fn runs(mut ranges: Vec<Cidr>) -> Vec<Span> {
    ranges.sort();
    let span = |run: &[Cidr]| Span::new(run.first()?.address(), run.last()?.last_address()).ok();
    ranges.chunk_by(|a, b| a.is_followed_by(*b)).filter_map(span).collect()
}
