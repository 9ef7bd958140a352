//! The API's rules, as a caller sees them.

use cidrd::{
    AdoptRequest, AllocateRequest, BlockRequest, Family, Filter, PoolField, PoolKind, PoolSpec, Reason, ReleaseOutcome,
    ReleaseRequest, Revision, UpdatePoolRequest, proto,
};
use futures::{StreamExt, stream};
use tonic::Code;
use tonic_types::StatusExt;

use crate::support::{Server, assert_disjoint, assert_mentions, blocks, cidr};

const PODS: &str = "--pool pods=10.32.0.0/12,fd00:10::/48";

fn from_pods(owner: &str) -> AllocateRequest {
    AllocateRequest::new(owner).pool("pods")
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, tonic::Status>, code: Code, reason: &str, parts: &[&str]) {
    let status = outcome.unwrap_err();
    assert_eq!((status.code(), &*status.get_details_error_info().unwrap().reason), (code, reason), "{status}");
    assert_mentions(status.message(), parts);
}

#[tokio::test]
async fn a_repeat_returns_the_same_blocks_and_another_wish_is_a_conflict() {
    let server = Server::start(PODS).await;
    let client = server.client();
    let first = client.allocate(from_pods("web")).await.unwrap();
    assert_eq!((&*blocks(&first), first.revision.number()), ("10.32.0.0/24,fd00:10::/64", 2));
    server.ctl("pool update pods --ipv4-prefix-length 26 --remove-range 10.32.0.0/12 --add-range 10.64.0.0/12 --allow-stranded-blocks").ok();
    server.ctl("pool create later 10.32.0.0/12").ok();
    assert_eq!(blocks(&client.allocate(from_pods("web")).await.unwrap()), blocks(&first));
    let error = client.allocate(from_pods("web").block(BlockRequest::sized(Family::Ipv4, 22))).await.unwrap_err();
    assert_eq!(error.reason(), Reason::OwnerConflict);
    assert_mentions(error, &["10.32.0.0/24"]);
}

#[tokio::test]
async fn blocks_come_in_the_order_asked_from_different_pools_or_not_at_all() {
    let server = Server::start("--pool four=10.0.0.0/23 --pool six=fd00::/64").await;
    let request = |owner: &str| {
        let block = |pool: &str| proto::BlockRequest { pool: pool.into(), ..Default::default() };
        proto::AllocateRequest { owner: owner.into(), blocks: vec![block("six"), block("four")], ..Default::default() }
    };
    server.raw().allocate(request("a")).await.unwrap();
    assert_eq!(server.held_by("a").await, "fd00::/64,10.0.0.0/24");
    assert_refused(
        server.raw().allocate(request("b")).await,
        Code::ResourceExhausted,
        "POOL_EXHAUSTED",
        &["\"six\"", "/64"],
    );
    let big = server
        .client()
        .allocate(AllocateRequest::new("c").pool("four").block(BlockRequest::sized(Family::Ipv4, 23)))
        .await;
    assert_eq!(big.unwrap_err().metadata("largest_free_block"), Some("10.0.1.0/24"));
}

#[tokio::test]
async fn a_dead_incarnation_can_neither_free_nor_take_back() {
    let server = Server::start(PODS).await;
    let client = server.client();
    let old = client.allocate(from_pods("a").uid("old")).await.unwrap();
    assert_eq!(client.allocate(from_pods("a").uid("new")).await.unwrap_err().reason(), Reason::UidConflict);
    let other_epoch = Revision::new("other", old.revision.number());
    assert_eq!(
        client.allocate(from_pods("a").uid("new").revision(other_epoch)).await.unwrap_err().reason(),
        Reason::UidConflict
    );
    let takeover = from_pods("a").uid("new").revision(old.revision.clone());
    let new = client.allocate(takeover.clone()).await.unwrap();
    assert_eq!((blocks(&new), client.allocate(takeover).await.unwrap()), (blocks(&old), new.clone()));

    let late = AdoptRequest::new("a", old.cidrs()).uid("old").revision(old.revision.clone());
    assert_eq!(client.adopt(late).await.unwrap_err().reason(), Reason::UidConflict);
    assert_eq!(client.release(ReleaseRequest::of(&old)).await.unwrap(), ReleaseOutcome::Stale(new.clone()));
    assert!(client.release(ReleaseRequest::of(&new)).await.unwrap().is_released());
    assert_eq!(client.release(ReleaseRequest::of(&new)).await.unwrap(), ReleaseOutcome::NotHeld);
}

