//! Grants with a ttl. These compare the server's own times, and so hold on a machine of any speed.

use std::time::{Duration, SystemTime};

use cidrd::{
    AdoptRequest, AllocateRequest, Cause, Event, EventKind, Filter, Revision, TransferRequest, UpdateAllocationRequest,
};
use futures::{StreamExt, TryStreamExt};

use crate::support::{PATIENCE, Server, assert_mentions, cidr, cluster::Cluster, http_get, own_loopback};

const POOL: &str = "--pool pods=10.0.0.0/16";
const SECOND: Duration = Duration::from_secs(1);
const HOUR: Duration = Duration::from_secs(3600);

async fn expire_time(server: &Server, owner: &str) -> Option<SystemTime> {
    server.client().get_allocation("default", owner).await.unwrap().unwrap().expiry.map(|expiry| expiry.time)
}

/// Returns when it expires.
async fn grant(server: &Server, owner: &str, ttl: Duration) -> SystemTime {
    server.client().allocate(AllocateRequest::new(owner).pool("pods").ttl(ttl)).await.unwrap().expiry.unwrap().time
}

/// Waits with a watch, which leaves the server idle.
async fn expiry_of(server: &Server, owner: &str) -> Event {
    let events = server.client().watch(Filter::default().owner(owner), Some(Revision::new("", 0)));
    let mut releases = events.try_filter(|event| std::future::ready(event.kind == EventKind::Released));
    let event = tokio::time::timeout(PATIENCE, releases.next()).await.unwrap().unwrap().unwrap();
    assert_eq!(event.cause, Some(Cause::Expired));
    event
}

#[tokio::test]
async fn an_idle_server_releases_it_never_early_and_the_block_cools() {
    let server = Server::start(POOL).await;
    server.ctl("pool update pods --cooldown 1h").ok();
    server.ctl("allocate forever --pool pods").ok();
    grant(&server, "later", HOUR).await;
    let due = grant(&server, "brief", SECOND).await;
    assert!(expiry_of(&server, "brief").await.time >= due);
    assert_eq!(Vec::from_iter(server.held().await.into_keys()), ["forever", "later"]);
    server.ctl("allocate other --pool pods --cidr 10.0.2.0/24").fails(6, &["cool"]);
    assert_mentions(server.ctl("history --owner brief").ok(), &["expired", "; expires: 2"]);
}

#[tokio::test]
async fn a_restart_neither_forgets_nor_moves_an_expiry() {
    let mut server = Server::start(POOL).await;
    let (later, due) = (grant(&server, "later", HOUR).await, grant(&server, "brief", 2 * SECOND).await);
    server.restart().await;
    assert!(expiry_of(&server, "brief").await.time >= due);
    assert_eq!(expire_time(&server, "later").await, Some(later));
}

#[cfg(feature = "etcd")]
#[tokio::test]
#[ignore = "needs etcd; run tests/run"]
async fn the_next_leader_releases_it() {
    let etcd = crate::support::etcd::Etcd::start("");
    let flags = format!("--etcd-endpoints {} {POOL}", etcd.url);
    let (mut leader, follower) = (Server::start(&flags).await, Server::start(&flags).await);
    let (later, due) = (grant(&leader, "later", HOUR).await, grant(&leader, "brief", 2 * SECOND).await);
    leader.process.kill();
    assert!(expiry_of(&follower, "brief").await.time >= due);
    assert_eq!(expire_time(&follower, "later").await, Some(later));
}

#[tokio::test]
async fn nothing_expires_in_a_paused_pool_and_its_resume_gives_a_full_ttl() {
    let mut server = Server::start(&format!("{POOL} --pool still=10.1.0.0/16")).await;
    for line in ["allocate kept --pool still", "pool update still --paused", "update kept --ttl 1s"] {
        server.ctl(line).ok();
    }
    grant(&server, "witness", SECOND).await;
    expiry_of(&server, "witness").await;
    server.restart().await;
    assert_eq!(server.held_by("kept").await, "10.1.0.0/24");
    assert!(!server.ctl("check").fails(1, &["paused"]).contains("expires-soon"));

    let resumed = SystemTime::now();
    server.ctl("pool resume still").ok();
    assert!(expiry_of(&server, "kept").await.time >= resumed + SECOND);
}

#[tokio::test]
async fn an_overdue_grant_expires_however_it_leaves_its_paused_pool() {
    let server = Server::start(&format!("{POOL} --pool still=10.1.0.0/16,10.2.0.0/16")).await;
    for line in [
        "adopt stranded 10.1.0.0/24",
        "adopt moved 10.2.0.0/24",
        "pool update still --paused",
        "update stranded --ttl 1s",
        "update moved --ttl 1s",
    ] {
        server.ctl(line).ok();
    }
    grant(&server, "witness", SECOND).await;
    expiry_of(&server, "witness").await;
    server.ctl("pool resume still --dry-run").ok();
    assert_eq!(server.held().await.len(), 2);
    server.ctl("pool update still --remove-range 10.1.0.0/16 --allow-stranded-blocks").ok();
    expiry_of(&server, "stranded").await;
    server.ctl("adopt moved 192.168.0.0/24").ok();
    expiry_of(&server, "moved").await;
}

#[tokio::test]
async fn an_import_and_then_a_resume_each_give_a_full_ttl() {
    let (old, mut new) = tokio::join!(Server::start(POOL), Server::start(""));
    old.ctl("allocate inside --pool pods --ttl 1h --description shop").ok();
    old.ctl("adopt outside 192.168.0.0/24 --ttl 1h").ok();
    let (backup, imported) = (old.ctl("export").ok(), SystemTime::now());
    new.ctl_with("import -", backup).ok();
    for owner in ["inside", "outside"] {
        assert!(expire_time(&new, owner).await >= Some(imported + HOUR), "{owner}");
    }
    let resumed = SystemTime::now();
    new.ctl("pool resume --all").ok();
    new.restart().await;
    assert!(expire_time(&new, "inside").await >= Some(resumed + HOUR));
    assert_eq!(new.ctl("get inside -o json").json()["description"], "shop");
}

