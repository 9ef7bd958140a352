//! The flags of `pool create` and `pool update`, and what they make of a pool's settings.

use std::{net::IpAddr, time::Duration};

use cidrd::{
    AddressError, Cidr, CreatePoolRequest, Family, PoolKind, PoolSpec, Selector, Span, Strategy, parse_address,
    pool_document::{add_missing, parse_size},
};
use clap::Args;

use super::slice;
use crate::{failure::Failure, input, session::Session, terminal::note};

/// A range as it was typed.
#[derive(Clone, Copy)]
pub enum Range {
    Cidr(Cidr),
    /// Only a slice of a subnet has these.
    FirstLast(Span),
}

impl std::str::FromStr for Range {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        if text.contains('-') { text.parse().map(Self::FirstLast) } else { text.parse().map(Self::Cidr) }
    }
}

/// The CIDRs, and apart from them each FIRST-LAST.
pub fn by_form(ranges: &[Range]) -> (Vec<Cidr>, Vec<Span>) {
    let (mut cidrs, mut spans) = (Vec::new(), Vec::new());
    for range in ranges {
        match *range {
            Range::Cidr(cidr) => cidrs.push(cidr),
            Range::FirstLast(span) => spans.push(span),
        }
    }
    (cidrs, spans)
}

fn cidrs(ranges: &[Range]) -> Vec<Cidr> {
    let span = |range: &Range| match *range {
        Range::Cidr(cidr) => Span::from(cidr),
        Range::FirstLast(span) => span,
    };
    ranges.iter().flat_map(|range| span(range).cidrs()).collect()
}

/// A pool that is no slice would take each aligned piece of FIRST-LAST for a subnet or a range of its own.
fn check_slice(ranges: &[Range], is_slice: bool) -> Result<(), Failure> {
    match ranges.iter().find(|range| matches!(range, Range::FirstLast(_))) {
        Some(Range::FirstLast(span)) if !is_slice => Err(Failure::input(format!(
            "{span} is FIRST-LAST, which only the child of an address pool can have; give a CIDR, or that pool as --parent"
        ))),
        _ => Ok(()),
    }
}

/// Whether a pool that exists can be changed by these ranges.
pub async fn check_ranges(session: &Session, spec: &PoolSpec, ranges: &[Range]) -> Result<(), Failure> {
    if by_form(ranges).1.is_empty() {
        return Ok(());
    }
    match &spec.parent {
        Some(parent) => check_slice(ranges, session.pool(parent).await?.spec.kind == PoolKind::Addresses),
        None => check_slice(ranges, false),
    }
}

#[derive(Args)]
pub struct Create {
    name: String,
    /// CIDRs, or FIRST-LAST for a slice of an address pool
    #[arg(value_name = "CIDR", value_delimiter = ',', required_unless_present_any = ["carve", "from_reservation"])]
    ranges: Vec<Range>,
    /// blocks, or addresses for single addresses [default: blocks, but addresses in an address pool]
    #[arg(long)]
    kind: Option<PoolKind>,
    /// The pool to carve the ranges from
    #[arg(long, value_name = "POOL", value_parser = input::name)]
    parent: Option<String>,
    /// Have the server choose a range of this size from the parent
    #[arg(long, value_name = "FAMILY/LENGTH", value_parser = parse_size, value_delimiter = ',', requires = "parent")]
    carve: Vec<(Family, u8)>,
    /// Take in the allocations and sibling pools that lie wholly inside it
    #[arg(long)]
    absorb: bool,
    /// Release this owner, and make its blocks the pool's ranges
    #[arg(long, value_name = "OWNER", value_parser = input::name)]
    from_reservation: Option<String>,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
pub struct Update {
    pub name: String,
    /// Add a range
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    add_range: Vec<Range>,
    /// Take in the allocations and sibling pools that lie wholly inside the added ranges
    #[arg(long, requires = "add_range")]
    pub absorb: bool,
    /// Move it to this pool, which must contain it
    #[arg(long, value_name = "POOL", value_parser = input::name)]
    parent: Option<String>,
    /// Move it to the top
    #[arg(long, conflicts_with = "parent")]
    no_parent: bool,
    /// Remove a range that is empty, or that an added one covers
    #[arg(long, value_name = "CIDR", value_delimiter = ',')]
    remove_range: Vec<Range>,
    /// Remove a range although it holds blocks; they stay held, outside the pool
    #[arg(long)]
    pub allow_stranded_blocks: bool,
    /// Remove an exclusion
    #[arg(long, value_name = "SPAN", value_delimiter = ',')]
    remove_exclusion: Vec<Span>,
    /// Remove a gateway
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = parse_address)]
    remove_gateway: Vec<IpAddr>,
    /// Remove a label
    #[arg(long, value_name = "KEY")]
    remove_label: Vec<String>,
    /// Forget the agent that manages the pool, so that it is an operator's
    #[arg(long)]
    unmanage: bool,
    #[command(flatten)]
    settings: Settings,
}

