//! The cluster's pool: kept in line with `--cluster-cidr`, or only checked for `--pool`.

use cidrd::{Cidr, Management, PoolField, PoolKind, PoolSpec, Reason, Span, UpdatePoolRequest, wire::listed};
use tracing::{info, warn};

use crate::{
    context::Context,
    controller::Interruption,
    settings::{Settings, mask_flag},
    sources::host_prefix,
};

/// Brings the pool in line with the flags. A new pool starts paused, until the Nodes are adopted.
pub async fn prepare(context: &Context<'_>) -> Result<(), Interruption> {
    let (settings, server) = (context.settings, &context.server);
    let Some(name) = &settings.pool else { return Ok(()) };
    let current = server.get_pool(&settings.space, name).await?;
    if let Some(pool) = &current {
        let other =
            pool.spec.management.as_ref().filter(|_| !context.manages(pool)).map(|management| &management.manager);
        match other {
            Some(other) if settings.manages_pool() => return Err(Interruption::Fatal(context.name_clash(other))),
            Some(other) => {
                let advice = "clusters can share only a pool that an operator created";
                return Err(Interruption::Fatal(format!(
                    "pool {name:?} is managed by the agent of cluster {other}; {advice}"
                )));
            }
            None if pool.spec.kind != PoolKind::Blocks => {
                return Err(Interruption::Fatal(format!(
                    "pool {name:?} grants single addresses, and Nodes need blocks"
                )));
            }
            None => {}
        }
    }
    if !settings.manages_pool() {
        let Some(pool) = &current else {
            warn!("waiting for pool {name:?} to be created in space {:?}", settings.space);
            return Ok(());
        };
        if pool.spec.paused {
            let advice = "once every block that is in use is recorded, run";
            warn!("pool {name:?} is paused; {advice} `cidrctl pool resume {name}`");
        }
        let has_source = |family| settings.by_provider || settings.sources.contains_key(&family);
        for &family in settings.mask_sizes.keys() {
            if !has_source(family) && !pool.spec.families().any(|offered| offered == family) {
                warn!("{} has no effect, since pool {name:?} has no {family} range", mask_flag(family));
            }
        }
        return Ok(());
    }

    let base = current.as_ref().map_or_else(|| new_pool(name, settings), |pool| pool.spec.clone());
    let wanted =
        in_line(base, settings, &context.cluster_id, &context.service_ranges()).map_err(Interruption::Fatal)?;
    let saved = match current.map(|pool| UpdatePoolRequest::between(&pool, wanted.clone())) {
        None => server.create_pool(wanted).await,
        Some(None) => return Ok(()),
        Some(Some(mut update)) => {
            update.allow_stranded_blocks = true;
            server.update_pool(update).await
        }
    };
    let saved = saved.map_err(|error| match (error.reason(), error.metadata("pool")) {
        (Reason::PoolOverlap, Some(other)) => Interruption::Fatal(format!(
            "--cluster-cidr {} overlaps pool {other:?}. To draw from that pool, give --pool={other} in place of \
             --cluster-cidr; if this cluster is on a network of its own, give it its own --space",
            listed(&settings.cluster_ranges)
        )),
        _ => error.into(),
    })?;
    let spec = &saved.pool.spec;
    info!(pool = name, ranges = listed(&spec.ranges), draining = listed(&spec.draining_ranges), "set up the pool");
    saved.warnings.iter().for_each(|warning| warn!(pool = name, "{warning}"));
    Ok(())
}

fn new_pool(name: &str, settings: &Settings) -> PoolSpec {
    let mut new = PoolSpec::new(name, []);
    (new.space, new.paused) = (settings.space.clone(), true);
    new
}

