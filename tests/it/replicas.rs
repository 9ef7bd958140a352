//! Several servers on one etcd. What faults do to them is for the fault harness.

use cidrd::{AllocateRequest, Client, Filter, Reason, Revision, proto};
use futures::{StreamExt, TryStreamExt, stream};

use crate::support::{
    CIDRD, PATIENCE, Process, Server, assert_mentions, becomes, blocks, etcd::Etcd, own_loopback, pki::Authority, words,
};

const NEVER: &str = "--etcd-lease 1h";

async fn replica(etcd: &Etcd, flags: &str) -> Server {
    Server::start(&format!("--etcd-endpoints {} {flags}", etcd.url)).await
}

#[tokio::test]
#[ignore = "needs etcd; run tests/run"]
async fn sigterm_hands_over_without_the_lease_and_clients_and_watches_follow() {
    let etcd = Etcd::start("");
    let mut first = replica(&etcd, &format!("{NEVER} --pool pods=10.0.0.0/16")).await;
    let second = replica(&etcd, NEVER).await;
    let both = Client::new(format!("{},{}", first.url(), second.url()).parse().unwrap()).with_deadline(PATIENCE);
    let mut watch = both.watch(Filter::default(), Some(Revision::new("", 0)));
    second.client().allocate(AllocateRequest::new("a").pool("pods")).await.unwrap();
    let mut next = async || watch.try_next().await.unwrap().unwrap().revision.number();
    assert_eq!((next().await, next().await), (1, 2));

    first.process.terminate().await;
    assert_eq!(blocks(&both.allocate(AllocateRequest::new("b").pool("pods")).await.unwrap()), "10.0.1.0/24");
    assert_eq!(next().await, 3);
    let other = replica(&etcd, "--etcd-prefix /cidrd-other").await;
    assert_eq!(other.held().await.len(), 0);
}

