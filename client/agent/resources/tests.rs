//! Tables of what is decided, with no cluster and no server.

use std::{sync::Arc, time::SystemTime};

use cidrd::{
    Allocation, Block, Cidr, CreatePoolRequest, Family, Management, Operation, Pool, PoolSpec, Reason, Revision, Usage,
    kubernetes::ClaimKind, wire::listed,
};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use super::{
    claim,
    objects::{AddressClaim, AddressPool},
    pool,
    step::{Call, Decision, Holders, Pass, Refusal},
    view::{ClaimId, Identity, View},
};
use crate::kube::custom::Write;

pub const DELETED: &str = "2026-01-01T00:00:00Z";

/// `base` with a merge patch.
pub fn patched<T: DeserializeOwned>(mut base: Value, patch: &Value) -> T {
    fn merge(into: &mut Value, patch: &Value) {
        let (Some(keys), true) = (patch.as_object(), into.is_object()) else { return *into = patch.clone() };
        keys.iter().for_each(|(key, value)| merge(&mut into[key], value));
        into.as_object_mut().unwrap().retain(|_, value| !value.is_null());
    }
    merge(&mut base, patch);
    serde_json::from_value(base).unwrap()
}

pub fn pool_object(patch: &Value) -> AddressPool {
    let metadata = json!({"name": "lan", "uid": "pool", "generation": 1, "finalizers": ["cidrd.io/protect-pool"]});
    let spec = json!({"kind": "addresses", "ranges": ["10.0.0.0/24"], "namespaceSelector": {}});
    let ready = json!({"type": "Ready", "status": "True", "reason": "Ready", "observedGeneration": 1});
    let status = json!({"observedGeneration": 1, "epoch": "now", "ranges": ["10.0.0.0/24"], "conditions": [ready]});
    patched(json!({"metadata": metadata, "spec": spec, "status": status}), patch)
}

fn server_pool(edit: fn(&mut PoolSpec)) -> Pool {
    let mut spec =
        CreatePoolRequest::from(pool_object(&json!({})).spec.document("default", "lan").unwrap().unwrap()).spec;
    spec.management = Some(Management::by("addresspool/here/lan"));
    edit(&mut spec);
    Pool::new(spec, Revision::new("now", 1))
}

/// From "OWNER ADDRESS UID LABEL=VALUE ...", in which a UID of "-" is none, and labels lack "cidrd.io/".
pub fn allocation(line: &str) -> Allocation {
    let words = Vec::from_iter(line.split(' '));
    let mut held = Allocation::new("default".into(), words[0].into(), SystemTime::UNIX_EPOCH);
    let mut block = Block::from(Cidr::parse_block(words[1]).unwrap());
    (block.pool, block.subnet) = (Some("lan".into()), "10.0.0.0/24".parse().ok());
    (held.blocks, held.uid) = (vec![block], Some(words[2].to_owned()).filter(|uid| uid != "-"));
    let labels = words[3..].iter().filter_map(|label| label.split_once('='));
    held.labels = labels.map(|(key, value)| (format!("cidrd.io/{key}"), value)).collect();
    held
}

pub fn view(pool: &Value, is_paused: bool, held: &[String]) -> View {
    let mut view = View::new(Identity::new("east", None, "here".into(), "default"));
    view.namespaces.insert("shop".into(), [("team".into(), "shop".into())].into());
    view.set_pool("lan", Some(pool_object(pool)));
    let on_server = if is_paused { server_pool(|spec| spec.paused = true) } else { server_pool(|_| {}) };
    view.load("now", vec![on_server], held.iter().map(|line| allocation(line)).collect());
    view
}

pub fn refused(reason: Reason) -> Pass {
    Pass { refusals: vec![Refusal { reason, message: String::new() }], ..Pass::default() }
}

