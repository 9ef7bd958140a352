//! The manual's `cidrctl` commands print what their pages show.

use std::{env, path::Path, process::Command};

use crate::support::{
    CIDRCTL, Server,
    cluster::Cluster,
    manual::{Shell, examples},
};

/// A shell whose `cidrctl` calls this server.
pub fn shell(server: &Server) -> Shell {
    let path = format!("{}:{}", Path::new(CIDRCTL).parent().unwrap().display(), env::var("PATH").unwrap());
    let mut bash = Command::new("bash");
    bash.env("PATH", path).env("CIDRD_SERVER", server.url()).env("CIDRD_TIMEOUT", "60s");
    Shell::start(bash.current_dir(&server.scratch))
}

#[tokio::test]
async fn the_pages_on_pools_allocations_expiry_and_spreadsheets_print_what_they_show() {
    for (page, title, flags) in [
        ("pools.md", "Pools", ""),
        ("git.md", "Keep the plan in Git", ""),
        ("reshape.md", "Reshaping a plan", ""),
        ("allocations.md", "Allocations", "--pool pods=10.32.0.0/12"),
        ("expiry.md", "Expiry", "--pool pods=10.32.0.0/12"),
        ("spreadsheets.md", "Spreadsheets", "--pool pods=10.32.0.0/12,fd00:10::/48"),
    ] {
        let server = Server::start(flags).await;
        shell(&server).follow(&examples(page, title, "")).await;
    }
}

#[tokio::test]
#[ignore = "needs grpcurl; run tests/run"]
async fn the_page_on_transactions_prints_what_it_shows() {
    let server = Server::start("--pool pods=10.32.0.0/12").await;
    let mut steps = examples("transactions.md", "Transactions", "");
    steps.iter_mut().for_each(|step| step.commands = step.commands.replace("127.0.0.1:7431", &server.address));
    shell(&server).follow(&steps).await;
}

#[tokio::test]
async fn the_restore_steps_bring_back_a_grant_made_after_the_backup() {
    let mut server = Server::start("--pool pods=10.32.0.0/12").await;
    server.ctl("pool create machines 192.168.7.0/24 --kind addresses").ok();
    server.ctl("allocate db-01 --pool machines").ok();
    let mut shell = shell(&server);
    shell.follow(&examples("backup.md", "Back up\n", "Restore")).await;
    server.ctl("allocate db-02 --pool machines").ok();
    let before = server.held().await;

    server.lose_everything().await;
    shell.follow(&examples("backup.md", "3. Import", "Afterwards")).await;
    assert_eq!(server.held().await, before);
}

#[tokio::test]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn two_clusters_share_a_pool_and_one_is_retired() {
    let (server, east, west) = tokio::join!(Server::start(""), Cluster::start(), Cluster::start());
    east.join_with("worker-1", "10.32.0.0/24").await;
    west.join("worker-1").await;
    let mut shell = shell(&server);
    let steps = examples("clusters.md", "Share one pool", "A range for each cluster");
    let [create, start_agents, resume, list] = &steps[..] else { panic!("the page has other steps") };

    shell.follow(std::slice::from_ref(create)).await;
    let mut agents = Vec::new();
    for (cluster, line) in [&east, &west].into_iter().zip(start_agents.commands.lines()) {
        let mut agent = cluster.agent(&server, line.split_once(".kubeconfig ").unwrap().1);
        agent.logs("serving Nodes").await;
        agents.push(agent);
    }
    shell.follow(std::slice::from_ref(resume)).await;
    west.served("worker-1").await;
    shell.follow(std::slice::from_ref(list)).await;

    drop(agents.pop());
    server.ctl("pool create west-pods 10.49.0.0/16").ok();
    shell.follow(&examples("retire-cluster.md", "Retire a cluster", "")).await;
    assert_eq!(Vec::from_iter(server.held().await.into_keys()), ["node/east/worker-1"]);
}
