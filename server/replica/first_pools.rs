//! The pools given with `--pool`.

use std::time::SystemTime;

use anyhow::Context;
use cidrd::{PoolSpec, wire::listed};
use tracing::{info, warn};

use crate::ledger::{Call, Facts, Ledger, Refusal};

fn call() -> Call {
    Call { now: SystemTime::now(), caller: "--pool".into() }
}

/// Tries the flags on an empty ledger, so that a mistake in them is found before the store is touched.
pub fn check(pools: &[PoolSpec]) -> anyhow::Result<()> {
    let mut scratch = Ledger::new(Facts::default());
    pools.iter().try_for_each(|spec| {
        scratch.create_pool(&call(), spec.clone().into()).map(drop).with_context(|| format!("--pool {}", spec.name))
    })
}

/// Creates those that are missing. The store wins over the flags, so that no restart undoes an operator's change.
pub fn create(ledger: &mut Ledger, pools: &[PoolSpec]) {
    for spec in pools {
        let pool = &spec.name;
        match ledger.create_pool(&call(), spec.clone().into()) {
            Ok(saved) => {
                info!(pool, ranges = listed(&spec.ranges), "created a pool");
                saved.warnings.iter().for_each(|warning| warn!(pool, "{warning}"));
            }
            Err(Refusal::PoolExists { .. }) => {
                let ranges = ledger.get_pool(&spec.space, pool).map(|found| found.spec.ranges).unwrap_or_default();
                if ranges != spec.ranges {
                    warn!(
                        pool,
                        ranges = listed(ranges),
                        "the pool exists with other ranges, and --pool leaves it as it is"
                    );
                }
            }
            Err(refusal) => warn!(pool, "--pool is ignored: {refusal}"),
        }
    }
}
