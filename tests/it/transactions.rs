//! Transact, UpdateAllocation and Transfer. What crashes do to them is for the fault harness.

use cidrd::{
    AdoptRequest, AllocateRequest, Cause, Client, CreatePoolRequest, DeletePoolRequest, EventKind, Filter, Labels,
    Operation, Outcome, PoolField, PoolSpec, Reason, ReleaseRequest, TransferRequest, UpdateAllocationRequest,
    UpdatePoolRequest, proto, wire::Encode,
};
use futures::{StreamExt, TryStreamExt};

use crate::support::{Server, assert_disjoint, assert_mentions, blocks, cidr, pki::Authority};

const POOL: &str = "--pool pods=10.0.0.0/8";
const MOST: usize = Operation::MOST_IN_A_TRANSACTION;

fn allocate(owner: impl Into<String>) -> Operation {
    AllocateRequest::new(owner).pool("pods").into()
}

fn relabel(owner: &str, labels: Labels) -> UpdateAllocationRequest {
    let mut request = UpdateAllocationRequest::new(owner);
    request.labels = Some(labels);
    request
}

/// Each needs the ones before it. "old" must hold a block.
fn one_of_each_kind() -> Vec<Operation> {
    let mut spec = PoolSpec::new("brief", [cidr("172.16.0.0/16")]);
    let create = CreatePoolRequest::from(spec.clone());
    spec.description = "for a moment".into();
    vec![
        create.into(),
        UpdatePoolRequest::new(spec, [PoolField::Description]).into(),
        AllocateRequest::new("a").pool("brief").into(),
        relabel("a", [("team", "web")].into_iter().collect()).into(),
        TransferRequest::new("a", "b").into(),
        ReleaseRequest::new("b").into(),
        DeletePoolRequest::new("default", "brief").into(),
        ReleaseRequest::new("old").into(),
        allocate("c"),
        AdoptRequest::new("d", [cidr("192.168.0.0/24")]).into(),
    ]
}

async fn server_with_old() -> Server {
    let server = Server::start(POOL).await;
    server.ctl("pool update pods --cooldown 1h").ok();
    server.ctl("allocate old --pool pods").ok();
    server
}

fn all_that_shows(server: &Server) -> [String; 3] {
    ["pool list", "list", "history"].map(|line| server.ctl(&format!("{line} -o json")).ok())
}

#[tokio::test]
async fn a_refusal_names_its_index_and_leaves_no_event_no_cooling_block_and_no_moved_rotation() {
    let mut server = server_with_old().await;
    let (client, before) = (server.client(), all_that_shows(&server));
    for index in 0..=one_of_each_kind().len() {
        let mut operations = one_of_each_kind();
        operations.insert(index, TransferRequest::new("nobody", "x").into());
        for dry_run in [true, false] {
            let error = client.clone().validate_only(dry_run).transact(operations.clone()).await.unwrap_err();
            assert_eq!((error.reason(), error.operation()), (Reason::AllocationNotFound, Some(index)));
            assert_mentions(error, &[&format!("operation {index}: ")]);
        }
    }
    assert_eq!(all_that_shows(&server), before);
    assert_mentions(server.ctl("allocate next --pool pods --dry-run").ok(), &["10.0.1.0/24"]);
    server.restart().await;
    assert_eq!(all_that_shows(&server), before);
    assert_mentions(server.ctl("allocate next --pool pods").ok(), &["10.0.1.0/24"]);
}

