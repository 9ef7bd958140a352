//! Tables of what is decided, with no cluster and no server.

use cidrd::{Reason, kubernetes::ClaimKind};
use serde_json::{Value, json};

use super::{decide::decide, objects::Objects};
use crate::resources::{
    step::{Holders, Pass},
    tests::{DELETED, allocation, patched, refused, summary, view},
    view::ClaimId,
};

const OWN: &str = "10.0.0.5 1 cluster-id=here grant=0";

/// An object that is null does not exist.
fn decided(claim: &Value, address: &Value, held: &str, pass: &Pass) -> String {
    let id = ClaimId { kind: ClaimKind::ClusterApi, namespace: "shop".into(), name: "a".into() };
    let (mut objects, pool) =
        (Objects::default(), json!({"apiGroup": "cidrd.io", "kind": "AddressPool", "name": "lan"}));
    objects.clusters.extend([("live", false), ("paused", true)].map(|(name, it)| (("shop".into(), name.into()), it)));
    let metadata = |uid: &str, finalizer: &str, annotations: Value| json!({"name": "a", "namespace": "shop", "uid": uid, "finalizers": [finalizer], "annotations": annotations});
    if !claim.is_null() {
        let metadata = metadata("1", "cidrd.io/release-address", json!({"cidrd.io/claim-uid": "1"}));
        let base = json!({"metadata": metadata, "spec": {"poolRef": pool, "clusterName": "live"}});
        objects.claims.insert(id.clone(), patched(base, claim));
    }
    if !address.is_null() {
        let mut metadata = metadata("2", "cidrd.io/protect-address", json!({"cidrd.io/grant": "0"}));
        metadata["ownerReferences"] = json!([owner("IPAddressClaim", "1"), owner("AddressPool", "pool")]);
        let base = json!({"metadata": metadata, "spec": {"poolRef": pool, "address": "10.0.0.5"}});
        objects.addresses.insert(id.clone(), patched(base, address));
    }
    let held = Vec::from_iter((!held.is_empty()).then(|| format!("capi/east/shop/a {held}")));
    summary(decide(&view(&json!({}), false, &held), &objects, &id, pass))
}

fn owner(kind: &str, uid: &str) -> Value {
    json!({"apiVersion": "v1", "kind": kind, "name": "a", "uid": uid})
}

fn annotated(key: &str, value: &str) -> Value {
    json!({"metadata": {"annotations": {key: value}}})
}

fn both(one: &Value, other: &Value) -> Value {
    patched(one.clone(), other)
}

