//! Pools that `cidrd-agent from-whereabouts` has paused, and which only it should resume.

use cidrd::{
    PoolSpec,
    kubernetes::{WHEREABOUTS_MOVED, WHEREABOUTS_STAGE_LABEL},
};

/// Why the pool must stay paused, if it must.
pub fn objection(pool: &PoolSpec) -> Option<String> {
    let stage = pool.labels.get(WHEREABOUTS_STAGE_LABEL).filter(|stage| pool.paused && *stage != WHEREABOUTS_MOVED)?;
    Some(format!(
        "pool {0} stays paused, since it has {WHEREABOUTS_STAGE_LABEL}={stage:?} and whereabouts may have granted its \
         addresses; run `cidrd-agent from-whereabouts --apply`, or use `pool resume {0} --force`",
        pool.name
    ))
}
