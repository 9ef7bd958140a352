//! `plan` prints a file that rebuilds the same plan.

use std::time::Duration;

use cidrd::{
    AdoptRequest, Cidr, Client, CreatePoolRequest, Family, Filter, Labels, Management, PoolField, PoolKind, PoolSpec,
    Span, Strategy, UpdatePoolRequest,
};
use fastrand::Rng;

use super::{apply, pools};
use crate::support::{Server, cidr};

/// What YAML could take for something else.
const TEXTS: &[&str] = &[
    "",
    "no",
    "null",
    "~",
    "010",
    "1e3",
    "0x1F",
    "1.10",
    "12:30",
    "a: b",
    "a #b",
    "- a",
    "*a",
    "&a",
    "<<",
    "---",
    "{a}",
    " a ",
    "'",
    "\"\\",
    "a\nb\n",
    "\n a",
    "a\tb",
    "Zürich",
    "2026-01-01",
];

fn text(random: &mut Rng) -> String {
    random.choice(TEXTS).unwrap().to_string()
}

fn labels(random: &mut Rng) -> Labels {
    (0..random.u8(..3)).map(|_| (*random.choice(&["y", "1", "null", "example.com/a"]).unwrap(), text(random))).collect()
}

fn nth_address(range: Cidr, offset: u128) -> Cidr {
    Cidr::from_bits(range.family(), range.first_bits() + offset, range.family().width())
}

/// Builds a random tree call by call, as people do by hand.
async fn build(client: &Client, space: &str, random: &mut Rng) {
    let mut top = PoolSpec::new("top", [cidr("fd00::/32"), cidr("10.0.0.0/8")]);
    top.space = space.into();
    let mut made = vec![client.create_pool(top).await.unwrap().pool.spec];
    for at in 0..10 {
        let is_roomy = |spec: &&PoolSpec| spec.kind == PoolKind::Blocks && spec.ranges[1].prefix_length() < 20;
        let parent = *random.choice(&Vec::from_iter(made.iter().filter(is_roomy))).unwrap();
        let mut request = CreatePoolRequest::from(PoolSpec::new(format!("{at:02}"), []));
        (request.spec.space, request.spec.parent) = (space.into(), Some(parent.name.clone()));
        request.spec.kind = *random.choice(PoolKind::ALL).unwrap();
        request.carve = Vec::from_iter(parent.ranges.iter().map(|range| (range.family(), range.prefix_length() + 4)));
        made.push(client.create_pool(request).await.unwrap().pool.spec);
    }
    for subnet in made.clone().into_iter().filter(|spec| spec.kind == PoolKind::Addresses) {
        let [first, last] =
            [2..50, 50..200].map(|at| nth_address(*random.choice(&subnet.ranges[1..]).unwrap(), random.u128(at)));
        let span = Span::new(first.address(), last.address()).unwrap();
        let mut slice = PoolSpec::new(format!("{}-slice", subnet.name), span.cidrs());
        (slice.space, slice.kind, slice.parent) = (subnet.space, subnet.kind, Some(subnet.name));
        made.push(client.create_pool(slice).await.unwrap().pool.spec);
    }
    for (at, mut spec) in made.into_iter().enumerate() {
        let range = *random.choice(&spec.ranges).unwrap();
        if spec.kind == PoolKind::Blocks {
            spec.set_prefix_length(Family::Ipv4, random.u8(24..=32));
            spec.set_prefix_length(Family::Ipv6, *random.choice(&[64, 80, 128]).unwrap());
        } else if spec.ranges[0].family() == Family::Ipv6 {
            spec.gateways = vec![nth_address(range, 1).address()];
        }
        let excluded = Span::new(range.address(), nth_address(range, random.u128(..9)).address()).unwrap();
        spec.exclusions.extend(random.bool().then_some(excluded));
        spec.draining_ranges.extend(random.bool().then_some(range));
        (spec.draining, spec.paused, spec.auto_select) = (random.bool(), random.bool(), random.bool());
        (spec.strategy, spec.priority) = (*random.choice(Strategy::ALL).unwrap(), random.i32(-1..2) * i32::MAX);
        spec.cooldown = Duration::from_millis(random.u64(..2) * random.u64(..1 << 37));
        spec.selector = random.choice(["", "!spot", "rack in (a,b),x=1"]).unwrap().parse().unwrap();
        (spec.labels, spec.description) = (labels(random), text(random));

        let mut reservation =
            AdoptRequest::new(format!("{at}{}", text(random).escape_debug()), [range.last_address().into()]);
        (reservation.labels, reservation.description) = (labels(random), text(random));
        reservation.refuse_overlap = true;
        if client.lookup(space, reservation.blocks[0], None).await.unwrap().items.is_empty() && random.bool() {
            client.adopt(reservation.space(space).label("cidrd.io/plan", "")).await.unwrap();
        }
        client.update_pool(UpdatePoolRequest::new(spec, PoolField::ALL.iter().copied())).await.unwrap();
    }
}

