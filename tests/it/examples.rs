//! The examples work.

use std::{collections::BTreeMap, path::Path, time::Duration};

use futures::{StreamExt, stream};
use kube::{
    Api, ResourceExt,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use serde_json::json;

use crate::support::{CIDRD, Process, Server, becomes, cluster::Cluster, run, words};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn resource(kind: &str) -> ApiResource {
    ApiResource::from_gvk(&GroupVersionKind::gvk("example.cidrd.io", "v1", kind))
}

fn api(cluster: &Cluster, kind: &str) -> Api<DynamicObject> {
    Api::namespaced_with(cluster.client.clone(), "default", &resource(kind))
}

async fn create_objects(cluster: &Cluster) {
    cluster.kubectl(&format!("create -f {ROOT}/examples/vlan/crds.yaml"), "").ok();
    cluster.kubectl("wait --for condition=established crd --all", "").ok();
    for name in ["east", "west"] {
        api(cluster, "VlanCluster")
            .create(&Default::default(), &DynamicObject::new(name, &resource("VlanCluster")))
            .await
            .unwrap();
        let create = async |at| {
            let machine = DynamicObject::new(&format!("{name}-{at}"), &resource("VlanMachine"))
                .data(json!({"spec": {"cluster": name}}));
            api(cluster, "VlanMachine").create(&Default::default(), &machine).await.unwrap();
        };
        stream::iter(0..100).for_each_concurrent(16, create).await;
    }
}

async fn addresses(cluster: &Cluster) -> BTreeMap<String, String> {
    let machines = api(cluster, "VlanMachine").list(&Default::default()).await.unwrap();
    machines.iter().filter_map(|it| Some((it.name_any(), it.data["status"]["address"].as_str()?.to_owned()))).collect()
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn machines_keep_their_vlan_addresses_through_kills_and_a_move() {
    let folder = tempfile::tempdir().unwrap();
    let socket = format!("unix:{}/cidrd.sock", folder.path().display());
    let listen = format!("--listen {socket}");
    let (old, new, mut server) = tokio::join!(Cluster::start(), Cluster::start(), Server::start(&listen));
    let program = Path::new(CIDRD).with_file_name("examples").join("vlan-controller");
    let start = |cluster: &Cluster| {
        Process::spawn(
            std::process::Command::new(&program).env("KUBECONFIG", &cluster.kubeconfig).env("CIDRD_SERVER", &socket),
        )
    };
    create_objects(&old).await;
    let mut controller = start(&old);
    for round in 1..8 {
        tokio::time::sleep(Duration::from_millis(100 * round)).await;
        if round % 2 == 0 { controller = start(&old) } else { server.respawn() }
    }
    becomes(200, async || addresses(&old).await.len()).await;
    let before = addresses(&old).await;
    for name in ["east", "west"] {
        let mut hosts: Vec<u8> = before
            .iter()
            .filter(|(it, _)| it.starts_with(name))
            .map(|(_, it)| it["10.0.0.".len()..].parse().unwrap())
            .collect();
        hosts.sort();
        assert_eq!(hosts, Vec::from_iter(1..=100));
    }

    controller.kill();
    let backup = server.ctl("export").ok();
    server.lose_everything().await;
    server.flags = listen;
    server.restart().await;
    server.ctl_with("import -", backup).ok();
    server.ctl("pool resume vlan --space default.east").ok();
    server.ctl("pool resume vlan --space default.west").ok();
    create_objects(&new).await;
    let _controller = start(&new);
    becomes(before, async || addresses(&new).await).await;
    let uid = api(&new, "VlanMachine").get("east-7").await.unwrap().uid();
    assert_eq!(server.client().get_allocation("default.east", "east-7").await.unwrap().unwrap().uid, uid);

    api(&new, "VlanCluster").delete("east", &Default::default()).await.unwrap();
    for at in 0..100 {
        api(&new, "VlanMachine").delete(&format!("east-{at}"), &Default::default()).await.unwrap();
    }
    becomes(1, async || server.client().list_pools(None).await.unwrap().items.len()).await;
    assert_eq!(server.held().await.len(), 100);
}

#[tokio::test]
#[ignore = "needs buf, protoc and its plugins, and Python with grpcio and mypy; run tests/run"]
async fn a_python_client_generated_from_the_proto_allocates() {
    let folder = tempfile::tempdir().unwrap();
    let socket = format!("unix:{}/cidrd.sock", folder.path().display());
    let server = Server::start(&format!("--pool pods=10.32.0.0/12,fd00::/48 --listen {socket}")).await;
    let out = server.scratch.path();
    run(words("buf", "generate --output").arg(out).current_dir(ROOT), "").ok();
    assert!(std::fs::read_to_string(out.join("gen/go/cidrd/v1/ipam_grpc.pb.go")).unwrap().contains("package cidrdv1"));
    let python = |line: &str| {
        run(
            words("python", line)
                .env("PYTHONPATH", out.join("gen/python"))
                .env("MYPYPATH", out.join("gen/python"))
                .current_dir(out),
            "",
        )
    };
    let script = format!("{ROOT}/examples/python/allocate.py");
    assert_eq!(python(&format!("{script} {} pods web", server.address)).ok(), "10.32.0.0/24 fd00::/64\n");
    python(&format!("{script} {} none db", server.address)).fails(1, &["NOT_FOUND"]);
    assert_eq!(python(&format!("{script} {socket} pods web")).ok(), "10.32.0.0/24 fd00::/64\n");
    // Later calls refer to the headers of earlier ones, until those are pushed out of HPACK's table.
    let calls = format!(
        "import grpc\nfrom cidrd.v1 import ipam_pb2 as m, ipam_pb2_grpc as g\n\
         ipam = g.IpamServiceStub(grpc.insecure_channel(\"{socket}\"))\n\
         print(sum(len(ipam.ListPools(m.ListPoolsRequest(), metadata=[(f\"k{{n}}\", \"v\" * n * 70)]).pools) for n in range(200)))"
    );
    assert_eq!(python(&format!("-c '{calls}'")).ok(), "200\n");
    // The type checker needs the generated code, so it runs here and not with the linters.
    python(&format!("-m mypy --strict --allow-untyped-calls --follow-imports silent {script}")).ok();
}
