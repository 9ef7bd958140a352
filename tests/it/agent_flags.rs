//! The agent's start-up checks.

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
        ("--ipv4-source gce", if cfg!(feature = "gcp") { "kubeconfig" } else { "--features gcp" }),
        ("--ipv6-source aws", if cfg!(feature = "aws") { "kubeconfig" } else { "--features aws" }),
        ("--cluster-cidr 10.0.0.0/16", "cannot use the kubeconfig /nonexistent"),
    ] {
        Process::spawn(words(AGENT, flags).args(["--kubeconfig", "/nonexistent"])).fails_with(&[cause]).await;
    }
}
