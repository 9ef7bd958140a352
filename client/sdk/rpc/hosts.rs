//! The calls by which a restored server learns that every host has recorded its addresses again.

use crate::{
    Client, Error,
    kubernetes::AwaitedNode,
    proto,
    rpc::client::{Retry, call},
    wire::given,
};

#[doc(hidden)]
impl Client {
    /// Returns the server's epoch.
    pub async fn report_host(&self, recorded_epoch: &str, problem: &str) -> Result<String, Error> {
        let request = proto::ReportHostRequest { recorded_epoch: recorded_epoch.into(), problem: problem.into() };
        Ok(call!(self, Retry::Always, report_host, request)?.epoch)
    }

    pub async fn report_nodes(&self, cluster: &str, nodes: Vec<String>) -> Result<(), Error> {
        let request = proto::ReportNodesRequest { cluster: cluster.into(), nodes };
        call!(self, Retry::Always, report_nodes, request).map(drop)
    }

    pub async fn awaited_nodes(&self, space: &str, pool: &str) -> Result<Vec<AwaitedNode>, Error> {
        let request = proto::ListAwaitedNodesRequest { space: space.into(), pool: pool.into() };
        let nodes = call!(self, Retry::Always, list_awaited_nodes, request)?.nodes.into_iter();
        Ok(nodes.map(|it| AwaitedNode { cluster: it.cluster, node: given(&it.node), reason: it.reason }).collect())
    }
}