pub fn summary(Decision { call, problem }: Decision) -> String {
    let flag = |is_set: bool, word: &str| if is_set { format!(" {word}") } else { String::new() };
    let operation = |operation: &Operation| match operation {
        Operation::Allocate(it) if it.revision.is_some() => "take up".into(),
        Operation::Allocate(it) => {
            format!("allocate{}", flag(!it.avoid.is_empty(), &format!("but not {}", listed(&it.avoid))))
        }
        Operation::Adopt(it) => format!("adopt{}", flag(!it.refuse_overlap, "in conflict")),
        Operation::Release(_) => "release".into(),
        Operation::Transfer(_) => "transfer".into(),
        Operation::UpdateAllocation(it) => {
            let keys = it.labels.iter().flat_map(|labels| labels.iter()).map(|(key, _)| &key["cidrd.io/".len()..]);
            format!("label {}", listed(keys.filter(|key| *key != "cluster-id")))
        }
        Operation::CreatePool(it) => format!("create {}{}", listed(&it.spec.ranges), flag(it.spec.paused, "paused")),
        Operation::UpdatePool(it) => format!("update {}", listed(&it.fields)),
        Operation::DeletePool(_) => "delete pool".into(),
        other => panic!("{other:?}"),
    };
    let call = call.map(|call| match call {
        Call::Change { operations, rests_on } => {
            format!("{}{}", listed(operations.iter().map(operation)), flag(!rests_on.is_empty(), "if confirmed"))
        }
        Call::Write(_, Write::Status(_)) => "status".into(),
        Call::Write(seen, Write::Create(_)) => format!("create {}", seen.kind.name),
        Call::Write(seen, Write::Delete) => format!("delete {}", seen.kind.name),
        Call::Write(seen, Write::Patch(patch)) => match patch["metadata"]["finalizers"].as_array().map(Vec::len) {
            Some(0) => format!("let go of {}", seen.kind.name),
            Some(_) => format!("protect {}", seen.kind.name),
            None => "annotate".into(),
        },
        _ => "read".into(),
    });
    Vec::from_iter(call.into_iter().chain(problem.map(|it| it.cause.as_str().into()))).join(" ")
}

fn id(name: &str) -> ClaimId {
    ClaimId { kind: ClaimKind::Address, namespace: "shop".into(), name: name.into() }
}

fn claim_object(patch: &Value) -> AddressClaim {
    let metadata = json!({"name": "a", "namespace": "shop", "uid": "1", "finalizers": ["cidrd.io/release-address"]});
    patched(json!({"metadata": metadata, "spec": {"pool": "lan"}}), patch)
}

fn decide(view: &View, claim: &Value, pass: &Pass) -> String {
    let claim = (!claim.is_null()).then(|| claim_object(claim));
    summary(claim::decide(view, &id("a"), claim.as_ref(), pass))
}

#[test]
fn a_claim_is_granted_recorded_and_freed_only_as_its_allocation_allows() {
    let (new, gone, shown) = (json!({}), Value::Null, json!({"status": {"blocks": [{"cidr": "10.0.0.5/32"}]}}));
    let retained = json!({"spec": {"reclaimPolicy": "Retain"}});
    let deleted = json!({"metadata": {"deletionTimestamp": DELETED}});
    let both = |a: &Value, b: &Value| patched::<Value>(a.clone(), b);
    let in_use = both(&deleted, &json!({"metadata": {"finalizers": ["example.com/vm", "cidrd.io/release-address"]}}));
    for (claim, held, expected) in [
        (&json!({"metadata": {"finalizers": []}}), "", "protect AddressClaim"),
        (&new, "", "allocate"),
        (&new, "10.0.0.5 1 cluster-id=here", "status"),
        (&new, "10.0.0.5 0 cluster-id=here", "take up if confirmed"),
        (&new, "10.0.0.5 -", "take up if confirmed"),
        (&new, "10.0.0.5 0 cluster-id=there", "status NameTaken"),
        (&new, "10.0.0.5 1 cluster-id=there", "status NameTaken"),
        (&new, "10.0.0.5 0", "status NameTaken"),
        (&retained, "10.0.0.5 1 cluster-id=here", "label reclaim-policy if confirmed"),
        (&shown, "", "adopt if confirmed"),
        (&shown, "10.0.0.9 0 cluster-id=here", "adopt if confirmed"),
        (&shown, "10.0.0.9 1 cluster-id=here", "status Conflict"),
        (&shown, "10.0.0.9 0 cluster-id=there", "status NameTaken"),
        (&json!({"status": {"blocks": [{"cidr": "10.9.0.5/32"}]}}), "", "status Refused"),
        (&deleted, "10.0.0.5 1 cluster-id=here", "release if confirmed"),
        (&deleted, "10.0.0.5 2 cluster-id=here", "let go of AddressClaim"),
        (&deleted, "10.0.0.5 1 cluster-id=here reserved=true", "let go of AddressClaim"),
        (&in_use, "10.0.0.5 1 cluster-id=here", "status InUse"),
        (&both(&deleted, &shown), "", "let go of AddressClaim"),
        (&both(&both(&deleted, &retained), &shown), "", "adopt if confirmed"),
        (&both(&deleted, &retained), "10.0.0.5 1 cluster-id=here", "label reclaim-policy if confirmed"),
        (&both(&deleted, &retained), "10.0.0.5 1 cluster-id=here reclaim-policy=Retain", "let go of AddressClaim"),
        (&gone, "10.0.0.5 1 cluster-id=here", "release if confirmed"),
        (&gone, "10.0.0.5 1 cluster-id=here reclaim-policy=Retain", ""),
        (&gone, "10.0.0.5 1 cluster-id=here reserved=true", ""),
        (&gone, "10.0.0.5 -", ""),
        (&gone, "10.0.0.5 1 cluster-id=there", ""),
        (&gone, "10.0.0.5 1 cluster-id=here rebuilt-as=later", ""),
        (&shown, "10.0.0.5 2 cluster-id=here rebuilt-as=later", "status NameTaken"),
        (&deleted, "10.0.0.5 2 cluster-id=here rebuilt-as=later", "let go of AddressClaim"),
        (&json!({"status": {"reserved": true}}), "10.0.0.5 1 cluster-id=here", "label reserved if confirmed"),
    ] {
        let held = Vec::from_iter((!held.is_empty()).then(|| format!("claim/east/shop/a {held}")));
        assert_eq!(decide(&view(&new, false, &held), claim, &Pass::default()), expected, "{claim} with {held:?}");
    }
}

