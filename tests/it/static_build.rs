//! The image's programs are static, and the plugin among them runs on hosts with any glibc and any nsswitch.conf.

use std::fs;

use serde_json::json;

use crate::support::{CIDRCTL, CIDRD, Process, assert_mentions, netns::Netns, run, words};

const STATIC: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/target/static");
/// An NSS module that ends whichever program loads it.
const MODULE: &str = "#include <unistd.h>\n__attribute__((constructor)) static void loaded(void) { _exit(99); }";

#[tokio::test]
#[ignore = "needs root and the programs that tests/image builds; run tests/run"]
async fn static_programs_resolve_names_without_the_hosts_modules() {
    let (host, folder) = (Netns::new(), tempfile::tempdir().unwrap());
    let here = folder.path().display();
    run(&mut words("cc", &format!("-shared -fPIC -x c - -o {here}/libnss_foreign.so.2")), MODULE).ok();
    let network = json!({"cniVersion": "1.0.0", "name": "a", "ipam":
        {"type": "cidrd-cni", "server": "http://in-dns.test:7431", "pool": "a", "dataDir": format!("{here}/cni")}});
    for (name, text) in [
        ("nsswitch.conf", "hosts: foreign files dns\npasswd: foreign files"),
        ("hosts", "127.0.0.1 in-hosts.test"),
        ("resolv.conf", "nameserver 127.0.0.1"),
        ("passwd", "root:x:0:0::/home-from-passwd:/bin/sh"),
    ] {
        fs::write(folder.path().join(name), text).unwrap();
    }
    let _server = Process::spawn(&mut host.command(&format!("{CIDRD} --data-dir {here}/data")));
    let dns = "dnsmasq --no-daemon --conf-file=/dev/null --no-resolv --no-hosts --local=/test/";
    let mut dns = Process::spawn(&mut host.command(&format!("{dns} --host-record=in-dns.test,127.0.0.1")));
    dns.logs("started").await;
    let on_host = |line: &str, input: &str| {
        let files =
            ["nsswitch.conf", "hosts", "resolv.conf", "passwd"].map(|it| format!("--ro-bind {here}/{it} /etc/{it}"));
        let environment = format!("--clearenv --setenv LD_LIBRARY_PATH {here}");
        run(&mut host.command(&format!("bwrap --dev-bind / / {} {environment} {line}", files.join(" "))), input)
    };

    on_host(&format!("{CIDRCTL} --server http://in-hosts.test:7431 list"), "").fails(99, &[]);
    let create = "pool create a 10.0.0.0/24 --kind addresses";
    on_host(&format!("{STATIC}/cidrctl --server http://in-hosts.test:7431 --timeout 60s {create}"), "").ok();
    let add = "/usr/bin/env CNI_COMMAND=ADD CNI_CONTAINERID=a CNI_IFNAME=eth0 CNI_NETNS=/none CNI_PATH=/none";
    assert_mentions(on_host(&format!("{add} {STATIC}/cidrd-cni"), &network.to_string()).ok(), &["10.0.0."]);
    // Without HOME, the kubeconfig is looked for in the home folder that passwd gives.
    on_host(&format!("{STATIC}/cidrd-agent publish --node-name a"), "").fails(1, &["/home-from-passwd"]);
}
