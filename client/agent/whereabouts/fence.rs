//! A ValidatingAdmissionPolicy for each subnet, under which whereabouts can release and cannot grant.
//!
//! Rewriting a network is not enough: Multus may have read it already, and a GitOps tool may put it back.
//! Nor is guarding the IPPool: after a refused write, whereabouts 0.9 grants the address all the same if it can then
//! create the address's OverlappingRangeIPReservation.

use std::time::Duration;

use anyhow::{Context, Result, bail};
use cidrd::Cidr;
use k8s_openapi::api::admissionregistration::v1::{ValidatingAdmissionPolicy, ValidatingAdmissionPolicyBinding};
use kube::api::{DeleteParams, Patch, PatchParams};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};

use super::{
    objects::{HANDED_BACK, IP_POOL, RESERVATION},
    plan::{group::Group, network::first_host, records::object_name},
};
use crate::kube::cluster::{COMPONENT, Cluster, Object};

/// How long it must have held. Each API server loads policies once a second, and a write may be on its way.
const SETTLE: Duration = Duration::from_secs(3);
const PATIENCE: Duration = Duration::from_secs(60);
const INTERVAL: Duration = Duration::from_millis(250);
/// A policy holds in every namespace, and this one always exists.
const PROBE_NAMESPACE: &str = "kube-system";

pub fn name(group: &Group, subnet: Cidr) -> String {
    format!("cidrd-whereabouts-{}", object_name(&group.prefix, subnet))
}

/// The rules are those of `IpPool::is_of` and `Reservation::address_in`.
fn policy(group: &Group, subnet: Cidr) -> Value {
    let (prefix, length, slices) = (json!(group.prefix), group.prefix.len(), group.has_node_slices());
    let (fenced, range, name) = (format!("cidr('{subnet}')"), "cidr(object.spec.range)", "object.metadata.name");
    let mark = |object| format!("{object}.?metadata.?annotations[?'{HANDED_BACK}'].orValue('')");
    let variables = [
        ("isPool", format!("request.resource.resource == '{}'", IP_POOL.plural)),
        ("isHandedBack", format!("{} != (oldObject == null ? '' : {})", mark("object"), mark("oldObject"))),
        ("tail", "object.spec.range.replace(':', '-').replace('/', '-')".into()),
        ("head", format!("{name}.substring(0, size({name}) - size(variables.tail))")),
        (
            "isFencedPool",
            format!(
                "isCIDR(object.spec.range) && {name}.endsWith(variables.tail) \
                 && ({fenced}.containsCIDR({range}) || {range}.containsCIDR({fenced})) \
                 && (variables.head == {prefix} || {slices} && variables.head.startsWith({prefix}) \
                 && {range}.prefixLength() > {fenced}.prefixLength())"
            ),
        ),
        ("before", "oldObject == null ? {} : oldObject.spec.?allocations.orValue({})".into()),
        ("after", "object.spec.?allocations.orValue({})".into()),
        (
            "grants",
            "variables.after.exists(k, !(k in variables.before) || variables.before[k] != variables.after[k])".into(),
        ),
        ("address", format!("{name}.startsWith({prefix}) ? {name}.substring({length}).replace('-', ':') : ''")),
        ("reserves", format!("isIP(variables.address) && {fenced}.containsIP(ip(variables.address))")),
    ];
    let rule = |resource, operations: &[&str]| json!({"apiGroups": [IP_POOL.group], "apiVersions": ["*"], "resources": [resource], "operations": operations});
    json!({
        "failurePolicy": "Fail",
        "matchConstraints": {"resourceRules": [rule(IP_POOL.plural, &["CREATE", "UPDATE"]), rule(RESERVATION.plural, &["CREATE"])]},
        "variables": variables.map(|(name, expression)| json!({"name": name, "expression": expression})),
        "validations": [{
            "expression": "variables.isHandedBack || !(variables.isPool ? variables.isFencedPool && variables.grants : variables.reserves)",
            "message": message(subnet),
            // After any other reason, whereabouts tries again 100 times.
            "reason": "Forbidden",
        }],
    })
}