#[test]
fn a_rebuilt_cluster_frees_only_what_it_has_claimed_itself() {
    for (claim, labels, expected) in [
        (Value::Null, "cluster-id=first", "label suspected-leak if confirmed"),
        (Value::Null, "cluster-id=first rebuilt-as=second", "label rebuilt-as, suspected-leak if confirmed"),
        (Value::Null, "cluster-id=first rebuilt-as=here", "release if confirmed"),
        (json!({}), "cluster-id=first rebuilt-as=second", "take up if confirmed"),
    ] {
        let mut view = view(&json!({}), false, &[format!("claim/east/shop/a 10.0.0.5 0 {labels}")]);
        view.identity.cluster_id = "first".into();
        assert_eq!(decide(&view, &claim, &Pass::default()), expected, "{labels}");
    }
}

#[test]
fn a_pool_admits_only_the_namespaces_that_it_selects_within_their_quota() {
    let held = ["claim/east/shop/b 10.0.0.7 2", "claim/east/other/b 10.0.0.8 3", "claim/west/shop/b 10.0.0.9 4"];
    for (pool, expected) in [
        (json!({"spec": {"namespaceSelector": null}}), "status NamespaceNotSelected"),
        (json!({"spec": {"namespaceSelector": {"matchLabels": {"team": "bank"}}}}), "status NamespaceNotSelected"),
        (json!({"spec": {"namespaceSelector": {"matchLabels": {"team": "shop"}}}}), "allocate"),
        (json!({"spec": {"namespaceQuota": 1}}), "status QuotaExceeded"),
        (json!({"spec": {"namespaceQuota": 2}}), "allocate"),
        (json!({"spec": {"name": "missing"}}), "status PoolNotReady"),
        (json!({"metadata": {"name": "namesake"}, "spec": {"name": "lan"}}), "allocate"),
        (
            json!({"metadata": {"name": "namesake"}, "spec": {"name": "lan", "ranges": ["10.1.0.0/24"]}}),
            "status PoolNotReady",
        ),
        (json!({"metadata": {"deletionTimestamp": DELETED}}), "status PoolNotReady"),
        (json!({"metadata": {"generation": 2}}), "Pending"),
        (json!({"status": {"epoch": null}}), "Pending"),
    ] {
        assert_eq!(
            decide(&view(&pool, false, &held.map(Into::into)), &json!({}), &Pass::default()),
            expected,
            "{pool}"
        );
    }
}

#[test]
fn a_quota_counts_grants_that_are_under_way_and_weighs_large_blocks() {
    let mut view = view(&json!({"spec": {"namespaceQuota": 2}}), false, &[]);
    let sized = |length: u8| json!({"spec": {"blocks": [{"prefixLength": length}]}});
    assert_eq!(decide(&view, &sized(31), &Pass::default()), "allocate");
    assert_eq!(decide(&view, &sized(0), &Pass::default()), "status QuotaExceeded");
    view.start_grant(&id("b"), &cidrd::AllocateRequest::new("b").pool("lan"));
    assert_eq!(decide(&view, &sized(31), &Pass::default()), "Pending");
    view.end_grant(&id("b"));
    assert_eq!(decide(&view, &sized(31), &Pass::default()), "allocate");
}

