//! The agent's start-up checks.

use std::fs;

use base64::{Engine, prelude::BASE64_STANDARD};
use serde_json::json;

use crate::support::{AGENT, Process, words};

#[tokio::test]
async fn flags_that_cannot_work_are_fatal_and_say_why() {
    for (flags, cause) in [
        ("", "give --cluster-cidr"),
        ("--cluster-cidr 10.0.0.0/16,10.1.0.0/16", "two IPv4 ranges"),
        ("--cluster-cidr 10.0.0.0/16,fd00::/48,10.1.0.0/16", "at most two"),
        ("--cluster-cidr 10.0.0.0/16 --service-cluster-ip-range 10.96.0.0/12,10.112.0.0/12", "two IPv4 ranges"),
        ("--cluster-cidr 10.0.0.0/16 --service-cluster-ip-range banana", "\"banana\" is not an IP address"),
        ("--cluster-cidr 10.0.0.0/16,fd00::/48 --node-cidr-mask-size 24", "single-stack"),
        ("--cluster-cidr 10.0.0.0/16 --node-cidr-mask-size 24 --node-cidr-mask-size-ipv4 24", "cannot be given with"),
        ("--cluster-cidr 10.0.0.0/16 --node-cidr-mask-size-ipv6 64", "has no IPv6 range"),
        ("--cluster-cidr 10.0.0.0/25", "smaller than one Node's /24"),
        ("--cluster-cidr 10.0.0.0/16 --node-cidr-mask-size 33", "cannot be a /33"),
        ("--cluster-cidr 10.0.0.0/16 --allocate-node-cidrs=false", "nothing to do"),
        ("--cluster-cidr 10.0.0.0/16 --cluster-name a/b", "--cluster-name"),
        ("--cluster-cidr 10.0.0.0/16 --ipv6-source host-prefix --host-prefix-fallback", "needs an IPv6 range"),
        ("--pool a --host-prefix-fallback", "--host-prefix-fallback has no effect without --ipv6-source=host-prefix"),
        ("--controllers pods --cluster-name a/b", "--cluster-name"),
        ("--pool a --server-name cidrd", "server name has no effect"),
        ("audit --pool a", "--pool has no effect without --server"),
        ("--ipv4-source gce", if cfg!(feature = "gcp") { "kubeconfig" } else { "--features gcp" }),
        ("--ipv6-source aws", if cfg!(feature = "aws") { "kubeconfig" } else { "--features aws" }),
        ("--cluster-cidr 10.0.0.0/16", "cannot use the kubeconfig /nonexistent"),
    ] {
        Process::spawn(words(AGENT, flags).args(["--kubeconfig", "/nonexistent"])).fails_with(&[cause]).await;
    }
}

#[tokio::test]
async fn what_kubectl_takes_and_the_agent_cannot_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let issued = rcgen::generate_simple_self_signed(["operator".to_owned()]).unwrap();
    let mut version_1 = issued.cert.der().to_vec();
    let version = version_1.windows(5).position(|bytes| bytes == [0xa0, 3, 2, 1, 2]).unwrap();
    version_1[version + 4] = 0;
    let version_1 =
        format!("-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n", BASE64_STANDARD.encode(version_1));
    let [authority, certificate, key] =
        [issued.cert.pem(), version_1, issued.signing_key.serialize_pem()].map(|pem| BASE64_STANDARD.encode(pem));
    let server = format!("https://{}:6443", crate::support::own_loopback());
    for (user, no_proxy, cause) in [
        (json!({"client-certificate-data": certificate, "client-key-data": key}), "", "X.509 version 1"),
        (json!({"exec": {"command": "/nonexistent"}}), "", "unable to run auth exec"),
        (json!({}), ",localhost", "stray comma"),
    ] {
        let config = json!({
            "current-context": "a",
            "clusters": [{"name": "a", "cluster": {"server": server, "certificate-authority-data": authority}}],
            "users": [{"name": "a", "user": user}],
            "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        });
        fs::write(folder.path().join("config"), config.to_string()).unwrap();
        let mut audit = words(AGENT, "audit --kubeconfig config");
        audit.current_dir(&folder).env("HTTPS_PROXY", &server).env("NO_PROXY", no_proxy);
        Process::spawn(&mut audit).fails_with(&[cause]).await;
    }
}