/// What a sweep would do to the cluster's pool, in words.
pub fn planned(current: Option<&PoolSpec>, settings: &Settings, cluster_id: &str, services: &[Cidr]) -> Vec<String> {
    let Some(name) = settings.pool.as_ref().filter(|_| settings.manages_pool()) else { return Vec::new() };
    let Some(before) = current else {
        return vec![format!("create pool {name} with {}", listed(&settings.cluster_ranges))];
    };
    let after = match in_line(before.clone(), settings, cluster_id, services) {
        Ok(after) => after,
        Err(why) => return vec![format!("stop the agent: {why}")],
    };
    let aspects = |spec: &PoolSpec| {
        let sizes = spec.families().map(|family| format!("{family} /{}", spec.prefix_length(family)));
        [
            ("ranges", listed(&spec.ranges)),
            ("draining ranges", listed(&spec.draining_ranges)),
            ("exclusions", listed(&spec.exclusions)),
            ("block sizes", listed(sizes)),
        ]
    };
    let changed = aspects(before).into_iter().zip(aspects(&after)).filter(|(before, after)| before != after);
    let changes =
        changed.map(|((what, from), (_, to))| format!("change the {what} of pool {name} from [{from}] to [{to}]"));
    changes.chain(before.paused.then(|| format!("resume pool {name}"))).collect()
}

/// Once every Node is adopted: resumes the pools that this agent manages, and deletes unused host prefixes.
pub async fn resume(context: &Context<'_>) -> Result<(), Interruption> {
    let ours: Vec<_> = context.record.borrow().pools.values().filter(|pool| context.manages(pool)).cloned().collect();
    for mut pool in ours {
        if pool.usage.iter().all(|usage| usage.held == 0) && host_prefix::delete_if_unused(context, &pool).await? {
            continue;
        }
        if std::mem::take(&mut pool.spec.paused) {
            // The revision makes sure that this is still the store in which the Nodes were adopted.
            let mut update = UpdatePoolRequest::new(pool.spec.clone(), [PoolField::Paused]);
            update.revision = Some(pool.revision);
            context.server.update_pool(update).await?;
            info!(pool = pool.spec.name, "resumed the pool, as every Node is adopted");
        }
    }
    Ok(())
}

/// The pool as the flags want it, with all that an operator added left alone.
///
/// `management.ranges` has the flag's ranges. One that leaves the flag is drained and leaves that list
/// too, so a listed range that drains was drained by an operator, and stays so.
fn in_line(mut spec: PoolSpec, settings: &Settings, cluster_id: &str, services: &[Cidr]) -> Result<PoolSpec, String> {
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
    use clap::Parser;

    use super::*;
    use crate::flags::Flags;

    fn restart(spec: PoolSpec, flags: &str) -> Result<PoolSpec, String> {
        let flags = Flags::parse_from(["cidrd-agent"].into_iter().chain(flags.split(' ')));
        let settings = Settings::new(&flags.run.plan).unwrap();
        let wanted = in_line(spec, &settings, "id", &settings.service_ranges)?;
        assert_eq!(in_line(wanted.clone(), &settings, "id", &settings.service_ranges).as_ref(), Ok(&wanted));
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
    fn an_audit_tells_what_new_flags_would_change() {
        let spec = restart(PoolSpec::new("kubernetes-pods", []), "--cluster-cidr 10.0.0.0/16").unwrap();
        let plan = |spec, range| {
            let settings =
                Settings::new(&Flags::parse_from(["cidrd-agent", "--cluster-cidr", range]).run.plan).unwrap();
            planned(spec, &settings, "id", &[])
        };
        assert_eq!(plan(None, "10.0.0.0/16"), ["create pool kubernetes-pods with 10.0.0.0/16"]);
        assert_eq!(plan(Some(&spec), "10.0.0.0/16"), [""; 0]);
        assert_eq!(
            plan(Some(&spec), "10.9.0.0/16"),
            [
                "change the ranges of pool kubernetes-pods from [10.0.0.0/16] to [10.0.0.0/16, 10.9.0.0/16]",
                "change the draining ranges of pool kubernetes-pods from [] to [10.0.0.0/16]"
            ]
        );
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