#[derive(Args)]
struct Settings {
    /// The default IPv4 block size [default: 24]
    #[arg(long, value_name = "N")]
    ipv4_prefix_length: Option<u8>,
    /// The default IPv6 block size [default: 64]
    #[arg(long, value_name = "N")]
    ipv6_prefix_length: Option<u8>,
    /// Never grant this address, CIDR or FIRST-LAST
    #[arg(long, value_name = "SPAN", value_delimiter = ',')]
    exclude: Vec<Span>,
    /// In an address pool: a range's gateway. One outside the ranges serves those that have none
    #[arg(long, value_name = "ADDRESS", value_delimiter = ',', value_parser = parse_address)]
    gateway: Vec<IpAddr>,
    /// rotate reuses a freed block last; pack keeps large blocks whole [default: rotate]
    #[arg(long)]
    strategy: Option<Strategy>,
    /// How long a freed block goes only to its last owner
    #[arg(long, value_name = "DURATION", value_parser = cidrd::text::parse_duration)]
    cooldown: Option<Duration>,
    /// May be chosen for requests that name no pool
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    auto_select: Option<bool>,
    /// The requests that it may be chosen for, as a label selector
    #[arg(long)]
    selector: Option<Selector>,
    /// Higher is chosen first
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    priority: Option<i32>,
    /// Make no grants until resumed
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    paused: Option<bool>,
    /// Set a label
    #[arg(long, value_name = "KEY=VALUE", value_parser = input::label)]
    label: Vec<(String, String)>,
    /// Free text; '' removes it
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
}

impl Settings {
    fn apply(self, spec: &mut PoolSpec) {
        spec.ipv4_prefix_length = self.ipv4_prefix_length.or(spec.ipv4_prefix_length);
        spec.ipv6_prefix_length = self.ipv6_prefix_length.or(spec.ipv6_prefix_length);
        add_missing(&mut spec.exclusions, self.exclude);
        add_missing(&mut spec.gateways, self.gateway);
        spec.strategy = self.strategy.unwrap_or(spec.strategy);
        spec.cooldown = self.cooldown.unwrap_or(spec.cooldown);
        spec.auto_select = self.auto_select.unwrap_or(spec.auto_select);
        spec.selector = self.selector.unwrap_or(spec.selector.clone());
        spec.priority = self.priority.unwrap_or(spec.priority);
        spec.paused = self.paused.unwrap_or(spec.paused);
        spec.description = self.description.unwrap_or(spec.description.clone());
        input::labels(self.label).iter().for_each(|(key, value)| spec.labels.insert(key, value));
    }
}

impl Create {
    pub async fn request(self, session: &Session) -> Result<CreatePoolRequest, Failure> {
        let parent = match &self.parent {
            Some(parent) => session.client.get_pool(&session.space, parent).await?,
            None => None,
        };
        // The server names a missing parent.
        let is_slice = parent.as_ref().is_some_and(|parent| parent.spec.kind == PoolKind::Addresses);
        check_slice(&self.ranges, is_slice || parent.is_none() && self.parent.is_some())?;
        let reserved = match self.from_reservation.as_ref().filter(|_| self.kind.is_none()) {
            Some(owner) => session.client.get_allocation(&session.space, owner).await?,
            None => None,
        };
        let is_slice = is_slice || reserved.is_some_and(|held| held.blocks.iter().any(|block| block.subnet.is_some()));
        let mut request = CreatePoolRequest::from(PoolSpec::new(self.name, cidrs(&self.ranges)));
        request.spec.kind = self.kind.unwrap_or(if is_slice { PoolKind::Addresses } else { PoolKind::Blocks });
        (request.spec.space, request.spec.parent) = (session.space.clone(), self.parent);
        (request.carve, request.absorb, request.reservation) = (self.carve, self.absorb, self.from_reservation);
        self.settings.apply(&mut request.spec);
        Ok(request)
    }
}

impl Update {
    pub async fn check(&self, session: &Session, spec: &PoolSpec) -> Result<(), Failure> {
        check_ranges(session, spec, &[&self.add_range[..], &self.remove_range[..]].concat()).await
    }

    pub fn apply(self, spec: &mut PoolSpec) -> Result<(), Failure> {
        spec.parent = self.parent.or(spec.parent.take()).filter(|_| !self.no_parent);
        let ((removed, removed_spans), (added, added_spans)) = (by_form(&self.remove_range), by_form(&self.add_range));
        remove("ranges", &mut spec.ranges, &removed)?;
        if !removed_spans.is_empty() || !added_spans.is_empty() {
            spec.draining_ranges.retain(|range| !removed.contains(range));
        }
        removed_spans.into_iter().try_for_each(|span| slice::remove(spec, span))?;
        remove("exclusions", &mut spec.exclusions, &self.remove_exclusion)?;
        remove("gateways", &mut spec.gateways, &self.remove_gateway)?;
        added_spans.into_iter().for_each(|span| slice::add(spec, span));
        add_missing(&mut spec.ranges, added);
        for missing in self.remove_label.iter().filter(|key| spec.labels.get(key).is_none()) {
            note(format_args!("warning: the pool has no label {missing:?} to remove"));
        }
        spec.labels = spec.labels.iter().filter(|(key, _)| !self.remove_label.iter().any(|gone| gone == key)).collect();
        spec.management.take_if(|_| self.unmanage);
        self.settings.apply(spec);
        Ok(())
    }
}

pub fn remove<T: PartialEq + std::fmt::Display>(what: &str, list: &mut Vec<T>, items: &[T]) -> Result<(), Failure> {
    if let Some(missing) = items.iter().find(|item| !list.contains(item)) {
        return Err(Failure::NotFound(format!(
            "{missing} is not one of the pool's {what}: [{}]",
            cidrd::wire::listed(&*list)
        )));
    }
    list.retain(|item| !items.contains(item));
    Ok(())
}
