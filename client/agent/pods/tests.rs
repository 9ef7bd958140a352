//! The verdicts, as tables.

use std::time::{Duration, SystemTime};

use cidrd::Allocation;
use kube::api::ObjectMeta;
use serde_json::{Value, json};

use super::{
    decide::{Identity, Verdict, judge},
    view::View,
};

fn object(metadata: Value) -> ObjectMeta {
    serde_json::from_value(metadata).unwrap()
}

fn view() -> View {
    let mut view = View::default();
    view.add_node(&object(json!({"name": "n1", "labels": {"kubernetes.io/hostname": "box1"}})));
    for pod in [
        json!({"name": "web", "uid": "u-1"}),
        json!({"name": "db-0", "uid": "u-2"}),
        json!({"name": "static", "uid": "u-3", "annotations": {"kubernetes.io/config.mirror": "abc"}}),
        json!({"name": "launcher", "uid": "u-4",
               "ownerReferences": [{"apiVersion": "kubevirt.io/v1", "kind": "VirtualMachineInstance", "name": "ending", "uid": ""}]}),
    ] {
        view.add_pod(&ObjectMeta { namespace: Some("shop".into()), ..object(pod) });
    }
    view.latest.hosts.insert("n1".into(), (SystemTime::UNIX_EPOCH, "h".into()));
    view.seen.extend(["u-seen".into(), "def".into()]);
    view.ordinals.extend([("shop/db".into(), 1..3), ("shop/deleted".into(), 0..0)]);
    view.vms.extend([("shop/stopped".into(), true), ("shop/deleted".into(), false), ("shop/ending".into(), false)]);
    view
}

fn held(owner: &str, labels: &str, second: u64) -> Allocation {
    let created = SystemTime::UNIX_EPOCH + Duration::from_secs(second);
    let mut held = Allocation::new("default".into(), owner.into(), created);
    for (key, value) in labels.split(',').filter_map(|label| label.split_once('=')) {
        held.labels.insert(if key.contains('/') { key.into() } else { format!("cidrd.io/{key}") }, value);
    }
    held
}

/// Each row is an owner, its labels with commas between them, and the start of the verdict.
fn assert_verdicts(rows: &[(&str, &str, &str)]) {
    let (cluster, view) = (Identity { name: "east".into(), ids: vec!["id".into()] }, view());
    for (owner, labels, expected) in rows {
        let verdict: Verdict = judge(&held(owner, labels, 0), &cluster, &view);
        assert!(format!("{verdict:?}").starts_with(expected), "{owner} {labels}: {verdict:?}");
    }
}

#[test]
fn an_attachment_is_freed_only_when_its_own_pod_or_node_is_gone() {
    let (here, on_deleted) = ("cni/east/n1/h/net/c/eth0", "cni/east/n2/h/net/c/eth0");
    assert_verdicts(&[
        (here, "pod=shop/web,pod-uid=u-1,cluster-id=id", "Keep"),
        (here, "pod=shop/web,pod-uid=u-0", "Release(\"pod"),
        (here, "pod=shop/gone,pod-uid=u-0", "Release(\"pod"),
        (on_deleted, "pod=shop/web,pod-uid=u-1", "Release(\"Node"),
        (here, "pod=shop/static,pod-uid=abc", "Keep"),
        (here, "pod=shop/static,pod-uid=older", "Release"),
        (here, "pod=shop/unmirrored,pod-uid=123", "Suspect"),
        (here, "pod=shop/once-mirrored,pod-uid=def", "Release"),
        (here, "", "Keep"),
        (here, "pod=shop/web", "Keep"),
        (here, "pod=shop/gone", "Suspect"),
        (on_deleted, "", "Suspect"),
        ("cni-block/east/n1/h/net", "", "Keep"),
        ("cni-block/east/n1/before-a-reinstall/net", "", "Suspect"),
        ("cni-block/east/n2/h/net", "", "Release"),
    ]);
}

