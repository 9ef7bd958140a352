//! The cluster's pool. With `--cluster-cidr` it is kept in line with the flags, and with `--pool` it is only checked.

use cidrd::{Cidr, Management, Pool, PoolKind, PoolSpec, Span};

use crate::nodes::model::{
    settings::{Settings, mask_flag},
    state::State,
};

/// The pool as it should be, or `None` if it is an operator's. An error means that the agent cannot run.
///
/// A new pool starts paused, so that it grants nothing until the Nodes are adopted.
pub fn wanted(state: &State, name: &str, current: Option<&Pool>) -> Result<Option<PoolSpec>, String> {
    let settings = &state.settings;
    if let Some(pool) = current {
        match pool.spec.management.as_ref().filter(|_| !state.manages(pool)).map(|management| &management.manager) {
            Some(other) if settings.manages_pool() => return Err(state.name_clash(other)),
            Some(other) if !is_shared(&pool.spec) => {
                let advice = "clusters can share only a pool that an operator created";
                return Err(format!("pool {name:?} is managed by the agent of cluster {other}; {advice}"));
            }
            _ if pool.spec.kind != PoolKind::Blocks => {
                return Err(format!("pool {name:?} grants single addresses, and Nodes need blocks"));
            }
            _ => {}
        }
    }
    if !settings.manages_pool() {
        return Ok(None);
    }
    let mut new = PoolSpec::new(name, []);
    (new.space, new.paused) = (settings.space.clone(), true);
    let spec = current.map_or(new, |pool| pool.spec.clone());
    with_flags(spec, settings, &state.cluster_id, &state.service_ranges()).map(Some)
}

/// Whether a pool is an operator's, and not an agent's own.
pub fn is_shared(spec: &PoolSpec) -> bool {
    spec.management.as_ref().is_none_or(Management::is_by_address_pool)
}

/// What an operator should know about the pool that `--pool` names.
pub fn warnings(settings: &Settings, name: &str, current: Option<&Pool>) -> Vec<String> {
    let Some(pool) = current else {
        return vec![format!("waiting for pool {name:?} to be created in space {:?}", settings.space)];
    };
    let advice = "once every block that is in use is recorded, run";
    let paused = pool.spec.paused.then(|| format!("pool {name:?} is paused; {advice} `cidrctl pool resume {name}`"));
    let is_unused = |family| {
        !settings.by_provider && !settings.sources.contains_key(family) && pool.spec.families().all(|it| it != *family)
    };
    let unused = settings.mask_sizes.keys().filter(|family| is_unused(*family));
    let unused = unused.map(|&it| format!("{} has no effect, since pool {name:?} has no {it} range", mask_flag(it)));
    paused.into_iter().chain(unused).collect()
}

/// Applies the flags to a pool, and leaves alone all that an operator added or drained.
///
/// `management.ranges` lists the ranges that came from the flag. A range that leaves the flag is drained, and leaves
/// that list. So if a range is in the list and draining, an operator drained it, and it stays so.
fn with_flags(
    mut spec: PoolSpec,
    settings: &Settings,
    cluster_id: &str,
    services: &[Cidr],
) -> Result<PoolSpec, String> {
    let before = spec.management.take().unwrap_or_default();
    let flagged = &settings.cluster_ranges;
    let dropped = before.ranges.iter().filter(|range| !flagged.contains(range) && spec.ranges.contains(range));
    let dropped: Vec<_> = dropped.filter(|range| !spec.draining_ranges.contains(range)).copied().collect();
    spec.draining_ranges.extend(dropped);

    for &range in flagged {
        spec.set_prefix_length(range.family(), settings.managed_mask_size(range.family()));
        if before.ranges.contains(&range) && spec.ranges.contains(&range) {
            continue;
        }
        if let Some(added) = spec.open_ranges().find(|&open| open != range && open.overlaps(range)) {
            return Err(format!(
                "--cluster-cidr {range} overlaps {added}, which an operator added to pool {:?}; drain that range first",
                spec.name
            ));
        }
        spec.draining_ranges.retain(|earlier| !earlier.overlaps(range));
        spec.ranges.retain(|earlier| !earlier.overlaps(range));
        spec.ranges.push(range);
    }

    let in_pool = services.iter().filter(|service| spec.ranges.iter().any(|range| range.overlaps(**service)));
    let in_pool: Vec<Span> = in_pool.map(|&service| service.into()).collect();
    spec.exclusions.retain(|span| !before.exclusions.contains(span) || in_pool.contains(span));
    let mut management = Management::by(cluster_id);
    management.ranges.clone_from(flagged);
    for span in in_pool {
        let is_new = !spec.exclusions.contains(&span);
        spec.exclusions.extend(is_new.then_some(span));
        management.exclusions.extend((is_new || before.exclusions.contains(&span)).then_some(span));
    }
    spec.management = Some(management);
    Ok(spec)
}

#[cfg(test)]
mod tests {
    use cidrd::wire::listed;

    use super::*;

    fn restart(spec: PoolSpec, flags: &str) -> Result<PoolSpec, String> {
        let settings = Settings::parse(flags);
        let wanted = with_flags(spec, &settings, "id", &settings.service_ranges)?;
        assert_eq!(with_flags(wanted.clone(), &settings, "id", &settings.service_ranges).as_ref(), Ok(&wanted));
        Ok(wanted)
    }

    fn ranges(spec: &PoolSpec) -> (String, String) {
        (listed(&spec.ranges), listed(&spec.draining_ranges))
    }

    #[test]
    fn a_dropped_range_drains_and_a_returning_one_reopens() {
        let spec = restart(PoolSpec::default(), "--cluster-cidr 10.0.0.0/16").unwrap();
        let spec = restart(spec, "--cluster-cidr 10.1.0.0/16").unwrap();
        assert_eq!(ranges(&spec), ("10.0.0.0/16, 10.1.0.0/16".into(), "10.0.0.0/16".into()));
        let spec = restart(spec, "--cluster-cidr 10.0.0.0/16").unwrap();
        assert_eq!(ranges(&spec), ("10.1.0.0/16, 10.0.0.0/16".into(), "10.1.0.0/16".into()));
        let spec = restart(spec, "--cluster-cidr 10.0.0.0/15").unwrap();
        assert_eq!(ranges(&spec), ("10.0.0.0/15".into(), String::new()));
    }

    #[test]
    fn what_an_operator_did_is_left_alone() {
        let mut spec =
            restart(PoolSpec::default(), "--cluster-cidr 10.0.0.0/16 --service-cluster-ip-range 10.0.8.0/24").unwrap();
        spec.ranges.push("10.9.0.0/16".parse().unwrap());
        spec.draining_ranges.push("10.0.0.0/16".parse().unwrap());
        spec.exclusions.push("10.0.0.7".parse().unwrap());
        let spec = restart(spec, "--cluster-cidr 10.0.0.0/16 --service-cluster-ip-range 10.0.9.0/24").unwrap();
        assert_eq!(ranges(&spec), ("10.0.0.0/16, 10.9.0.0/16".into(), "10.0.0.0/16".into()));
        assert_eq!(listed(&spec.exclusions), "10.0.0.7, 10.0.9.0/24");
        assert!(
            restart(spec, "--cluster-cidr 10.0.0.0/8").unwrap_err().contains("10.9.0.0/16, which an operator added")
        );
    }
}