fn message(subnet: Cidr) -> String {
    format!("{subnet} has moved to cidrd, so whereabouts may not grant in it")
}

async fn apply<K: Object>(cluster: &Cluster, name: &str, spec: Value) -> Result<()> {
    let metadata = json!({"name": name, "labels": {"app.kubernetes.io/managed-by": COMPONENT}});
    let object = json!({"apiVersion": K::api_version(&()), "kind": K::kind(&()), "metadata": metadata, "spec": spec});
    let (api, params) = (cluster.api::<K>(), PatchParams::apply(COMPONENT).force());
    let outcome = cluster.request(api.patch(name, &params, &Patch::Apply(object))).await;
    outcome.map(drop).with_context(|| format!("cannot create {} {name}, which needs Kubernetes 1.31", K::kind(&())))
}

async fn delete<K: Object>(cluster: &Cluster, name: &str) -> Result<()> {
    match cluster.request(cluster.api::<K>().delete(name, &DeleteParams::default())).await {
        Err(error) if error.http_status() != Some(404) => {
            Err(error).context(format!("cannot delete {} {name}", K::kind(&())))
        }
        _ => Ok(()),
    }
}

/// Returns once dry runs have shown it to be in force.
pub async fn raise(cluster: &Cluster, group: &Group) -> Result<()> {
    for &subnet in &group.subnets {
        let name = name(group, subnet);
        apply::<ValidatingAdmissionPolicy>(cluster, &name, policy(group, subnet)).await?;
        let binding = json!({"policyName": name, "validationActions": ["Deny"]});
        apply::<ValidatingAdmissionPolicyBinding>(cluster, &name, binding).await?;
    }
    let (started, mut holds_since) = (Instant::now(), None);
    loop {
        match probe(cluster, group).await {
            Ok(()) if holds_since.get_or_insert_with(Instant::now).elapsed() >= SETTLE => return Ok(()),
            Ok(()) => {}
            Err(error) if started.elapsed() > PATIENCE => return Err(error.context("the fence is not in force")),
            Err(_) => holds_since = None,
        }
        sleep(INTERVAL).await;
    }
}

async fn probe(cluster: &Cluster, group: &Group) -> Result<()> {
    let entry = json!({"id": "probe", "podref": "probe/probe"});
    for &subnet in &group.subnets {
        for (kind, name, spec) in [
            (IP_POOL, object_name(&group.prefix, subnet), json!({"range": subnet, "allocations": {"1": entry}})),
            (RESERVATION, object_name(&group.prefix, first_host(subnet)), json!({"podref": "probe/probe"})),
        ] {
            match kind.create(cluster, PROBE_NAMESPACE, &kind.object(&name, spec), true).await {
                Err(error) if error.to_string().contains(&message(subnet)) => {}
                Err(error) => bail!("a dry run on {} {name} gave: {error}", kind.plural),
                Ok(()) => bail!("a dry run on {} {name} was accepted", kind.plural),
            }
        }
    }
    Ok(())
}

pub async fn is_up(cluster: &Cluster, group: &Group) -> Result<bool> {
    for &subnet in &group.subnets {
        let name = name(group, subnet);
        let policy = cluster.get::<ValidatingAdmissionPolicy>(&name).await;
        let binding = cluster.get::<ValidatingAdmissionPolicyBinding>(&name).await;
        if policy.context("cannot read the fence")?.is_none() || binding.context("cannot read the fence")?.is_none() {
            return Ok(false);
        }
    }
    Ok(true)
}

pub async fn remove(cluster: &Cluster, group: &Group) -> Result<()> {
    for name in group.subnets.iter().map(|&subnet| name(group, subnet)) {
        delete::<ValidatingAdmissionPolicyBinding>(cluster, &name).await?;
        delete::<ValidatingAdmissionPolicy>(cluster, &name).await?;
    }
    Ok(())
}
