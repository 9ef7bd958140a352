//! The main job, from outside the checkout. `tests/install` points this at installed programs.

use std::path::{Path, PathBuf};

use crate::support::{CIDRD, Process, assert_mentions, cluster::Cluster, run, words};

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn the_programs_do_the_main_job() {
    let built = || Path::new(CIDRD).parent().unwrap().to_owned();
    let folder = std::env::var_os("CIDRD_INSTALLED").map_or_else(built, PathBuf::from);
    let (cluster, elsewhere) = (Cluster::start().await, tempfile::tempdir().unwrap());
    let program = |name, flags| {
        let mut command = words(folder.join(name).to_str().unwrap(), flags);
        command
            .env_clear()
            .env("KUBECONFIG", &cluster.kubeconfig)
            .env("CIDRD_SERVER", "unix:socket")
            .current_dir(&elsewhere);
        command
    };
    let _server = Process::spawn(&mut program("cidrd", "--listen unix:socket --pool pods=10.32.0.0/12"));
    let _agent = Process::spawn(&mut program("cidrd-agent", "--pool pods"));
    assert_eq!(cluster.serve("a").await, "10.32.0.0/24");
    assert_mentions(run(&mut program("cidrctl", "whois 10.32.0.9"), "").ok(), &["node/kubernetes/a"]);
}

#[tokio::test]
#[ignore = "needs systemd-analyze; run tests/run"]
async fn the_systemd_unit_is_valid_and_its_command_serves() {
    let folder = tempfile::tempdir().unwrap();
    let (here, path) = (folder.path().to_str().unwrap(), folder.path().join("cidrd.service"));
    let unit = include_str!("../../deploy/systemd/cidrd.service").replace("/usr/local/bin/cidrd", CIDRD);
    std::fs::write(&path, &unit).unwrap();
    let verified = run(words("systemd-analyze", "verify").arg(path), "");
    assert!(verified.code == Some(0) && !verified.stderr.contains("cidrd"), "{verified:?}");

    let setting = |key| unit.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    let line = format!("{} {}", setting("Environment=").replace("/run/cidrd", here), setting("ExecStart="));
    Process::spawn(words("env", &line).current_dir(here)).logs("serving").await;
}