#[test]
fn what_an_object_shows_is_avoided_until_it_is_recorded() {
    let (mut view, shown) = (view(&json!({}), false, &[]), json!({"status": {"blocks": [{"cidr": "10.0.0.5/32"}]}}));
    view.set_shown(&id("b"), claim::shown(&claim_object(&shown)));
    assert_eq!(decide(&view, &json!({}), &Pass::default()), "allocate but not 10.0.0.5/32");
    view.set_allocation(&Arc::new(allocation("claim/east/shop/b 10.0.0.5 2")), true);
    assert_eq!(decide(&view, &json!({}), &Pass::default()), "allocate");
}

#[test]
fn only_a_paused_pool_records_a_conflict_or_a_namespace_that_it_does_not_select() {
    let (shown, closed) =
        (json!({"status": {"blocks": [{"cidr": "10.0.0.5/32"}]}}), json!({"spec": {"namespaceSelector": null}}));
    for (pool, is_paused, pass, expected) in [
        (&json!({}), false, refused(Reason::BlockTaken), "status Conflict"),
        (&json!({}), true, refused(Reason::BlockTaken), "adopt in conflict if confirmed"),
        (&closed, false, Pass::default(), "status NamespaceNotSelected"),
        (&closed, true, Pass::default(), "adopt if confirmed"),
        (&json!({"spec": {"paused": true}}), true, refused(Reason::BlockTaken), "status Conflict"),
    ] {
        assert_eq!(decide(&view(pool, is_paused, &[]), &shown, &pass), expected, "{pool} {is_paused}");
    }
}

#[test]
fn a_pool_is_created_kept_and_deleted_but_never_resumed_or_taken() {
    let (plain, deleted) = (json!({}), json!({"metadata": {"deletionTimestamp": DELETED}}));
    let reference = json!({"spec": {"kind": null, "ranges": null}});
    let carved = json!({
        "metadata": {"annotations": {"cidrd.io/carved": "10.0.0.0/24"}},
        "spec": {"ranges": null, "carve": ["ipv4/24"], "parent": "all"}, "status": {"epoch": null},
    });
    let take_over = |from: &str| json!({"metadata": {"annotations": {"cidrd.io/take-over": from}}});
    let (same, paused) = (Some(server_pool(|_| {})), Some(server_pool(|spec| spec.paused = true)));
    let (operators, mut in_use) = (Some(server_pool(|spec| spec.management = None)), server_pool(|_| {}));
    in_use.usage.push(Usage::empty(Family::Ipv4, 32));
    in_use.usage[0].held = 1;
    for (object, current, expected) in [
        (&json!({"metadata": {"finalizers": []}}), &None, "protect AddressPool"),
        (&plain, &None, "create 10.0.0.0/24 if confirmed"),
        (&json!({"status": {"epoch": "before"}}), &None, "create 10.0.0.0/24 paused if confirmed"),
        (&carved, &None, "create 10.0.0.0/24 if confirmed"),
        (&plain, &same, ""),
        (&plain, &Some(in_use.clone()), ""),
        (&plain, &Some(server_pool(|spec| spec.priority = 3)), "update priority if confirmed"),
        (&json!({"spec": {"paused": true}}), &same, "update paused if confirmed"),
        (&json!({"spec": {"paused": false}}), &paused, "status PoolPaused"),
        (&json!({"spec": {"cooldown": "1 fortnight"}}), &same, "status Refused"),
        (&plain, &operators, "status ManagedElsewhere"),
        (&take_over("someone"), &operators, "status ManagedElsewhere"),
        (&take_over("cidrctl"), &operators, "update management if confirmed"),
        (&take_over("cidrctl"), &same, "annotate"),
        (&reference, &None, "status PoolNotFound"),
        (&reference, &operators, ""),
        (&reference, &same, "update management if confirmed"),
        (&deleted, &same, "delete pool if confirmed"),
        (&deleted, &Some(in_use), "status InUse"),
        (&deleted, &paused, "status InUse"),
        (&deleted, &operators, "let go of AddressPool"),
        (&deleted, &None, "let go of AddressPool"),
    ] {
        let pass = Pass { pool: Some(current.clone()), holders: Some(Holders::default()), ..Pass::default() };
        let decision = pool::decide(&view(object, false, &[]), &pool_object(object), &pass);
        assert_eq!(summary(decision), expected, "{object} with {current:?}");
    }
}
