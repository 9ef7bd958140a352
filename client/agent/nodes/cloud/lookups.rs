//! Asks the clouds about instances. Lookups run beside the work on Nodes, so one that hangs delays no other Node.

use std::collections::HashSet;

use futures::{FutureExt, StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};

use crate::nodes::model::{
    flags::CloudFlags,
    instance::{Answer, Instance, InstanceId},
};

/// Each client sets itself up on first use, so no credentials are sought for a cloud without Nodes.
#[derive(Default)]
pub struct Clouds {
    #[cfg(feature = "gcp")]
    gce: super::gce::Gce,
    #[cfg(feature = "aws")]
    aws: super::aws::Ec2,
}

impl Clouds {
    #[cfg_attr(not(feature = "cloud"), expect(unused_variables))]
    async fn describe(&self, flags: &CloudFlags, id: &InstanceId) -> Result<Instance, String> {
        match id {
            #[cfg(feature = "gcp")]
            InstanceId::Gce(path) => self.gce.describe(flags, path).await,
            #[cfg(feature = "aws")]
            InstanceId::Aws(id) => self.aws.describe(flags, id).await,
            #[cfg(not(all(feature = "gcp", feature = "aws")))]
            _ => Err("this cidrd-agent was built without that cloud".into()),
        }
    }
}

pub struct Lookups<'a> {
    clouds: &'a Clouds,
    flags: &'a CloudFlags,
    /// The Nodes that have a lookup running.
    nodes: HashSet<String>,
    running: FuturesUnordered<LocalBoxFuture<'a, (String, Answer)>>,
}

impl<'a> Lookups<'a> {
    pub fn new(clouds: &'a Clouds, flags: &'a CloudFlags) -> Self {
        Self { clouds, flags, nodes: HashSet::new(), running: FuturesUnordered::new() }
    }

    /// Starts a lookup for a Node, unless it has one running.
    pub fn start(&mut self, node: String, id: InstanceId) {
        let (clouds, flags) = (self.clouds, self.flags);
        if self.nodes.insert(node.clone()) {
            let lookup = async move { (node, Answer { instance: clouds.describe(flags, &id).await, id }) };
            self.running.push(lookup.boxed_local());
        }
    }

    /// The next Node to get its answer, or `None` if no lookup is running. It is safe to cancel.
    pub async fn next(&mut self) -> Option<(String, Answer)> {
        self.running.next().await.inspect(|(node, _)| _ = self.nodes.remove(node))
    }
}