#[tokio::test]
#[ignore = "needs etcd; run tests/run"]
async fn a_forwarded_call_keeps_its_caller_and_role_and_nobody_else_can_vouch() {
    let (etcd, files) = (Etcd::start(""), Authority::new());
    let callers = "callers: [{name: ann, role: allocator, token: the-token-of-ann, owner_prefix: ann/}]";
    // The leader knows nobody, so whatever it allows is on the other replica's word.
    let leader = replica(
        &etcd,
        &format!("{NEVER} --pool pods=10.0.0.0/16 --access-file {}", files.write("none", "callers: []")),
    )
    .await;
    let follower = replica(&etcd, &format!("{NEVER} --access-file {}", files.write("access.yaml", callers))).await;
    let ann = follower.client_with("the-token-of-ann");
    ann.allocate(AllocateRequest::new("ann/a").pool("pods")).await.unwrap();
    assert_eq!(ann.list_history(&Filter::default().owner("ann/a"), None, None).await.unwrap().events[0].caller, "ann");
    assert_eq!(
        ann.allocate(AllocateRequest::new("bo/a").pool("pods")).await.unwrap_err().reason(),
        Reason::PermissionDenied
    );
    assert_eq!(ann.delete_pool("default", "pods", None).await.unwrap_err().reason(), Reason::PermissionDenied);
    assert_eq!(follower.client().list_pools(None).await.unwrap_err().reason(), Reason::Unauthenticated);

    for server in [&leader, &follower] {
        use base64::Engine;
        let scope = base64::engine::general_purpose::STANDARD.encode(r#"{"name":"eve","role":"admin"}"#);
        let mut forged = tonic::Request::new(proto::ListPoolsRequest::default());
        forged.metadata_mut().insert("cidrd-term-secret", "a guess".parse().unwrap());
        forged.metadata_mut().insert("cidrd-scope", scope.parse().unwrap());
        assert_eq!(server.raw().list_pools(forged).await.unwrap_err().code(), tonic::Code::Unavailable);
    }
}

#[tokio::test]
#[ignore = "needs etcd; run tests/run"]
async fn a_backup_goes_from_sled_to_etcd_and_back_unchanged() {
    let (etcd, sled) = (Etcd::start(""), Server::start("--pool pods=10.0.0.0/8,fd00::/32").await);
    let client = sled.client();
    let allocate = async |at| drop(client.allocate(AllocateRequest::new(format!("o{at}")).pool("pods")).await.unwrap());
    stream::iter(0..1500).for_each_concurrent(64, allocate).await;
    let (mut leader, follower) = (replica(&etcd, NEVER).await, replica(&etcd, NEVER).await);
    follower.ctl_with("import -", sled.ctl("export").ok()).ok();

    let revision = &etcd.ctl("get none -w json").json()["header"]["revision"];
    etcd.ctl(&format!("compact {revision}")).ok();
    leader.process.terminate().await;
    assert_eq!(follower.held().await, sled.held().await);
    let back = Server::start("").await;
    back.ctl_with("import -", follower.ctl("export").ok()).ok();
    assert_eq!(back.held().await, sled.held().await);
}

#[tokio::test]
#[ignore = "needs etcd; run tests/run"]
async fn a_full_etcd_is_named_and_loses_nothing() {
    let etcd = Etcd::start("--quota-backend-bytes 4000000");
    let mut server = replica(&etcd, "--pool pods=10.0.0.0/8 --history-max-events 1").await;
    server.ctl("allocate keeper --pool pods").ok();
    let client = server.client().without_retries();
    let mut large = AllocateRequest::new("churn").pool("pods");
    large.labels = (0..64).map(|key| (format!("k{key}"), "v".repeat(512))).collect();
    while client.allocate(large.clone()).await.is_ok()
        && client.release(cidrd::ReleaseRequest::new("churn")).await.is_ok()
    {}
    server.process.logs("over its space quota").await;
    becomes(true, async || {
        client.allocate(large.clone()).await.is_err_and(|it| it.to_string().contains("etcdctl compact"))
    })
    .await;

    let revision = &etcd.ctl("get none -w json").json()["header"]["revision"];
    for remedy in [&format!("compact --physical {revision}"), "defrag", "alarm disarm"] {
        etcd.ctl(remedy).ok();
    }
    server.ctl("allocate after --pool pods").ok();
    assert_eq!(server.held_by("keeper").await, "10.0.0.0/24");
}

#[tokio::test]
#[ignore = "needs etcd; run tests/run"]
async fn etcd_may_need_tls_a_certificate_and_a_password() {
    let ca = Authority::new();
    let (roots, (certificate, key)) = (ca.path("ca.crt"), ca.issue("cidrd"));
    let host = own_loopback().to_string();
    let etcd = Etcd::start_at(
        &host,
        &format!("{} --client-cert-auth --trusted-ca-file {roots} --auth-token simple", ca.flags("", &host)),
    );
    for line in [
        "user add root:secret",
        "user grant-role root root",
        "role add ipam",
        "role grant-permission ipam readwrite /cidrd/ --prefix",
        "user add ipam:open-sesame",
        "user grant-role ipam ipam",
        "auth enable",
    ] {
        etcd.ctl(&format!("--cacert {roots} --cert {certificate} --key {key} {line}")).ok();
    }
    let flags = format!(
        "--etcd-endpoints {} --etcd-ca-file {roots} {} --etcd-user ipam --etcd-password-file {} --pool pods=10.0.0.0/16",
        etcd.url,
        ca.flags("etcd-", "cidrd"),
        ca.write("password", "wrong\n")
    );
    let mut process = Process::spawn(words(CIDRD, &flags).args(["--listen", "127.0.0.1:0"]));
    process.logs("invalid user ID or password").await;
    ca.write("password", "open-sesame\n");
    process.logs("serving").await;
    let follower = Server::start(&flags).await;
    assert_mentions(follower.ctl("allocate a --pool pods").ok(), &["10.0.0.0/24"]);
}

#[tokio::test]
#[ignore = "needs etcd; run tests/run"]
async fn unread_watches_through_a_follower_hold_no_other_call_up() {
    let etcd = Etcd::start("");
    let _leader = replica(&etcd, &format!("{NEVER} --pool pods=10.0.0.0/8")).await;
    let follower = replica(&etcd, NEVER).await;
    let client = follower.client();
    let large = |at: u32| AllocateRequest::new(format!("{at:01000}")).pool("pods").label("note", "v".repeat(512));
    stream::iter(0..3000).for_each_concurrent(100, async |at| drop(client.allocate(large(at)).await.unwrap())).await;

    // More than fit on one connection to the leader, each with more to send than a connection's window.
    let mut unread = Vec::new();
    for _ in 0..2 {
        let channel = tonic::transport::Channel::from_shared(follower.url()).unwrap().initial_stream_window_size(1024);
        let watcher = proto::ipam_service_client::IpamServiceClient::new(channel.connect_lazy());
        let watch =
            async |_| watcher.clone().watch(proto::WatchRequest { revision: Some(0), ..Default::default() }).await;
        unread.extend(futures::future::try_join_all((0..600).map(watch)).await.unwrap());
    }
    client.without_retries().allocate(AllocateRequest::new("web").pool("pods")).await.unwrap();
    assert_mentions(follower.ctl("export").ok(), &["\"web\"", "sha256"]);
}

#[tokio::test]
#[ignore = "needs etcd, curl and buf; run tests/run"]
async fn json_and_the_web_page_work_through_a_follower() {
    let etcd = Etcd::start("");
    let _leader = replica(&etcd, "--pool pods=10.32.0.0/24").await;
    crate::json::serves_connect(&replica(&etcd, "").await, &Server::start("").await);
}
