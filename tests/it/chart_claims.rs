//! The chart's controllers `resources` and `cluster-api` on a real kubelet, by the manual's own commands.

use crate::{
    chart_real::{CTL, Site},
    support::{
        assert_mentions, becomes,
        manual::examples,
        objects::{list, minimal_cluster_api},
    },
};

#[tokio::test]
#[ignore = "needs root, kubelets and the image; run tests/run"]
async fn the_pages_on_claims_print_what_they_show_and_an_uninstall_frees_nothing() {
    let Site { mut admin, nodes: _nodes } = Site::start("");
    admin.run("NODE=node1; kubectl create namespace argocd; kubectl -n argocd create configmap argocd-cm").await;
    let mut steps = examples("claims.md", "Turn it on", "");
    admin.follow(&steps).await;
    assert_mentions(
        admin.run("kubectl -n argocd get configmap argocd-cm -o yaml").await,
        &["AddressClaim", "Suspended"],
    );
    let may = |what| {
        format!("kubectl auth can-i {what} --as system:serviceaccount:kube-system:cidrd-agent 2>/dev/null || true")
    };
    for what in ["patch nodes", "list pods", "list ipaddressclaims.ipam.cluster.x-k8s.io", "delete addressclaims"] {
        assert_eq!(admin.run(&may(what)).await, "no\n", "{what}");
    }

    // An upgrade also brings the definitions up to date.
    admin.run("cp -rH deploy/helm/cidrd older; sed -i 's/name: Block$/name: Older/' older/files/crds/*").await;
    admin.run(&steps[0].commands.replace("deploy/helm/cidrd", "./older")).await;
    becomes(true, async || admin.run("kubectl -n shop get addressclaims").await.contains("OLDER")).await;
    steps[0].commands = steps[0].commands.replace("{resources}", "{resources,cluster-api}");
    admin.follow(&steps[..1]).await;
    assert_mentions(admin.run("kubectl -n shop get addressclaims").await, &["BLOCK", "192.168.7.2/32"]);
    let log = "kubectl -n kube-system logs cidrd-0 -c agent || true";
    becomes(true, async || admin.run(log).await.contains("waiting for Cluster API to be installed")).await;
    admin.run(&format!("kubectl create -f - <<<'{}'", list(&minimal_cluster_api("v1beta2")))).await;
    admin.run("until kubectl wait --for condition=Established crd --all; do sleep 1; done").await;
    let mut of_machines = examples("cluster-api.md", "Give a machine", "Keep a control-plane");
    of_machines.iter_mut().for_each(|step| step.commands = step.commands.replace("cidrctl", CTL));
    admin.follow(&of_machines).await;

    let before = admin.run(&format!("{CTL} list")).await;
    admin.run("helm uninstall cidrd -n kube-system --wait; kubectl -n kube-system wait --for delete pod/cidrd-0 --timeout 100s").await;
    assert_mentions(admin.run("kubectl -n shop get addressclaims").await, &["192.168.7.2/32"]);
    admin.follow(&steps[..1]).await;
    assert_eq!(admin.run(&format!("{CTL} list")).await, before);
}
