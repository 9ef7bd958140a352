//! The watches on the API server, as one stream.

use futures::{StreamExt, stream, stream::LocalBoxStream};
use k8s_openapi::api::core::v1::Namespace;

use crate::{
    cluster_api::objects::{ADDRESS_VERSIONS, Address, CLAIM_VERSIONS, CLUSTER_VERSIONS, Claim, WorkloadCluster},
    kube::{
        cluster::Cluster,
        custom::{Kind, watch},
        readiness::Readiness,
        watch::{Change, Watch},
    },
    resources::objects::{ADDRESS_CLAIM, ADDRESS_POOL, AddressClaim, AddressPool},
};

/// Which claims are served. AddressPools always are.
#[derive(Debug, Clone, Default)]
pub struct Served {
    pub address_claims: bool,
    pub cluster_api: bool,
    /// Cluster API's claims in this namespace alone.
    pub namespace: Option<String>,
}

pub enum Input {
    Namespace(Change<Namespace>),
    Pool(Change<AddressPool>),
    AddressClaim(Change<AddressClaim>),
    Claim(Change<Claim>, Kind),
    Address(Change<Address>, Kind),
    Cluster(Change<WorkloadCluster>),
}

/// With the number of watches.
pub fn start<'a>(cluster: &'a Cluster, readiness: &Readiness, served: &Served) -> (LocalBoxStream<'a, Input>, usize) {
    let mut watches = vec![
        Watch::new(cluster, readiness).start().map(Input::Namespace).boxed_local(),
        watch(cluster, readiness, &[ADDRESS_POOL]).map(|(change, _)| Input::Pool(change)).boxed_local(),
    ];
    if served.address_claims {
        watches.push(watch(cluster, readiness, &[ADDRESS_CLAIM]).map(|(it, _)| Input::AddressClaim(it)).boxed_local());
    }
    if served.cluster_api {
        watches.extend([
            watch(cluster, readiness, CLAIM_VERSIONS).map(|(it, kind)| Input::Claim(it, kind)).boxed_local(),
            watch(cluster, readiness, ADDRESS_VERSIONS).map(|(it, kind)| Input::Address(it, kind)).boxed_local(),
            watch(cluster, readiness, CLUSTER_VERSIONS).map(|(it, _)| Input::Cluster(it)).boxed_local(),
        ]);
    }
    let count = watches.len();
    (stream::select_all(watches).boxed_local(), count)
}
