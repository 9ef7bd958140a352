//! The Nodes that a paused pool waits for after a restore.

use cidrd::{PoolSpec, Reason, kubernetes::AwaitedNode};
use serde_json::{Value, json};

use super::moving;
use crate::{
    failure::Failure,
    session::Session,
    terminal::{escaped, note},
};

const SHOWN: usize = 20;

pub async fn nodes(session: &Session, pool: &PoolSpec) -> Result<Vec<AwaitedNode>, Failure> {
    if !pool.paused {
        return Ok(Vec::new());
    }
    match session.client.awaited_nodes(&pool.space, &pool.name).await {
        // Such a server has no hosts that report.
        Err(error) if error.reason() == Reason::Unimplemented => Ok(Vec::new()),
        nodes => Ok(nodes?),
    }
}

/// Fails while resuming the pool could grant an address that a running pod has.
pub async fn check(session: &Session, pool: &PoolSpec) -> Result<(), Failure> {
    if let Some(objection) = moving::objection(pool) {
        return Err(Failure::Refused(objection));
    }
    refuse_if_any(pool, &nodes(session, pool).await?)
}

pub fn refuse_if_any(pool: &PoolSpec, nodes: &[AwaitedNode]) -> Result<(), Failure> {
    if nodes.is_empty() {
        return Ok(());
    }
    text(nodes).trim().lines().for_each(note);
    let problem = format!(
        "pool {} stays paused, since their pods may have addresses that the server does not know of",
        pool.name
    );
    Err(Failure::Refused(format!("{problem}; wait, delete the Nodes that are gone, or use `pool resume --force`")))
}

pub fn text(nodes: &[AwaitedNode]) -> String {
    if nodes.is_empty() {
        return String::new();
    }
    let line = |AwaitedNode { cluster, node, reason }: &AwaitedNode| {
        let name =
            node.as_ref().map_or_else(|| format!("all of cluster {cluster}"), |node| format!("{cluster}/{node}"));
        format!("  {}: {}\n", escaped(&name), escaped(reason))
    };
    let more =
        (nodes.len() > SHOWN).then(|| format!("  and {} more; `pool get -o json` has them all\n", nodes.len() - SHOWN));
    format!("\nNodes that have yet to report:\n{}", String::from_iter(nodes.iter().take(SHOWN).map(line).chain(more)))
}

pub fn with_nodes(mut pool: Value, nodes: &[AwaitedNode]) -> Value {
    if !nodes.is_empty() {
        let entry = |it: &AwaitedNode| json!({"cluster": it.cluster, "node": it.node, "reason": it.reason});
        pool["awaitedNodes"] = nodes.iter().map(entry).collect();
    }
    pool
}
