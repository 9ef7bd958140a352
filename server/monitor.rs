//! What a scrape and a probe see of the server.

use std::{
    fs,
    path::{Path, PathBuf},
};

use cidrd::{Family, Filter, Pool, monitoring::Monitored};
use prometheus_client::registry::Registry;

use crate::{
    engine::Engine,
    ledger::{Ledger, OwnerKey},
    metrics::{METRICS, State},
    replica::RoleChanges,
};

const SOON: std::time::Duration = std::time::Duration::from_secs(24 * 3600);

#[derive(Clone)]
pub struct Monitor {
    pub roles: RoleChanges,
    /// `None` on etcd, which reports its own size.
    pub data_dir: Option<PathBuf>,
}

impl Monitored for Monitor {
    fn is_ready(&self) -> bool {
        self.roles.borrow().is_serving()
    }

    async fn metrics(&self) -> &'static Registry {
        let engine = self.roles.borrow().engine();
        let usage = match engine {
            Some(engine) => usage(&engine).await,
            None => None,
        };
        let is_leading = usage.is_some();
        let Usage { pools, conflicts_outside_pools, expiring } = usage.unwrap_or_default();
        let store_bytes = self.data_dir.as_deref().map(size);
        METRICS.with_state(State {
            is_serving: self.is_ready(),
            is_leading,
            store_bytes,
            pools,
            expiring,
            conflicts_outside_pools,
        })
    }
}

#[derive(Default)]
struct Usage {
    pools: Vec<Pool>,
    conflicts_outside_pools: Vec<(String, Family, u64)>,
    expiring: Vec<(String, usize)>,
}

async fn usage(engine: &Engine) -> Option<Usage> {
    let pools = pools(engine).await?;
    let read = |ledger: &mut Ledger, now| (ledger.conflicts_outside_pools(), ledger.expiring(), now + SOON);
    let (conflicts_outside_pools, expiring, soon) = engine.run(read).await.ok()?;
    let count = move || Usage { expiring: expiring.count_before(soon, &pools), pools, conflicts_outside_pools };
    tokio::task::spawn_blocking(count).await.ok()
}

/// Page by page, so that changes go on in between.
async fn pools(engine: &Engine) -> Option<Vec<Pool>> {
    let (mut pools, mut next) = (Vec::new(), Some(OwnerKey::default()));
    while let Some(start) = next {
        let read = move |ledger: &mut Ledger, _| {
            ledger.pools_at(&Filter::all_spaces().into(), |_| true, ledger.log().revision(), &start, usize::MAX)
        };
        let page = engine.run(read).await.ok()?.ok()?;
        pools.extend(page.pools);
        next = page.end;
    }
    Some(pools)
}

fn size(folder: &Path) -> u64 {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries
        .filter_map(|entry| {
            entry.metadata().ok().map(|file| if file.is_dir() { size(&entry.path()) } else { file.len() })
        })
        .sum()
}