#[tokio::test]
async fn an_address_pool_skips_network_broadcast_and_gateway_and_spaces_are_independent() {
    let server = Server::start("").await;
    let client = server.client();
    for space in ["east", "west"] {
        let mut spec = PoolSpec::new("vlan", [cidr("10.0.0.0/30"), cidr("10.0.1.0/31")]);
        (spec.space, spec.kind, spec.gateways) = (space.into(), PoolKind::Addresses, vec!["10.0.0.1".parse().unwrap()]);
        client.create_pool(spec).await.unwrap();
        let mut granted = Vec::new();
        while let Ok(allocation) =
            client.allocate(AllocateRequest::new(granted.len().to_string()).space(space).pool("vlan")).await
        {
            let block = &allocation.blocks[0];
            granted.push(format!("{} in {} via {:?}", block.cidr, block.subnet.unwrap(), block.gateway));
        }
        let expected = [
            "10.0.0.2/32 in 10.0.0.0/30 via Some(10.0.0.1)",
            "10.0.1.0/32 in 10.0.1.0/31 via None",
            "10.0.1.1/32 in 10.0.1.0/31 via None",
        ];
        assert_eq!(granted, expected);
    }
}

#[tokio::test]
async fn the_whole_of_ipv6_is_counted_exactly_and_granted_to_its_end() {
    let server = Server::start("").await;
    let pool = server.ctl("pool create all ::/0 --ipv6-prefix-length 128 -o json").json();
    assert_eq!(pool["usage"][0]["free"], "340282366920938463463374607431768211456");
    for (owner, length) in [("low", 1), ("high", 1)] {
        server.ctl(&format!("allocate {owner} --pool all --ipv6-prefix-length {length}")).ok();
    }
    assert_eq!(server.held_by("high").await, "8000::/1");
    server.ctl("release low").ok();
    server.ctl("allocate wrapped --pool all").ok();
    assert_eq!(server.held_by("wrapped").await, "::/128");
}

#[tokio::test]
async fn validate_only_answers_as_the_real_call_would_and_changes_nothing() {
    let server = Server::start(PODS).await;
    let (client, trial) = (server.client(), server.client().validate_only(true));
    let held = client.allocate(from_pods("held")).await.unwrap();
    let before =
        (client.list_pools(None).await.unwrap(), client.list_allocations(&Filter::all_spaces()).await.unwrap());

    let foreseen = trial.allocate(from_pods("next")).await.unwrap();
    assert_eq!(trial.adopt(AdoptRequest::new("b", held.cidrs())).await.unwrap().conflicts.len(), 2);
    assert!(trial.release(ReleaseRequest::of(&held)).await.unwrap().is_released());
    trial.create_pool(PoolSpec::new("new", [cidr("192.168.0.0/16")])).await.unwrap();
    let grown =
        UpdatePoolRequest::new(PoolSpec::new("pods", [cidr("10.0.0.0/8"), cidr("fd00::/16")]), [PoolField::Ranges]);
    assert_eq!(trial.update_pool(grown).await.unwrap().pool.usage[0].free.to_string(), "65535");
    assert_eq!(trial.delete_pool("default", "pods", None).await.unwrap_err().reason(), Reason::PoolInUse);

    assert_eq!(
        (client.list_pools(None).await.unwrap(), client.list_allocations(&Filter::all_spaces()).await.unwrap()),
        before
    );
    assert_eq!(blocks(&client.allocate(from_pods("next")).await.unwrap()), blocks(&foreseen));
}