/// All that a plan is, read without `plan`.
async fn state(server: &Server) -> (Vec<PoolSpec>, Vec<String>) {
    let pools = server.client().list_pools(None).await.unwrap().items;
    let held = server.client().list_allocations(&Filter::all_spaces()).await.unwrap().items;
    let held = held.into_iter().map(|it| format!("{:?}", (it.space, it.owner, it.blocks, it.labels, it.description)));
    (pools.into_iter().map(|pool| pool.spec).collect(), held.collect())
}

#[tokio::test]
async fn plan_rebuilds_any_plan_on_an_empty_server_in_any_order() {
    let (original, copy, shuffled) = tokio::join!(Server::start(""), Server::start(""), Server::start(""));
    let mut random = Rng::with_seed(15);
    for space in ["default", "no", "1", "a", "b", "c"] {
        build(&original.client(), space, &mut random).await;
    }
    let (mut specs, reservations) = state(&original).await;
    assert!(specs.iter().any(|spec| spec.paused) && reservations.len() > 10);
    specs.iter_mut().for_each(|spec| spec.paused = false);

    let (plan, mut json) = (original.ctl("plan").ok(), original.ctl("plan -o json").json());
    for list in ["pools", "reservations"] {
        random.shuffle(json[list].as_array_mut().unwrap());
    }
    for (server, file) in [(&copy, &plan), (&shuffled, &json.to_string())] {
        apply(server, "", file).ok();
        let rebuilt = state(server).await;
        assert_eq!((rebuilt.0.len(), &rebuilt.1), (specs.len(), &reservations));
        rebuilt.0.iter().zip(&specs).for_each(|(rebuilt, spec)| assert_eq!(rebuilt, spec));
        assert_eq!(server.ctl("plan").ok(), plan);
    }
    for server in [&original, &copy] {
        assert_eq!(server.ctl_with("diff -f -", &plan).ok(), "");
    }
}

#[tokio::test]
async fn plan_has_no_pause_no_grant_and_no_pool_of_a_host() {
    let server = Server::start("--pool pods=10.0.0.0/16").await;
    server.ctl("allocate web --pool pods").ok();
    server.ctl("pool update pods --paused").ok();
    server.ctl("pool create lab 10.0.0.0/16 --space blue").ok();
    let mut host = PoolSpec::new("host", [cidr("fd00::/60")]);
    host.labels.insert("cidrd.io/host-prefix", "fd00::/60");
    host.management = Some(Management::by("east"));
    server.client().create_pool(host).await.unwrap();

    let plan = server.ctl("plan --space default").ok();
    assert_eq!(plan, "pools:\n- name: pods\n  ranges:\n  - 10.0.0.0/16\n");
    assert_eq!(apply(&server, "", &plan).ok(), "pool pods unchanged\n");
    server.ctl("allocate db --pool pods").fails(6, &["paused"]);

    // Each pool goes back to its own space, whichever one the shell is set to.
    let copy = Server::start("").await;
    apply(&copy, "--space blue", &server.ctl("plan -A --space blue").ok()).ok();
    assert_eq!(pools(&copy).await, ["lab 10.0.0.0/16", "pods 10.0.0.0/16"]);
}
