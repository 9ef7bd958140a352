//! The calls by which a restored pool learns that every host has recorded its addresses again.

use cidrd::{proto, wire::decode_space};

use super::{context::Context, error::Error};
use crate::ledger::limits;

const MOST_NODES: usize = 65_536;

pub async fn report_host(
    context: Context,
    mut report: proto::ReportHostRequest,
) -> Result<proto::ReportHostResponse, Error> {
    let (cluster, node) = context.scope.check_is_host()?;
    limits::at_most("recorded_epoch", report.recorded_epoch.len(), limits::UID_BYTES, "bytes")?;
    report.problem.truncate(report.problem.floor_char_boundary(limits::DESCRIPTION_BYTES));
    let ((), epoch) = context.run(|_, _, _| Ok(())).await?;
    context.shared.hosts.set_report(cluster, node, report);
    Ok(proto::ReportHostResponse { epoch })
}

pub async fn report_nodes(
    context: Context,
    request: proto::ReportNodesRequest,
) -> Result<proto::ReportNodesResponse, Error> {
    let cluster = request.cluster.trim();
    limits::name("cluster", cluster)?;
    limits::at_most("nodes", request.nodes.len(), MOST_NODES, "entries")?;
    request.nodes.iter().try_for_each(|node| limits::name("nodes", node))?;
    context.scope.check_cluster(cluster)?;
    // Of any other cluster, no host can report.
    if context.shared.access.host_clusters(|_| true).contains(cluster) {
        context.shared.hosts.set_nodes(cluster, request.nodes.into_iter().collect());
    }
    Ok(proto::ReportNodesResponse {})
}

pub async fn list_awaited(
    context: Context,
    request: proto::ListAwaitedNodesRequest,
) -> Result<proto::ListAwaitedNodesResponse, Error> {
    let (space, pool) = (decode_space(&request.space), request.pool.trim().to_owned());
    limits::pool_name(&space, &pool)?;
    context.scope.check_pool(&space, &pool)?;
    let clusters = context.shared.access.host_clusters(|scope| scope.has_pool(&space, &pool));
    let ((), epoch) = context.run(move |ledger, _, _| Ok(ledger.get_pool(&space, &pool).map(drop)?)).await?;
    let nodes = clusters.iter().flat_map(|cluster| context.shared.hosts.awaited(cluster, &epoch));
    Ok(proto::ListAwaitedNodesResponse { nodes: nodes.map(|node| context.scope.show_awaited(node)).collect(), epoch })
}
