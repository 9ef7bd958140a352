//! What a request may contain. These checks need no state, so they run before a request is queued.

use std::{collections::BTreeSet, time::Duration};

pub use cidrd::limits::{AVOIDED, DESCRIPTION_BYTES, EXCLUSIONS, LABEL_VALUE_BYTES, LABELS, RANGES};
use cidrd::{
    AdoptRequest, AllocateRequest, ApplyPoolsRequest, CreatePoolRequest, Family, Filter, Labels, PoolSpec,
    ReleaseRequest, TransferRequest, UpdateAllocationRequest, wire::excerpt,
};

use super::Refusal;

// Together these keep one pool's update, which stores it three times, within one etcd transaction.
pub const NAME_BYTES: usize = 253;
pub const OWNER_BYTES: usize = 1024;
pub const UID_BYTES: usize = 256;
pub const MANAGED_EXCLUSIONS: usize = 256;
pub const SELECTOR_BYTES: usize = 4096;
pub const COOLDOWN: Duration = Duration::from_secs(3650 * 86_400);
pub const TTL: Duration = Duration::from_secs(3650 * 86_400);
pub const MATCH_LABELS: usize = 1024;
/// How deep child pools may nest, the top pool included.
pub const DEPTH: usize = 16;
/// The allocations that one transaction may put in other pools. Each has an event.
pub const MOVED: usize = 1_000_000;

pub fn at_most(field: &'static str, actual: usize, limit: usize, unit: &'static str) -> Result<(), Refusal> {
    if actual > limit { Err(Refusal::OverLimit { field, actual, limit, unit }) } else { Ok(()) }
}

/// A pool's or a space's name.
pub fn name(field: &'static str, name: &str) -> Result<(), Refusal> {
    text(field, name, NAME_BYTES)?;
    let plain = |c: char| c.is_ascii_alphanumeric();
    if name.starts_with(plain) && name.chars().all(|c| plain(c) || "-_.".contains(c)) {
        return Ok(());
    }
    let rule = "must be letters, digits, \"-\", \"_\" and \".\", and start with a letter or a digit";
    Err(Refusal::invalid(field, format!("{:?} {rule}", excerpt(name))))
}

pub fn owner(space: &str, owner: &str, uid: Option<&str>) -> Result<(), Refusal> {
    name("space", space)?;
    text("owner", owner, OWNER_BYTES)?;
    uid.map_or(Ok(()), |uid| text("uid", uid, UID_BYTES))
}

pub fn pool_name(space: &str, pool: &str) -> Result<(), Refusal> {
    name("space", space)?;
    name("name", pool)
}

pub fn pool(spec: &PoolSpec) -> Result<(), Refusal> {
    pool_name(&spec.space, &spec.name)?;
    spec.parent.iter().try_for_each(|parent| name("parent", parent))?;
    labels(&spec.labels)?;
    at_most("ranges", spec.ranges.len(), RANGES, "entries")?;
    at_most("draining_ranges", spec.draining_ranges.len(), RANGES, "entries")?;
    at_most("gateways", spec.gateways.len(), RANGES, "entries")?;
    at_most("exclusions", spec.exclusions.len(), EXCLUSIONS, "entries")?;
    at_most("selector", spec.selector.to_string().len(), SELECTOR_BYTES, "bytes")?;
    description_and_ttl(&spec.description, None)?;
    at_most("cooldown", seconds(spec.cooldown), seconds(COOLDOWN), "seconds")?;
    if let Some(management) = &spec.management {
        text("management.manager", &management.manager, UID_BYTES)?;
        at_most("management.ranges", management.ranges.len(), RANGES, "entries")?;
        at_most("management.exclusions", management.exclusions.len(), MANAGED_EXCLUSIONS, "entries")?;
    }
    Ok(())
}

pub fn create_pool(request: &CreatePoolRequest) -> Result<(), Refusal> {
    request.reservation.iter().try_for_each(|owner| text("reservation", owner, OWNER_BYTES))?;
    pool(&request.spec)
}

pub fn apply_pools(request: &ApplyPoolsRequest) -> Result<(), Refusal> {
    let created = request.create.iter().map(|it| (&it.spec.space, &it.spec.name, create_pool(it)));
    let updated = request.update.iter().map(|it| (&it.spec.space, &it.spec.name, pool(&it.spec)));
    let deleted = request.delete.iter().map(|it| {
        let dissolves = Refusal::invalid("dissolve", "is for DeletePool alone; give the children their new parent");
        (&it.space, &it.name, if it.dissolve { Err(dissolves) } else { pool_name(&it.space, &it.name) })
    });
    let mut seen = BTreeSet::new();
    for (space, name, outcome) in created.chain(updated).chain(deleted) {
        outcome.map_err(|refusal| refusal.in_pool(&excerpt(space), &excerpt(name)))?;
        if !seen.insert((space, name)) {
            return Err(Refusal::invalid("name", "stands in the request twice").in_pool(space, name));
        }
    }
    Ok(())
}

