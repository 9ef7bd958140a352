//! The pools that keep the exclusions of ranges which came before their prefix. They drain, so they grant nothing.

use cidrd::{Cidr, PoolSpec};

use super::names::{IMPORTED_LABEL, pool_name};

pub fn name(cidr: Cidr) -> String {
    format!("ranges-{}", pool_name(cidr))
}

/// One that was reopened or given other ranges may be relied on by name, so it counts as an ordinary pool.
pub fn is_untouched(spec: &PoolSpec) -> bool {
    spec.draining
        && spec.labels.get(IMPORTED_LABEL).is_some()
        && matches!(spec.ranges[..], [cidr] if spec.name == name(cidr))
}
