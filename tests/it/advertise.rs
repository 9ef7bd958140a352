//! `cidrd-agent advertise`, on a real API server.

use std::{collections::BTreeSet, fs};

use cidrd::{Client, Credentials};
use serde_json::json;

use crate::support::{AGENT, Process, Server, becomes, cluster::Cluster, pki::Authority, run, words};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn replicas_share_one_authority_and_a_certificate_is_renewed_with_no_failed_call() {
    let (cluster, files) = (Cluster::start().await, Authority::new());
    let labels = json!({"a": "b"});
    let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "a"}]}});
    let spec = json!({"selector": {"matchLabels": labels}, "template": template});
    let set = json!({"apiVersion": "apps/v1", "kind": "StatefulSet", "metadata": {"name": "cidrd"}, "spec": spec});
    cluster.kubectl("create -f -", &set.to_string()).ok();
    cluster.kubectl("create secret generic ca", "").ok();
    let advertise = |pod: &str, more: &str| {
        fs::create_dir_all(files.path(pod)).unwrap();
        let objects = "--namespace default --config-map hosts --stateful-set cidrd --ca-secret ca --server-name cidrd";
        let mut command =
            words(AGENT, &format!("advertise {objects} --pod-name {pod} --tls-dir {} {more}", files.path(pod)));
        command.env("KUBECONFIG", &cluster.kubeconfig);
        command
    };
    let mut first = Process::spawn(&mut advertise("a", "--host-ip 127.0.0.1 --renew-every 1s"));
    run(&mut advertise("b", "--host-ip ::1 --port 1 --once"), "").ok();
    first.logs("advertising the server").await;

    let data = cluster.kubectl("get configmap hosts -o json", "").json()["data"].take();
    assert_eq!([&data["server.a"], &data["server.b"]], ["https://127.0.0.1:7431", "https://[::1]:1"]);
    assert_eq!(data["cluster-id"], cluster.id().await);
    for pod in ["a", "b"] {
        assert_eq!(data["ca.crt"], fs::read_to_string(files.path(&format!("{pod}/ca.crt"))).unwrap());
    }

    let pem = files.path("a/tls.pem");
    let server = Server::start(&format!("--tls-cert-file {pem} --tls-key-file {pem}")).await;
    let mut credentials = Credentials::default();
    (credentials.ca_file, credentials.server_name) = (Some(files.path("b/ca.crt").into()), Some("cidrd".into()));
    let connect =
        || Client::with_credentials(format!("https://{}", server.address).parse().unwrap(), credentials.clone());
    let (lasting, mut certificates) = (connect().unwrap().without_retries(), BTreeSet::new());
    let has_renewed_twice = async || {
        lasting.list_pools(None).await.unwrap();
        connect().unwrap().without_retries().list_pools(None).await.unwrap();
        certificates.insert(fs::read(&pem).unwrap());
        certificates.len() > 2 && server.process.log().matches("reloaded the TLS files").count() > 1
    };
    becomes(true, has_renewed_twice).await;
    assert!(!server.process.log().contains("ERROR"));
}