#[tokio::test]
async fn each_operation_sees_the_last_and_a_dry_run_answers_as_the_real_call() {
    let server = server_with_old().await;
    let before = all_that_shows(&server);
    let tried = server.client().validate_only(true).transact(one_of_each_kind()).await.unwrap();
    assert_eq!(all_that_shows(&server), before);
    let real = server.client().transact(one_of_each_kind()).await.unwrap();

    let comparable = |outcomes: &[Outcome]| {
        let varies = |line: &&str| ["tv_sec", "tv_nsec", "number"].iter().any(|field| line.contains(field));
        Vec::from_iter(format!("{outcomes:#?}").lines().filter(|line| !varies(line)).map(String::from))
    };
    assert_eq!(comparable(&tried), comparable(&real));
    let Outcome::Transfer(moved) = &real[4] else { panic!("{real:?}") };
    assert_eq!((&*blocks(moved), moved.labels.get("team")), ("172.16.0.0/24", Some("web")));
    assert_eq!(format!("{:?}", server.held().await), r#"{"c": "10.0.1.0/24", "d": "192.168.0.0/24"}"#);
}

#[tokio::test]
async fn a_revision_that_the_transaction_outdates_makes_its_repeat_fail() {
    let server = server_with_old().await;
    let client = server.client();
    let held = client.allocate(AllocateRequest::new("new").pool("pods")).await.unwrap();
    let first = TransferRequest::new("new", "spare").revision(held.revision);
    let swap = [first, TransferRequest::new("old", "new"), TransferRequest::new("spare", "old")];
    client.transact(swap.clone()).await.unwrap();
    assert_eq!(client.transact(swap).await.unwrap_err().reason(), Reason::RevisionMismatch);
    assert_eq!(server.held_by("new").await, "10.0.0.0/24");
}

#[tokio::test]
async fn each_operation_is_authorized_alone_and_a_transfer_needs_both_owners() {
    let files = Authority::new();
    let callers = "callers: [{name: root, role: admin, token: the-token-of-root}, \
                   {name: ann, role: allocator, token: the-token-of-ann, owner_prefix: ann/}]";
    let server = Server::start(&format!("{POOL} --access-file {}", files.write("access.yaml", callers))).await;
    let (root, ann) = (server.client_with("the-token-of-root"), server.client_with("the-token-of-ann"));
    root.transact([allocate("ann/a"), allocate("bo/a")]).await.unwrap();
    let before = root.list_allocations(&Filter::default()).await.unwrap();
    for forbidden in [
        allocate("bo/b"),
        ReleaseRequest::new("bo/a").into(),
        relabel("bo/a", Labels::default()).into(),
        TransferRequest::new("ann/a", "bo/b").into(),
        TransferRequest::new("bo/a", "ann/c").into(),
        CreatePoolRequest::from(PoolSpec::new("mine", [cidr("172.16.0.0/16")])).into(),
    ] {
        let error = ann.transact([allocate("ann/b"), forbidden.clone()]).await.unwrap_err();
        assert_eq!((error.reason(), error.operation()), (Reason::PermissionDenied, Some(1)), "{forbidden:?}");
    }
    for (from, to) in [("ann/a", "bo/b"), ("bo/a", "ann/b")] {
        assert_eq!(ann.transfer(TransferRequest::new(from, to)).await.unwrap_err().reason(), Reason::PermissionDenied);
    }
    assert_eq!(root.list_allocations(&Filter::default()).await.unwrap().revision, before.revision);
    ann.transact([allocate("ann/b"), TransferRequest::new("ann/a", "ann/c").into()]).await.unwrap();
}

/// Reads go on beside the transaction, and must never see a part of it.
async fn grant_the_most(client: &Client) {
    let start = client.list_pools(None).await.unwrap().revision;
    // Together, more than etcd takes in one transaction.
    let operations = (0..MOST).map(|at| allocate(format!("{at:0200}")));
    let read = async {
        loop {
            match client.get_pool("default", "pods").await.unwrap().unwrap().usage[0].held as usize {
                0 => tokio::time::sleep(std::time::Duration::from_millis(10)).await,
                held => break assert_eq!(held, MOST),
            }
        }
    };
    let (granted, ()) = tokio::join!(async { client.transact(operations).await.unwrap().len() }, read);
    assert_eq!(granted, MOST);
    let events: Vec<_> = client.watch(Filter::default(), Some(start.clone())).take(MOST).try_collect().await.unwrap();
    assert!(events.iter().map(|event| event.revision.number() - start.number()).eq(1..=MOST as u64));
}

async fn assert_holds_the_most(server: &Server) {
    let held = server.held().await;
    assert_eq!(held.len(), MOST);
    assert_disjoint(held.values().map(|block| cidr(block)));
}

#[tokio::test]
async fn ten_thousand_operations_are_one_change_on_sled() {
    let mut server = Server::start(POOL).await;
    grant_the_most(&server.client()).await;
    server.restart().await;
    assert_holds_the_most(&server).await;
}

#[cfg(feature = "etcd")]
#[tokio::test]
#[ignore = "needs etcd; run tests/run"]
async fn ten_thousand_operations_are_one_change_on_etcd_through_a_follower() {
    let etcd = crate::support::etcd::Etcd::start("");
    let flags = format!("--etcd-endpoints {} --etcd-lease 1h {POOL}", etcd.url);
    let (mut leader, follower) = (Server::start(&flags).await, Server::start(&flags).await);
    grant_the_most(&follower.client()).await;
    leader.process.terminate().await;
    assert_holds_the_most(&follower).await;
}

#[tokio::test]
async fn each_limit_is_named_and_changes_nothing() {
    let server = Server::start(POOL).await;
    let labels = |bytes| Labels::from_iter((0..64).map(|key| (format!("k{key}"), "v".repeat(bytes))));
    let client = server.client();
    client.transact([allocate("large"), relabel("large", labels(512)).into()]).await.unwrap();
    let before = all_that_shows(&server);
    for (operation, count, limit) in [
        (allocate("a"), MOST + 1, "10000"),
        (relabel("large", labels(512)).into(), 520, "16777216"),
        (relabel("large", labels(0)).into(), 4100, "262144"),
        (allocate("large"), 2100, "67108864"),
    ] {
        let error = client.transact([allocate("first")].into_iter().chain(vec![operation; count])).await.unwrap_err();
        assert_eq!((error.reason(), error.metadata("limit")), (Reason::LimitExceeded, Some(limit)), "{error}");
    }
    let dry = proto::ReleaseRequest { owner: "large".into(), validate_only: true, ..Default::default() };
    for (request, problem) in [(None, "is empty"), (Some(proto::operation::Request::Release(dry)), "validate_only")] {
        let operations = vec![allocate("first").encode(), proto::Operation { request }];
        let status = server.raw().transact(proto::TransactRequest { operations, validate_only: false }).await;
        assert_mentions(status.unwrap_err().message(), &["operation 1", problem]);
    }
    assert_eq!(all_that_shows(&server), before);
}

#[tokio::test]
async fn an_update_changes_only_what_its_mask_names_and_only_at_its_revision() {
    let server = Server::start(POOL).await;
    server.ctl("allocate a --pool pods --label team=web --description shop --ttl 1h").ok();
    let client = server.client();
    let before = client.get_allocation("default", "a").await.unwrap().unwrap();
    let with_mask = |paths: &[&str]| proto::UpdateAllocationRequest {
        owner: "a".into(),
        description: "mail".into(),
        update_mask: Some(prost_types::FieldMask { paths: paths.iter().map(|&path| path.into()).collect() }),
        ..Default::default()
    };
    for paths in [&[][..], &["blocks"], &["labels"]] {
        assert_mentions(
            server.raw().update_allocation(with_mask(paths)).await.unwrap_err().message(),
            &["update_mask"],
        );
    }
    server.raw().update_allocation(with_mask(&["description"])).await.unwrap();
    let after = client.get_allocation("default", "a").await.unwrap().unwrap();
    assert_eq!((&*after.description, &after.labels, after.expiry), ("mail", &before.labels, before.expiry));

    let clear = relabel("a", Labels::default());
    let stale = client.update_allocation(clear.clone().revision(before.revision)).await;
    assert_eq!(stale.unwrap_err().reason(), Reason::RevisionMismatch);
    assert!(client.update_allocation(clear.revision(after.revision)).await.unwrap().labels.is_empty());
}

#[tokio::test]
async fn a_transfer_moves_everything_to_an_owner_that_holds_nothing_and_starts_no_cooldown() {
    let mut server = server_with_old().await;
    server.ctl("allocate a --pool pods --label team=web --description shop --uid one").ok();
    let client = server.client();
    assert_eq!(client.transfer(TransferRequest::new("a", "old")).await.unwrap_err().reason(), Reason::OwnerConflict);
    client.transfer(TransferRequest::new("a", "b")).await.unwrap();
    assert_eq!(client.transfer(TransferRequest::new("a", "b")).await.unwrap_err().reason(), Reason::AllocationNotFound);
    server.restart().await;

    let moved = client.get_allocation("default", "b").await.unwrap().unwrap();
    assert_eq!(
        (&*blocks(&moved), moved.labels.get("team"), &*moved.description, &moved.uid),
        ("10.0.1.0/24", Some("web"), "shop", &None)
    );
    assert_eq!(server.ctl("pool get pods -o json").json()["usage"][0]["cooling"], "0");
    let events = client.list_history(&Filter::default(), None, None).await.unwrap().events;
    let [.., left, came] = &events[..] else { panic!("{events:?}") };
    assert_eq!(
        [left, came].map(|event| (event.kind, event.cause, event.other_owner.as_deref(), event.time)),
        [(EventKind::Released, "b"), (EventKind::Adopted, "a")].map(|(kind, other)| (
            kind,
            Some(Cause::Transferred),
            Some(other),
            left.time
        ))
    );
    assert_eq!(client.lookup("default", cidr("10.0.1.7"), Some(left.time)).await.unwrap().items[0].owner, "b");
    assert_mentions(server.ctl("allocate a --pool pods").ok(), &["10.0.2.0/24"]);
}
