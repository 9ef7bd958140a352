//! A Node's annotations: those that pin it to a pool, a size or a block, and those that have no effect.

use cidrd::{
    Allocation, BlockRequest, Cidr, Family, PoolKind,
    wire::{excerpt, listed},
};

use super::problem::Problem;
use crate::{
    host::annotation,
    nodes::model::{node::Node, settings::Settings, source::Source, state::State},
};

const POOL: &str = "cidrd.io/pool";
const BLOCKS: &str = "cidrd.io/pod-cidrs";
const SIZES: [(Family, &str); 2] =
    [(Family::Ipv4, "cidrd.io/ipv4-prefix-length"), (Family::Ipv6, "cidrd.io/ipv6-prefix-length")];

#[derive(Default)]
pub struct Pins {
    pub pool: Option<String>,
    blocks: Vec<Cidr>,
    sizes: Vec<(Family, u8)>,
}

impl Pins {
    pub fn of(state: &State, node: &Node) -> Result<Self, Problem> {
        if !state.settings.allow_pinning {
            return Ok(Self::default());
        }
        let annotation = |key| node.annotations.get(key).map(str::trim).filter(|text| !text.is_empty());
        let mut pins = Self { pool: annotation(POOL).map(str::to_owned), ..Self::default() };
        if let Some(name) = &pins.pool {
            let missing = || Problem::NotAvailable(format!("annotation {POOL}: there is no pool {:?}", excerpt(name)));
            let spec = &state.cache.pools.get(name).ok_or_else(missing)?.spec;
            if spec.kind != PoolKind::Blocks || (!super::pools::is_shared(spec) && state.settings.pool != pins.pool) {
                return Err(malformed(
                    POOL,
                    format!("pool {name:?} is another agent's, a host's, or of single addresses"),
                ));
            }
        }
        for text in annotation(BLOCKS).into_iter().flat_map(|text| text.split(',')) {
            let block: Cidr = text.parse().map_err(|error| malformed(BLOCKS, error))?;
            if pins.blocks.iter().any(|other| other.family() == block.family()) {
                return Err(malformed(BLOCKS, format!("it has two {} blocks", block.family())));
            }
            pins.blocks.push(block);
        }
        for (family, key) in SIZES {
            let Some(text) = annotation(key) else { continue };
            let length = text.trim_start_matches('/').parse().ok().filter(|&length| length <= family.width());
            let invalid =
                || malformed(key, format!("{:?} is not a number from 0 to {}", excerpt(text), family.width()));
            pins.sizes.push((family, length.ok_or_else(invalid)?));
        }
        Ok(pins)
    }

    /// Refuses a pinned block of a family that the Node gets from no pool, since no request could carry it.
    pub fn check_families(&self, is_from_a_pool: impl Fn(Family) -> bool) -> Result<(), Problem> {
        match self.blocks.iter().find(|block| !is_from_a_pool(block.family())) {
            Some(block) => {
                Err(malformed(BLOCKS, format!("{block} is {}, which no pool gives this Node", block.family())))
            }
            None => Ok(()),
        }
    }

    pub fn apply(&self, family: Family, request: &mut BlockRequest) {
        let size = self.sizes.iter().find(|(of, _)| *of == family).map(|&(_, length)| length);
        request.cidr = self.blocks.iter().copied().find(|block| block.family() == family);
        request.prefix_length = size.or(request.prefix_length.filter(|_| request.cidr.is_none()));
    }
}

/// Says which of the Node's annotations have no effect, and why. `held` is the record of its blocks, if it has any.
pub fn ignored(settings: &Settings, node: &Node, held: Option<&Allocation>) -> Vec<String> {
    let why_ignored = |key: &str, value: &str| {
        let size = SIZES.iter().find(|(_, of)| *of == key).map(|&(family, _)| family);
        if key == annotation::KEY {
            let is_used = settings.source_of(node, Family::Ipv6) == Source::HostPrefix || settings.by_provider;
            return match annotation::parse(value) {
                Ok(_) if is_used => None,
                Ok(_) => Some("the agent runs without --ipv6-source=host-prefix".into()),
                // For a Node without blocks, the request reports this.
                Err(why) => held.map(|_| why),
            };
        }
        if key != POOL && key != BLOCKS && size.is_none() {
            return Some("the agent knows no such annotation".into());
        }
        if !settings.allow_pinning {
            return Some("the agent runs without --allow-pinning".into());
        }
        let held = held?;
        let is_met = match size {
            Some(family) => held
                .block(family)
                .is_some_and(|it| value.trim_start_matches('/').parse() == Ok(it.cidr.prefix_length())),
            None if key == POOL => held.blocks.iter().any(|block| block.pool.as_deref() == Some(value)),
            None => value.split(',').all(|text| text.parse().is_ok_and(|block: Cidr| node.blocks.contains(&block))),
        };
        let blocks = listed(&node.blocks);
        (!is_met).then(|| format!("it says {:?}, but the Node has {blocks}, which cannot change", excerpt(value)))
    };
    let given = node.annotations.iter().filter(|(_, value)| !value.trim().is_empty());
    given.filter_map(|(key, value)| Some(format!("{key} has no effect: {}", why_ignored(key, value.trim())?))).collect()
}

fn malformed(key: &str, problem: impl std::fmt::Display) -> Problem {
    Problem::Refused(format!("annotation {key}: {problem}"))
}