#[tokio::test]
async fn bad_values_and_values_past_a_limit_are_refused_with_their_cause() {
    let server = Server::start(PODS).await;
    let many = |count: usize| (0..count).map(|at| format!("11.{}.{}.0/24", at / 256, at % 256)).collect::<Vec<_>>();
    type Change<T> = Box<dyn Fn(&mut T)>;
    let pools: Vec<(Change<proto::Pool>, &str, &str)> = vec![
        (Box::new(|it| it.name.clear()), "INVALID_VALUE", "name: is required"),
        (Box::new(|it| it.name = "a b".into()), "INVALID_VALUE", "\"a b\""),
        (Box::new(|it| it.name = "a".repeat(254)), "LIMIT_EXCEEDED", "253"),
        (Box::new(|it| it.ranges.clear()), "INVALID_VALUE", "ranges: is required"),
        (Box::new(|it| it.ranges = vec!["11.0.0.1/16".into()]), "INVALID_VALUE", "did you mean 11.0.0.0/16?"),
        (Box::new(|it| it.ranges = vec!["x".repeat(1 << 20)]), "INVALID_VALUE", "xxx..."),
        (Box::new(|it| it.ranges.push("11.0.4.0/24".into())), "INVALID_VALUE", "overlap"),
        (Box::new(move |it| it.ranges = many(513)), "LIMIT_EXCEEDED", "512"),
        (Box::new(move |it| it.exclusions = many(4097)), "LIMIT_EXCEEDED", "4096"),
        (Box::new(|it| it.ipv4_prefix_length = Some(33)), "INVALID_VALUE", "/33"),
        (Box::new(|it| it.ipv4_prefix_length = Some(280)), "INVALID_VALUE", "280"),
        (Box::new(|it| it.ipv4_prefix_length = Some(8)), "INVALID_VALUE", "does not fit"),
        (Box::new(|it| it.kind = 99), "INVALID_VALUE", "99"),
        (Box::new(|it| it.gateways = vec!["11.0.0.1".into()]), "INVALID_VALUE", "address pool"),
        (Box::new(|it| it.selector = "a in b".into()), "INVALID_VALUE", "parentheses"),
        (
            Box::new(|it| it.cooldown = Some(prost_types::Duration { seconds: -1, nanos: 0 })),
            "INVALID_VALUE",
            "cooldown",
        ),
        (
            Box::new(|it| it.cooldown = Some(prost_types::Duration { seconds: i64::MAX, nanos: 0 })),
            "LIMIT_EXCEEDED",
            "cooldown",
        ),
    ];
    for (change, reason, part) in pools {
        let mut pool = proto::Pool { name: "new".into(), ranges: vec!["11.0.0.0/16".into()], ..Default::default() };
        change(&mut pool);
        let outcome =
            server.raw().create_pool(proto::CreatePoolRequest { pool: Some(pool), ..Default::default() }).await;
        assert_refused(outcome, Code::InvalidArgument, reason, &[part]);
    }
    let sized = |length| proto::BlockRequest { family: 1, prefix_length: Some(length), ..Default::default() };
    let requests: Vec<(Change<proto::AllocateRequest>, &str, &str)> = vec![
        (Box::new(|it| it.owner = " ".into()), "INVALID_VALUE", "owner: is required"),
        (Box::new(|it| it.owner = "a\0b".into()), "INVALID_VALUE", "control character"),
        (Box::new(|it| it.owner = "a".repeat(1025)), "LIMIT_EXCEEDED", "1024"),
        (Box::new(|it| it.owner = "a".repeat(5 << 20)), "LIMIT_EXCEEDED", "4194304"),
        (
            Box::new(|it| it.labels = (0..65).map(|at| (format!("k{at}"), String::new())).collect()),
            "LIMIT_EXCEEDED",
            "64",
        ),
        (Box::new(|it| it.labels = [("a b".into(), String::new())].into()), "INVALID_VALUE", "label key"),
        (Box::new(move |it| it.blocks = vec![sized(24), sized(25)]), "INVALID_VALUE", "two IPv4"),
        (Box::new(move |it| it.blocks = vec![sized(64)]), "INVALID_VALUE", "/64"),
        (Box::new(|it| it.blocks = vec![Default::default()]), "INVALID_VALUE", "blocks.family"),
    ];
    for (change, reason, part) in requests {
        let mut request = proto::AllocateRequest { owner: "a".into(), pool: "pods".into(), ..Default::default() };
        change(&mut request);
        assert_refused(server.raw().allocate(request).await, Code::InvalidArgument, reason, &[part]);
    }
    for (page_size, page_token, reason) in
        [(10_001, "", "LIMIT_EXCEEDED"), (-1, "", "INVALID_VALUE"), (1, "nonsense", "INVALID_VALUE")]
    {
        let request = proto::ListAllocationsRequest { page_size, page_token: page_token.into(), ..Default::default() };
        assert_refused(server.raw().list_allocations(request).await, Code::InvalidArgument, reason, &["page_"]);
    }
    let no_mask = proto::UpdatePoolRequest {
        pool: Some(proto::Pool { name: "pods".into(), ..Default::default() }),
        ..Default::default()
    };
    assert_refused(server.raw().update_pool(no_mask).await, Code::InvalidArgument, "INVALID_VALUE", &["update_mask"]);
    assert_eq!(server.client().list_pools(None).await.unwrap().revision.number(), 1);
}

#[tokio::test]
async fn concurrent_callers_get_distinct_blocks_and_the_client_pages_through_them() {
    let server = Server::start(PODS).await;
    let client = server.client();
    let request =
        |at: usize| from_pods(&format!("owner-{:04}", at % 2500)).label("even", at.is_multiple_of(2).to_string());
    stream::iter(0..3000).for_each_concurrent(200, async |at| drop(client.allocate(request(at)).await.unwrap())).await;
    let all = client.list_allocations(&Filter::default().pool("pods")).await.unwrap().items;
    assert_eq!(all.len(), 2500);
    assert_disjoint(all.iter().flat_map(|allocation| allocation.cidrs()));
    assert_eq!(
        client.list_allocations(&Filter::default().selector("even=true".parse().unwrap())).await.unwrap().items.len(),
        1250
    );
    let labels = [("even".into(), "false".into())].into();
    let page = server
        .raw()
        .list_allocations(proto::ListAllocationsRequest { labels, ..Default::default() })
        .await
        .unwrap()
        .into_inner();
    assert_eq!((page.allocations.len(), &*page.allocations[1].owner), (500, "owner-0003"));
}