#[tokio::test]
async fn an_update_renews_and_a_repeat_does_not() {
    let server = Server::start(POOL).await;
    let (client, first) = (server.client(), grant(&server, "a", HOUR).await);
    assert_eq!((grant(&server, "a", HOUR).await, grant(&server, "a", 2 * HOUR).await), (first, first));
    for line in ["allocate a --pool pods", "adopt a 10.0.0.0/24 --ttl 1h", "update a --label k=v"] {
        server.ctl(line).ok();
        assert_eq!(expire_time(&server, "a").await, Some(first), "{line}");
    }
    client.update_allocation(UpdateAllocationRequest::new("a").ttl(HOUR)).await.unwrap();
    assert!(expire_time(&server, "a").await > Some(first));
}

#[tokio::test]
async fn a_transfer_or_a_new_uid_clears_the_expiry_unless_it_gives_a_ttl() {
    let server = Server::start(POOL).await;
    let client = server.client();
    for (round, ttl) in [None, Some(2 * HOUR)].into_iter().enumerate() {
        let [a, b, c, d] = ["a", "b", "c", "d"].map(|name| format!("{name}{round}"));
        for owner in [&a, &b, &c] {
            grant(&server, owner, HOUR).await;
        }
        let mut allocate = AllocateRequest::new(a).uid("new");
        let mut adopt = AdoptRequest::new(&b, [cidr(&server.held_by(&b).await)]).uid("new");
        let mut transfer = TransferRequest::new(c, d);
        (allocate.ttl, adopt.ttl, transfer.ttl) = (ttl, ttl, ttl);
        let taken = [
            client.allocate(allocate).await.unwrap(),
            client.adopt(adopt).await.unwrap().allocation,
            client.transfer(transfer).await.unwrap(),
        ];
        assert_eq!(taken.map(|it| it.expiry.map(|expiry| expiry.ttl)), [ttl; 3]);
    }
}

#[tokio::test]
async fn a_cleared_or_renewed_expiry_does_not_strike_at_its_old_time() {
    let server = Server::start(POOL).await;
    let brief = |owner: &str| AllocateRequest::new(owner).pool("pods").ttl(SECOND).into();
    let mut clear = UpdateAllocationRequest::new("cleared");
    clear.ttl = Some(None);
    let mut operations: Vec<cidrd::Operation> = ["cleared", "renewed", "given", "taken", "witness"].map(brief).into();
    operations.extend([
        clear.into(),
        UpdateAllocationRequest::new("renewed").ttl(HOUR).into(),
        TransferRequest::new("given", "moved").into(),
        AllocateRequest::new("taken").uid("new").into(),
    ]);
    server.client().transact(operations).await.unwrap();
    expiry_of(&server, "witness").await;
    assert_eq!(Vec::from_iter(server.held().await.into_keys()), ["cleared", "moved", "renewed", "taken"]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn a_node_takes_its_reservation_over_for_good() {
    let (cluster, server) = tokio::join!(Cluster::start(), Server::start(""));
    server.ctl("adopt node/kubernetes/joins 10.0.9.0/24 --ttl 1h").ok();
    server.ctl("adopt node/kubernetes/present 10.0.8.0/24 --ttl 1h").ok();
    cluster.join_with("present", "10.0.8.0/24").await;
    let _agent = cluster.agent(&server, "--cluster-cidr 10.0.0.0/20");
    assert_eq!(cluster.serve("joins").await, "10.0.9.0/24");
    for owner in ["node/kubernetes/joins", "node/kubernetes/present"] {
        assert_eq!(expire_time(&server, owner).await, None, "{owner}");
    }
    assert_mentions(server.ctl("update node/kubernetes/joins --ttl 1h").stderr, &["expire even while in use"]);
}

#[tokio::test]
async fn check_and_the_metric_show_what_expires_within_a_day() {
    let metrics = format!("{}:7432", own_loopback());
    let server = Server::start(&format!("{POOL} --metrics-listen {metrics}")).await;
    let assert_count = |count| {
        let line = format!("cidrd_allocations_expiring{{space=\"default\"}} {count}");
        assert_mentions(http_get(&format!("http://{metrics}/metrics")).unwrap(), &[&line]);
    };
    grant(&server, "later", 48 * HOUR).await;
    server.ctl("check").ok();
    assert_count(0);
    grant(&server, "soon", HOUR).await;
    server.ctl("check").fails(1, &["expires-soon  default  soon", "10.0.1.0/24 expires at", "1 finding"]);
    server.ctl("check --expires-within 3d").fails(1, &["later", "2 finding"]);
    server.ctl("check --expires-within 0s").ok();
    assert_count(1);
    server.ctl("pool update pods --paused").ok();
    assert_count(0);
    server.ctl("pool resume pods").ok();
    assert_count(1);
    server.ctl("update soon --no-ttl").ok();
    assert_count(0);
}

#[tokio::test]
async fn a_grant_that_is_adopted_out_of_a_paused_pool_has_a_full_ttl() {
    let server = Server::start(POOL).await;
    grant(&server, "a", HOUR).await;
    server.ctl("pool update pods --paused").ok();
    let moved = SystemTime::now();
    server.ctl("adopt a 192.168.0.0/24").ok();
    assert!(
        server.client().get_allocation("default", "a").await.unwrap().unwrap().expiry.unwrap().time >= moved + HOUR
    );
}