pub fn allocate(request: &AllocateRequest) -> Result<(), Refusal> {
    owner(&request.space, &request.owner, request.uid.as_deref())?;
    labels(&request.labels)?;
    description_and_ttl(&request.description, request.ttl)?;
    at_most("match_labels", request.match_labels.iter().len(), MATCH_LABELS, "entries")?;
    at_most("avoid", request.avoid.len(), AVOIDED, "entries")?;
    request.pool.iter().try_for_each(|pool| name("pool", pool))?;
    request.fallback_pool.iter().try_for_each(|pool| name("fallback_pool", pool))?;
    at_most("blocks", request.blocks.len(), Family::ALL.len(), "entries")?;
    for block in &request.blocks {
        block.pool.iter().try_for_each(|pool| name("blocks.pool", pool))?;
        if let Some(cidr) = block.cidr
            && (block.family.is_some_and(|family| family != cidr.family())
                || block.prefix_length.is_some_and(|length| length != cidr.prefix_length()))
        {
            return Err(Refusal::invalid(
                "blocks.cidr",
                format!("{cidr} contradicts the family or prefix_length beside it"),
            ));
        }
        if let (Some(family), Some(length)) = (block.family, block.prefix_length) {
            prefix_length("blocks.prefix_length", family, length)?;
        }
    }
    let families = request.blocks.iter().filter_map(|block| block.family.or(block.cidr.map(|cidr| cidr.family())));
    one_per_family("blocks", families)
}

pub fn adopt(request: &AdoptRequest) -> Result<(), Refusal> {
    owner(&request.space, &request.owner, request.uid.as_deref())?;
    labels(&request.labels)?;
    description_and_ttl(&request.description, request.ttl)?;
    if request.blocks.is_empty() {
        return Err(Refusal::invalid("blocks", "is required; to hold nothing, release the owner"));
    }
    one_per_family("blocks", request.blocks.iter().map(|cidr| cidr.family()))
}

pub fn release(request: &ReleaseRequest) -> Result<(), Refusal> {
    owner(&request.space, &request.owner, request.uid.as_deref())
}

pub fn update_allocation(request: &UpdateAllocationRequest) -> Result<(), Refusal> {
    owner(&request.space, &request.owner, request.uid.as_deref())?;
    request.labels.iter().try_for_each(labels)?;
    description_and_ttl(request.description.as_deref().unwrap_or_default(), request.ttl.flatten())
}

pub fn transfer(request: &TransferRequest) -> Result<(), Refusal> {
    owner(&request.space, &request.owner, request.uid.as_deref())?;
    text("new_owner", &request.new_owner, OWNER_BYTES)?;
    request.new_uid.iter().try_for_each(|uid| text("new_uid", uid, UID_BYTES))?;
    if request.new_owner == request.owner {
        return Err(Refusal::invalid("new_owner", "is the same as the owner"));
    }
    description_and_ttl("", request.ttl)
}

fn description_and_ttl(description: &str, ttl: Option<Duration>) -> Result<(), Refusal> {
    at_most("description", description.len(), DESCRIPTION_BYTES, "bytes")?;
    match ttl {
        Some(Duration::ZERO) => Err(Refusal::invalid("ttl", "is zero; leave it out for a grant that never expires")),
        Some(ttl) => at_most("ttl", seconds(ttl), seconds(TTL), "seconds"),
        None => Ok(()),
    }
}

fn seconds(duration: Duration) -> usize {
    usize::try_from(duration.as_secs()).unwrap_or(usize::MAX)
}

pub fn filter(filter: &Filter) -> Result<(), Refusal> {
    filter.space.iter().try_for_each(|space| name("space", space))?;
    filter.pool.iter().try_for_each(|pool| name("pool", pool))?;
    filter.owner.iter().try_for_each(|owner| text("owner", owner, OWNER_BYTES))?;
    filter.owner_prefix.iter().try_for_each(|prefix| text("owner_prefix", prefix, OWNER_BYTES))?;
    at_most("selector", filter.selector.to_string().len(), SELECTOR_BYTES, "bytes")
}

/// Before a selector is parsed. The limit is on its canonical form, so this leaves room for spaces and repeats.
pub fn selector_text(text: &str) -> Result<(), Refusal> {
    if text.len() > 16 * SELECTOR_BYTES { at_most("selector", text.len(), SELECTOR_BYTES, "bytes") } else { Ok(()) }
}

pub fn labels(labels: &Labels) -> Result<(), Refusal> {
    at_most("labels", labels.iter().len(), LABELS, "entries")?;
    labels.iter().try_for_each(|(key, value)| {
        if !Labels::is_valid_key(key) {
            let rule = "is not a Kubernetes label key, such as rack or example.com/rack";
            return Err(Refusal::invalid("labels", format!("{:?} {rule}", excerpt(key))));
        }
        at_most("labels", value.len(), LABEL_VALUE_BYTES, "bytes in a value")
    })
}

pub fn prefix_length(field: &'static str, family: Family, length: u8) -> Result<(), Refusal> {
    if length <= family.width() {
        return Ok(());
    }
    Err(Refusal::invalid(field, format!("/{length} is longer than an {family} address; use 0 to {}", family.width())))
}

pub fn one_per_family(field: &'static str, families: impl Iterator<Item = Family>) -> Result<(), Refusal> {
    let mut seen = Vec::new();
    for family in families {
        if seen.contains(&family) {
            return Err(Refusal::invalid(field, format!("has two {family} entries; give at most one per family")));
        }
        seen.push(family);
    }
    Ok(())
}

fn text(field: &'static str, text: &str, limit: usize) -> Result<(), Refusal> {
    at_most(field, text.len(), limit, "bytes")?;
    if text.is_empty() {
        Err(Refusal::invalid(field, "is required"))
    } else if text.contains(char::is_control) {
        Err(Refusal::invalid(field, format!("{:?} has a control character", excerpt(text))))
    } else {
        Ok(())
    }
}