#[tokio::test]
async fn a_page_of_the_largest_allocations_fits_in_a_default_client() {
    let server = Server::start("").await;
    let client = server.client();
    let request = |at: u32| {
        let mut request = AdoptRequest::new(format!("{at:01024}"), [std::net::IpAddr::from(at.to_be_bytes()).into()]);
        request.labels = (0..64).map(|key| (format!("k{key}"), "v".repeat(512))).collect();
        request
    };
    stream::iter(0..150).for_each_concurrent(50, async |at| drop(client.adopt(request(at)).await.unwrap())).await;
    assert_eq!(server.held().await.len(), 150);
}

#[tokio::test]
async fn an_adopt_can_refuse_to_drop_what_is_held() {
    let server = Server::start("--pool pods=10.0.0.0/16").await;
    server.ctl("allocate web --pool pods").ok();
    let adopt = async |blocks: &[&str]| {
        let mut request = AdoptRequest::new("web", blocks.iter().copied().map(cidr));
        request.keep_held = true;
        server.client().adopt(request).await.map(drop).map_err(|error| error.reason())
    };
    assert_eq!(adopt(&["10.0.9.0/24"]).await, Err(Reason::OwnerConflict));
    assert_eq!(adopt(&["10.0.0.0/24", "fd00::/64"]).await, Ok(()));
}

#[tokio::test]
async fn a_call_that_cannot_be_repeated_passes_a_frozen_server_by() {
    let (frozen, live) = tokio::join!(Server::start(""), Server::start(""));
    frozen.process.signal(libc::SIGSTOP);
    live.ctl(&format!("pool create pods 10.0.0.0/16 --server {},{}", frozen.url(), live.url())).ok();
    live.ctl("pool get pods").ok();
}

#[tokio::test]
async fn a_gateway_outside_the_ranges_serves_those_that_have_none() {
    let server = Server::start("").await;
    let gateway = |address: &str| {
        let adopted = server.ctl(&format!("adopt {address} {address} -o json")).json();
        adopted["blocks"][0]["gateway"].as_str().unwrap().to_owned()
    };
    let create = "pool create lan 10.0.1.0/24 10.0.2.0/24 10.0.3.0/24 10.0.4.0/24 fd01::/64 fd02::/64 --kind addresses";
    server.ctl(&format!("{create} --gateway 192.0.2.1,192.0.2.2")).fails(2, &["one for each"]);
    let created = server.ctl(&format!("{create} --gateway fe80::1,10.0.2.1,192.0.2.1,192.0.2.3,192.0.2.4"));
    assert!(created.stderr.contains("192.0.2.1 is outside") && !created.stderr.contains("fe80"), "{created:?}");
    let served = ["fd01::9", "fd02::9", "10.0.2.9", "10.0.3.9", "10.0.4.9"];
    let expected = ["fe80::1", "fe80::1", "10.0.2.1", "192.0.2.3", "192.0.2.4"];
    assert_eq!(served.map(gateway), expected);

    server.ctl("pool update lan --remove-range 10.0.1.0/24 --add-range fd03::/64").ok();
    assert_eq!(served.map(gateway), expected);
    assert_eq!(gateway("fd03::9"), "fe80::1");
    server.ctl("pool create v4 10.9.0.0/24 --kind addresses --gateway fe80::1").fails(2, &["no IPv6 range"]);
}

#[tokio::test]
async fn an_epoch_without_a_revision_is_a_precondition_and_unused_fields_get_a_warning() {
    let server = Server::start(PODS).await;
    let request = proto::AllocateRequest { owner: "a".into(), pool: "pods".into(), ..Default::default() };
    let granted = server.raw().allocate(request.clone()).await.unwrap().into_inner();
    assert_eq!(granted.warnings, [""; 0]);
    let labelled =
        proto::AllocateRequest { labels: [("k".into(), "v".into())].into(), epoch: granted.epoch, ..request };
    assert!(server.raw().allocate(labelled).await.unwrap().into_inner().warnings[0].contains("k were not stored"));

    let release = proto::ReleaseRequest { owner: "a".into(), epoch: "another".into(), ..Default::default() };
    assert_refused(server.raw().release(release).await, Code::Aborted, "REVISION_MISMATCH", &["another epoch"]);
    let watch = proto::WatchRequest { epoch: "another".into(), ..Default::default() };
    assert_refused(server.raw().watch(watch).await, Code::OutOfRange, "REVISION_UNAVAILABLE", &["another epoch"]);
    assert_eq!(server.held().await.len(), 1);
}