#[test]
fn a_claim_is_served_and_freed_by_the_contract() {
    let (plain, none, deleted) = (json!({}), Value::Null, json!({"metadata": {"deletionTimestamp": DELETED}}));
    let (paused, orphaned) = (json!({"spec": {"clusterName": "paused"}}), json!({"spec": {"clusterName": "gone"}}));
    let by_label =
        json!({"metadata": {"labels": {"cluster.x-k8s.io/cluster-name": "paused"}}, "spec": {"clusterName": ""}});
    let (retained, copy) = (annotated("cidrd.io/reclaim-policy", "Retain"), annotated("cidrd.io/claim-uid", "0"));
    let left_behind = json!({"metadata": {"ownerReferences": [owner("IPAddressClaim", "0")]}});
    let unowned = json!({"metadata": {"ownerReferences": []}});
    for (claim, address, held, expected) in [
        (&json!({"spec": {"poolRef": {"kind": "InClusterIPPool"}}}), &none, "", ""),
        (&json!({"metadata": {"finalizers": []}}), &none, "", "protect IPAddressClaim"),
        (&plain, &none, "", "allocate"),
        (&plain, &none, OWN, "create IPAddress"),
        (&plain, &plain, OWN, "status"),
        (&plain, &unowned, OWN, "protect IPAddress"),
        (&plain, &plain, "", "adopt if confirmed"),
        (&plain, &json!({"spec": {"address": "10.9.0.5"}}), "", "status Refused"),
        (&plain, &left_behind, "", "status NameTaken"),
        (&plain, &none, "10.0.0.5 -", "take up if confirmed"),
        (&plain, &none, "10.0.0.5 0 cluster-id=here retained=true", "take up if confirmed"),
        (&plain, &none, "10.0.0.5 0 cluster-id=here", "status NameTaken"),
        (&plain, &none, "10.0.0.5 0 cluster-id=there retained=true", "status NameTaken"),
        (&json!({"status": {"addressRef": {"name": "a"}}}), &none, "", "status Refused"),
        (&both(&copy, &json!({"spec": {"clusterName": ""}})), &none, "", "status PoolNotReady"),
        (&copy, &none, "", "allocate if confirmed"),
        (&copy, &none, OWN, "protect IPAddressClaim"),
        (&plain, &plain, "10.0.0.5 1 cluster-id=here grant=0 reserved=true", "protect IPAddress"),
        (&plain, &annotated("cidrd.io/reserved", "true"), OWN, "label grant, reserved if confirmed"),
        (&annotated("cidrd.io/family", "7"), &none, "", "status Refused"),
        (&annotated("cidrd.io/reclaim-policy", "keep"), &none, "", "status Refused"),
        (&paused, &none, "", ""),
        (&by_label, &none, "", ""),
        (&annotated("cluster.x-k8s.io/paused", ""), &none, "", ""),
        (&paused, &plain, "", "adopt if confirmed"),
        (&orphaned, &none, "", "ClusterNotFound"),
        (&deleted, &plain, OWN, "delete IPAddress"),
        (&deleted, &deleted, OWN, "let go of IPAddress"),
        (&deleted, &none, OWN, "release if confirmed"),
        (&deleted, &none, "", "let go of IPAddressClaim"),
        (&both(&deleted, &json!({"metadata": {"finalizers": ["example.com/vm"]}})), &plain, OWN, "InUse"),
        (&both(&deleted, &retained), &none, OWN, "label grant, reclaim-policy, retained if confirmed"),
        (&both(&deleted, &paused), &none, OWN, ""),
        (&both(&deleted, &orphaned), &none, OWN, "ClusterNotFound"),
        (&both(&deleted, &annotated("clusterctl.cluster.x-k8s.io/delete-for-move", "")), &none, OWN, ""),
        (&none, &none, OWN, "label grant, suspected-leak if confirmed"),
        (&none, &none, "10.0.0.5 1 cluster-id=here retained=true", ""),
        (&none, &none, "10.0.0.5 1 cluster-id=there", ""),
        (&none, &left_behind, "", ""),
        (&none, &unowned, "", "adopt if confirmed"),
        (&none, &deleted, OWN, "let go of IPAddress"),
    ] {
        assert_eq!(decided(claim, address, held, &Pass::default()), expected, "{claim} {address} {held}");
    }
}

#[test]
fn only_a_copy_that_has_never_held_an_address_takes_it_over() {
    let (plain, paused) = (json!({}), json!({"spec": {"clusterName": "paused"}}));
    for (claim, holder, expected) in [
        (&paused, "capi/west/shop/a 10.0.0.5 0 grant=0", "transfer, label grant, moved-from if confirmed"),
        (&paused, "capi/west/shop/a 10.0.0.5 3 grant=0 moved-from=1", ""),
        (&plain, "capi/west/shop/a 10.0.0.5 3 grant=0 moved-from=1", "status Moved"),
        (&plain, "capi/west/shop/a 10.0.0.5 0 grant=other", "status Conflict"),
        (&plain, "capi/west/bank/a 10.0.0.5 0 grant=0", "status Conflict"),
        (&plain, "claim/west/shop/a 10.0.0.5 0 grant=0", "status Conflict"),
    ] {
        let holders =
            Some(Holders { allocations: vec![allocation(&format!("{holder} cluster-id=there"))], has_withheld: false });
        assert_eq!(decided(claim, &plain, "", &Pass { holders, ..refused(Reason::BlockTaken) }), expected, "{holder}");
    }
    let holders = Some(Holders { allocations: vec![allocation("capi/west/shop/a 10.0.0.5 -")], has_withheld: false });
    let (by_hand, pass) = (json!({"metadata": {"annotations": null}}), Pass { holders, ..refused(Reason::BlockTaken) });
    assert_eq!(decided(&plain, &by_hand, "", &pass), "status Conflict", "it took another cluster's reservation");
    // Both clusters have one name.
    for (held, expected) in [
        ("10.0.0.5 0 cluster-id=there grant=0", "adopt if confirmed"),
        ("10.0.0.5 3 cluster-id=there grant=0 moved-from=1", ""),
        ("10.0.0.5 0 cluster-id=there grant=other", "NameTaken"),
    ] {
        assert_eq!(decided(&paused, &plain, held, &Pass::default()), expected, "{held}");
    }
}