#[test]
fn what_may_be_another_clusters_is_never_freed() {
    let unconfined = "cni/h/net/c/eth0";
    assert_verdicts(&[
        ("cni/west/n2/h/net/c/eth0", "pod=shop/gone,pod-uid=u-seen,hostname=box1", "Keep"),
        ("cni/east/n2/h/net/c/eth0", "pod=shop/gone,pod-uid=u-0,cluster-id=other", "Keep"),
        ("cni-block/west/n2/h/net", "", "Keep"),
        ("cni-block/h/net", "hostname=box1", "Keep"),
        ("cni/gateway/10.0.0.1", "", "Keep"),
        ("node/east/n2", "", "Keep"),
        (unconfined, "pod=shop/gone,pod-uid=u-0,hostname=elsewhere", "Keep"),
        (unconfined, "pod=shop/gone,pod-uid=u-0,hostname=BOX1", "Suspect"),
        (unconfined, "pod=shop/gone,hostname=n1", "Suspect"),
        (unconfined, "pod=shop/web,hostname=n1", "Keep"),
        (unconfined, "pod=shop/gone,pod-uid=u-seen", "Release"),
    ]);
}

#[test]
fn a_stable_address_outlives_its_pods_but_not_its_workload() {
    let owner = |name| format!("cni-stable/east/shop/{name}/net");
    assert_verdicts(&[
        (&owner("pod/db-0"), "workload=db,n1/used-by=db-0 u-2 h b c eth0", "Keep"),
        (&owner("pod/db-0"), "workload=db,n1/used-by=db-0 u-0 h b c eth0", "RemoveUser { node: \"n1\""),
        (&owner("pod/db-0"), "workload=db,n2/used-by=db-0 u-2 h b c eth0", "RemoveUser { node: \"n2\""),
        (&owner("pod/db-7"), "workload=db,n1/used-by=unreadable", "Keep"),
        // Scaled away, but the pod is still there.
        (&owner("pod/db-0"), "workload=db", "Keep"),
        (&owner("pod/db-2"), "workload=db", "Keep"),
        (&owner("pod/db-3"), "workload=db", "Release"),
        (&owner("pod/deleted-0"), "workload=deleted", "Release"),
        (&owner("pod/unknown-0"), "workload=unknown", "AskAboutWorkload"),
        (&owner("pod/reserved-0"), "", "Keep"),
        (&owner("vm/stopped"), "workload=stopped", "Keep"),
        (&owner("vm/ending"), "workload=ending", "Keep"),
        (&owner("vm/deleted"), "workload=deleted", "Release"),
    ]);
}

#[test]
fn only_a_later_sandbox_frees_what_was_adopted_from_whereabouts() {
    let (cluster, web) = (Identity { name: "east".into(), ids: vec!["id".into()] }, "pod=shop/web,pod-uid=u-1");
    for (owner, labels, second, is_freed) in [
        ("cni/east/n1/h/net/new/net1", web, 6, true),
        ("cni-stable/east/shop/pod/web/net", "n1/used-by=web u-1 h b new net1", 6, true),
        ("cni-stable/east/shop/pod/web/net", "", 6, false),
        ("cni/east/n1/h/net/new/net1", web, 5, false),
        ("cni/east/n1/h/net/new/net1", "pod=shop/web,pod-uid=u-0", 6, false),
        ("cni/east/n1/h/net/new/net2", web, 6, false),
        ("cni/east/n1/h/other/new/net1", web, 6, false),
        ("cni/east/n2/h/net/new/net1", web, 6, false),
        ("cni/west/n1/h/net/new/net1", web, 6, false),
        ("cni/east/n1/whereabouts/net/new/net1", web, 6, false),
    ] {
        let mut view = view();
        view.latest.add(&held(owner, labels, second), "east");
        let verdict = |owner| judge(&held(owner, web, 5), &cluster, &view);
        let adopted = verdict("cni/east/n1/whereabouts/net/old/net1");
        assert_eq!(matches!(adopted, Verdict::Release(_)), is_freed, "{owner} {labels} {second}: {adopted:?}");
        assert_eq!(verdict("cni/east/n1/h/net/old/net1"), Verdict::Keep);
    }
}

#[test]
fn whereabouts_is_not_a_nodes_new_host() {
    let cluster = Identity { name: "east".into(), ids: vec!["id".into()] };
    for (host, is_kept) in [("whereabouts", true), ("reinstalled", false)] {
        let mut view = view();
        view.latest.add(&held(&format!("cni/east/n1/{host}/net/c/net1"), "", 1), "east");
        assert_eq!(judge(&held("cni-block/east/n1/h/net", "", 0), &cluster, &view) == Verdict::Keep, is_kept);
    }
}
