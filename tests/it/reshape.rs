//! Changing the shape of a plan that is in use. The ledger's model test has the same commands at random.

use std::{collections::BTreeMap, time::SystemTime};

use cidrd::{
    AdoptRequest, AllocateRequest, ApplyPoolsRequest, Cause, CreatePoolRequest, DeletePoolRequest, EventKind, Family,
    Filter, PoolField, PoolSpec, Reason, ReleaseRequest, UpdatePoolRequest,
};
use futures::{StreamExt, TryStreamExt};

use crate::support::{CIDRCTL, Server, assert_mentions, cidr, pki::Authority, run, words};

async fn server_after(flags: &str, commands: &[&str]) -> Server {
    let server = Server::start(flags).await;
    commands.iter().for_each(|command| drop(server.ctl(command).ok()));
    server
}

/// Each pool with its parent, and then each owner with its pool.
async fn shape(server: &Server) -> String {
    let client = server.client();
    let pools = client.list_pools(None).await.unwrap().items.into_iter().map(|pool| (pool.spec.name, pool.spec.parent));
    let held = client.list_allocations(&Filter::all_spaces()).await.unwrap().items.into_iter();
    let all = pools.chain(held.map(|held| (held.owner, held.blocks[0].pool.clone())));
    Vec::from_iter(all.map(|(name, above)| above.map_or(name.clone(), |above| format!("{name}<{above}")))).join(" ")
}

fn child(name: &str, parent: &str, ranges: &[&str]) -> PoolSpec {
    let mut spec = PoolSpec::new(name, ranges.iter().map(|range| cidr(range)));
    spec.parent = Some(parent.into());
    spec
}

#[tokio::test]
async fn a_subnet_is_made_around_live_hosts_and_those_who_follow_either_pool_hear_of_it() {
    let mut server = server_after("--pool site=10.0.0.0/16", &["adopt web 10.0.7.2", "adopt far 10.0.8.2"]).await;
    let client = server.client();
    let (before, time) = (client.list_allocations(&Filter::default().pool("site")).await.unwrap(), SystemTime::now());
    let create = "pool create vlan 10.0.7.0/24 --parent site --kind addresses --gateway 10.0.7.1";
    server.ctl(create).fails(4, &["\"web\" holds 10.0.7.2/32", "absorb"]);
    server.ctl(&format!("{create} --absorb --dry-run")).ok();
    assert_eq!(shape(&server).await, "site far<site web<site");
    server.ctl(&format!("{create} --absorb")).ok();

    for pool in ["site", "vlan"] {
        let events = client.watch(Filter::default().pool(pool), Some(before.revision.clone()));
        let event = Box::pin(events.try_filter(|event| std::future::ready(event.allocation.is_some()))).next().await;
        let event = event.unwrap().unwrap();
        let pools =
            Vec::from_iter(event.allocation.iter().flat_map(|it| it.sides()).map(|it| it.blocks[0].pool.clone()));
        assert_eq!((event.kind, event.cause), (EventKind::Adopted, Some(Cause::Moved)));
        assert_eq!(pools, [Some("site".into()), Some("vlan".into())]);
    }
    server.process.kill();
    server.restart().await;
    assert_eq!(shape(&server).await, "site vlan<site far<site web<vlan");
    let client = server.client();
    let web = client.allocate(AllocateRequest::new("web").pool("site")).await.unwrap();
    assert_eq!(
        (web.blocks[0].subnet, web.revision.clone()),
        (Some(cidr("10.0.7.0/24")), before.items[1].revision.clone())
    );
    assert_mentions(server.ctl("allocate next --pool vlan").ok(), &["10.0.7.3/32"]);
    assert_mentions(server.ctl("history --owner web").ok(), &["moved", "pool: site -> vlan"]);

    let mut release = ReleaseRequest::new("web");
    release.revision = Some(web.revision);
    let later = SystemTime::now();
    assert!(client.release(release).await.unwrap().is_released());
    for (time, pool) in [(time, "site"), (later, "vlan")] {
        let then = client.lookup("default", cidr("10.0.7.2"), Some(time)).await.unwrap().items;
        assert_eq!(Vec::from_iter(then.iter().map(|held| held.blocks[0].pool.as_deref())), [Some(pool)]);
    }
}

#[tokio::test]
async fn a_level_is_inserted_grown_left_and_dissolved() {
    let setup = [
        "pool create a 10.1.0.0/16 --parent top",
        "pool create b 10.2.0.0/16 --parent top",
        "allocate in-a --pool a",
        "adopt loose 10.0.9.0/24",
    ];
    let server = server_after("--pool top=10.0.0.0/8", &setup).await;
    server.ctl("pool create eu 10.0.0.0/15 --parent top").fails(4, &["\"a\"", "absorb"]);
    server.ctl("pool create eu 10.0.0.0/15 --parent top --absorb --exclude 10.1.1.0/24,10.2.0.0/24").ok();
    assert_eq!(shape(&server).await, "a<eu b<top eu<top top in-a<a loose<eu");
    server.ctl("pool update eu --remove-range 10.0.0.0/15 --add-range 10.0.0.0/14 --absorb").ok();
    assert_eq!(shape(&server).await, "a<eu b<eu eu<top top in-a<a loose<eu");

    server.ctl("pool update b --parent a").fails(2, &["not within a range of the parent \"a\""]);
    server.ctl("pool update top --parent a").fails(2, &["a pool below it"]);
    server.ctl("pool update b --parent top").ok();
    assert_mentions(server.ctl("pool get eu").ok(), &["10.0.0.0/15,10.3.0.0/16"]);
    server.ctl("pool dissolve eu").ok();
    assert_eq!(shape(&server).await, "a<top b<top top in-a<a loose<top");
    // Both exclusions outlive the pool that had them.
    assert_mentions(server.ctl("allocate next-a --pool a").ok(), &["10.1.2.0/24"]);
    assert_mentions(server.ctl("allocate next-b --pool b").ok(), &["10.2.1.0/24"]);
    server.ctl("pool dissolve top").fails(6, &["still holds 1 block"]);
}

#[tokio::test]
async fn what_lies_partly_inside_is_refused_by_name() {
    let setup = ["pool create both 10.1.0.0/24 10.9.0.0/24 --parent top", "adopt wide 10.4.0.0/15"];
    let server = server_after("--pool top=10.0.0.0/8", &setup).await;
    server.ctl("pool create new 10.1.0.0/16 --parent top --absorb").fails(4, &["\"both\"", "partly", "10.9.0.0/24"]);
    server.ctl("pool create new 10.4.0.0/16 --parent top --absorb").fails(4, &["\"wide\"", "partly", "10.4.0.0/15"]);
    assert_eq!(shape(&server).await, "both<top top wide<top");
}

#[tokio::test]
async fn no_pause_drain_or_cooldown_ends_because_addresses_change_pools() {
    let setup = ["pool update top --cooldown 1h", "allocate gone --pool top", "release gone"];
    let server = server_after("--pool top=10.0.0.0/8", &setup).await;
    let create = "pool create new 10.0.0.0/16 --parent top --absorb";
    server.ctl(create).fails(6, &["10.0.0.0/24", "cooldown"]);
    server.ctl("pool update top --paused").ok();
    server.ctl(&format!("{create} --cooldown 2h")).fails(6, &["\"top\" is paused"]);
    server.ctl(&format!("{create} --cooldown 2h --paused")).ok();
    server.ctl("pool resume top").ok();
    server.ctl("pool dissolve new").fails(6, &["\"new\" is paused"]);

    let mut rename = ApplyPoolsRequest::default();
    rename.delete.push(DeletePoolRequest::new("default", "new"));
    rename.create.push(child("newer", "top", &["10.0.0.0/16"]).into());
    assert_eq!(server.client().apply_pools(rename).await.unwrap_err().reason(), Reason::PoolPaused);
    server.ctl("pool resume new").ok();
    server.ctl("pool dissolve new").fails(6, &["10.0.0.0/24", "cooldown"]);
    server.ctl("pool drain top").ok();
    server.ctl("pool create other 10.1.0.0/16 --parent top --absorb").fails(6, &["draining"]);
}

#[tokio::test]
async fn a_reservation_becomes_a_pool_or_stays_as_it_was() {
    let setup = [
        "pool update top --cooldown 1h",
        "allocate planned --pool top --ipv4-prefix-length 16",
        "allocate in-use --pool top --uid 1",
        "allocate cni/host/block --pool top",
        "allocate in-cluster/east/a --pool top",
        "allocate whereabouts/a --pool top",
    ];
    let server = server_after("--pool top=10.0.0.0/8", &setup).await;
    server.ctl("pool create site --from-reservation planned --ipv4-prefix-length 8").fails(2, &["does not fit"]);
    server.ctl("pool create site --from-reservation nobody").fails(3, &["holds nothing"]);
    for owner in ["in-use", "cni/host/block", "in-cluster/east/a", "whereabouts/a"] {
        server.ctl(&format!("pool create site --from-reservation {owner}")).fails(2, &[owner, "program"]);
    }
    assert_eq!(server.held_by("planned").await, "10.0.0.0/16");
    server.ctl("pool create site --from-reservation planned").ok();
    assert_eq!(
        shape(&server).await,
        "site<top top cni/host/block<top in-cluster/east/a<top in-use<top whereabouts/a<top"
    );
    assert_mentions(server.ctl("allocate first --pool site").ok(), &["10.0.0.0/24"]);
}

#[tokio::test]
async fn slices_grant_with_their_subnets_mask_and_gateway_and_never_its_reserved_addresses() {
    let setup = [
        "pool create lan 10.0.0.0/24 --kind addresses --gateway 10.0.0.1",
        "pool create low 10.0.0.0-10.0.0.4 --parent lan",
        "pool create alone 10.1.0.0/26 --kind addresses",
    ];
    let server = server_after("", &setup).await;
    let client = server.client();
    let mut granted = Vec::new();
    for (owner, pool) in [("a", "low"), ("b", "low"), ("c", "low"), ("d", "lan")] {
        let block = client.allocate(AllocateRequest::new(owner).pool(pool)).await.unwrap().blocks.remove(0);
        assert_eq!((block.subnet, block.gateway), (Some(cidr("10.0.0.0/24")), Some("10.0.0.1".parse().unwrap())));
        granted.push(block.cidr);
    }
    assert_eq!(granted, ["10.0.0.2", "10.0.0.3", "10.0.0.4", "10.0.0.5"].map(cidr));
    server.ctl("allocate e --pool low").fails(5, &[]);
    server.ctl("pool update lan --remove-gateway 10.0.0.1 --gateway 10.0.0.254").ok();
    let a = client.get_allocation("default", "a").await.unwrap().unwrap();
    assert_eq!(a.blocks[0].gateway, Some("10.0.0.254".parse().unwrap()));
    assert_mentions(server.ctl("allocate e --pool low").ok(), &["10.0.0.1/32"]);
    assert_mentions(server.ctl("pool list").ok(), &["10.0.0.0-10.0.0.4"]);

    server.ctl("pool create bad 10.0.0.64/26 --parent lan --gateway 10.0.0.65").fails(2, &["subnet's gateway"]);
    server.ctl("pool create bad 10.0.0.64/26 --parent lan --kind blocks --ipv4-prefix-length 28").fails(6, &["slice"]);
    server.ctl("pool create bad 10.2.0.5-10.2.0.9 --kind addresses").fails(2, &["FIRST-LAST"]);
    server.ctl("pool update low --no-parent").fails(2, &["mask and gateway"]);
    server.ctl("pool create wide 10.1.0.0/24 --kind addresses --absorb").fails(2, &["\"alone\"", "mask and gateway"]);
    server.ctl("pool dissolve lan").fails(6, &["still holds"]);
}

#[tokio::test]
async fn a_plan_applies_in_any_order_or_not_at_all() {
    let setup = ["pool create a 10.1.0.0/16 10.2.0.0/16 --parent top", "pool create b 10.3.0.0/16 --parent top"];
    let server = server_after("--pool top=10.0.0.0/8", &setup).await;
    let client = server.client();
    client.adopt(AdoptRequest::new("host", [cidr("10.2.0.0/24")])).await.unwrap();
    let carved = |name, parent, length| {
        let mut request = CreatePoolRequest::from(child(name, parent, &[]));
        request.carve = vec![(Family::Ipv4, length)];
        request
    };
    let mut plan = ApplyPoolsRequest::default();
    plan.create = vec![carved("leaf", "big", 20), carved("small", "top", 20), carved("big", "top", 16)];
    plan.create.push(child("fixed", "top", &["10.0.0.0/16"]).into());
    let ranges = [child("b", "top", &["10.2.0.0/16", "10.3.0.0/16"]), child("a", "top", &["10.1.0.0/16"])];
    plan.update = ranges.map(|spec| UpdatePoolRequest::new(spec, [PoolField::Ranges])).into();

    let mut mistyped = plan.clone();
    mistyped.create.push(carved("last", "leaf", 8));
    let refusal = client.apply_pools(mistyped).await.unwrap_err();
    assert_eq!((refusal.reason(), refusal.metadata("in_pool")), (Reason::PoolExhausted, Some("last")));
    let mut twice = plan.clone();
    twice.delete.push(DeletePoolRequest::new("default", "a"));
    assert_mentions(client.apply_pools(twice).await.unwrap_err(), &["\"a\"", "twice"]);
    assert_eq!(shape(&server).await, "a<top b<top top host<a");

    let mut backwards = plan.clone();
    backwards.create.reverse();
    backwards.update.reverse();
    for (client, plan) in [(client.clone().validate_only(true), backwards), (client, plan)] {
        let created = client.apply_pools(plan).await.unwrap().created.into_iter().map(|saved| saved.pool.spec);
        let created = BTreeMap::from_iter(created.map(|spec| (spec.name, spec.ranges[0])));
        let expected = ["10.4.0.0/16", "10.0.0.0/16", "10.4.0.0/20", "10.5.0.0/20"].map(cidr);
        assert_eq!(Vec::from_iter(created.into_values()), expected);
    }
    assert_eq!(shape(&server).await, "a<top b<top big<top fixed<top leaf<big small<top top host<b");
}

#[tokio::test]
async fn a_bounded_admin_reshapes_only_its_own_pools() {
    let files = Authority::new();
    let callers = "callers:
  - {name: root, token: the-token-of-the-root, role: admin}
  - {name: team, token: the-token-of-the-team, role: admin, pools: [our-*]}";
    let server = Server::start(&format!("--access-file {}", files.write("access.yaml", callers))).await;
    let ctl = |who: &str, line: &str| {
        let token = files.write(who, &format!("the-token-of-the-{who}"));
        run(&mut words(CIDRCTL, &format!("--server {} --token-file {token} {line}", server.url())), "")
    };
    for line in [
        "pool create secret-top 10.0.0.0/8",
        "pool create our-region 10.0.0.0/12 --parent secret-top",
        "pool create our-site 10.1.0.0/16 --parent our-region",
        "pool create secret-lab 10.2.0.0/16 --parent our-region",
        "allocate secret-owner --pool secret-top --ipv4-prefix-length 16",
    ] {
        ctl("root", line).ok();
    }
    for line in [
        "pool create our-all 10.0.0.0/7 --absorb",
        "pool create our-mid 10.0.0.0/14 --parent our-region --absorb",
        "pool update our-region --add-range 10.16.0.0/12 --absorb",
        "pool update our-site --no-parent",
        "pool dissolve our-region",
    ] {
        assert!(!ctl("team", line).fails(10, &[]).contains("secret"), "{line}");
    }
    ctl("team", "pool create our-new --from-reservation secret-owner").fails(10, &[]);
    ctl("team", "pool update our-site --parent secret-top").fails(10, &[]);
    ctl("team", "pool create our-mid 10.0.0.0/15 --parent our-region --absorb").ok();
    ctl("team", "pool dissolve our-mid").ok();
}

#[tokio::test]
async fn the_list_of_pools_shows_parents_filters_by_label_and_fits_80_columns() {
    let (region, site) = ("europe-west-production", "frankfurt-equinix-fr5-servers");
    let setup = [
        &*format!("pool create {region} 10.0.0.0/8 2001:db8:1000::/36"),
        &format!(
            "pool create {site} 10.1.0.0/16 10.3.0.0/16 2001:db8:1234:5600::/56 --parent {region} --label site=fra"
        ),
        "pool create lab 192.168.0.0/16",
        "pool create a 192.168.0.0/20 --parent lab --label site=lab",
    ];
    let server = server_after("", &setup).await;
    let narrow = server.ctl("pool list").ok();
    assert!(narrow.lines().all(|line| line.len() <= 80) && narrow.contains(site), "{narrow}");
    assert_mentions(server.ctl("pool list -o wide").ok(), &[&format!("{site}  {region}  10.1.0.0/16,10.3.0.0/16")]);
    assert_eq!(
        server.ctl("pool list --selector site=lab").ok(),
        "NAME  PARENT  RANGES          BLOCK  HELD  FREE  FULL  STATE\n\
         a     lab     192.168.0.0/20  /24    0     16    0%    open\n"
    );
    assert_eq!(server.ctl("pool list --selector site -o csv").ok().lines().count(), 4);
}

#[tokio::test]
async fn an_address_that_a_slice_excluded_is_granted_once_the_exclusion_goes() {
    let commands = [
        "pool create lan 10.0.0.0/24 --kind addresses",
        "pool create slice 10.0.0.4/30 --parent lan --exclude 10.0.0.7",
        "pool update slice --remove-exclusion 10.0.0.7",
    ];
    let server = server_after("", &commands).await;
    assert_mentions(server.ctl("free --pool slice").ok(), &["10.0.0.4/30"]);
}

#[tokio::test]
async fn a_slice_shrinks_grows_and_drains_by_any_first_and_last() {
    let setup = [
        "pool create lan 10.0.0.0/24 --kind addresses",
        "pool create web 10.0.0.100-10.0.0.139 --parent lan",
        "adopt host 10.0.0.129",
    ];
    let server = server_after("", &setup).await;
    for (command, ranges) in [
        ("update web --remove-range 10.0.0.130-10.0.0.139", "10.0.0.100-10.0.0.129  "),
        ("update web --add-range 10.0.0.120-10.0.0.149", "10.0.0.100-10.0.0.149  "),
        ("drain web 10.0.0.141-10.0.0.149", "10.0.0.100-10.0.0.140,10.0.0.141-10.0.0.149 (draining)"),
        ("update web --remove-range 10.0.0.147-10.0.0.149", "10.0.0.141-10.0.0.146 (draining)"),
        ("reopen web 10.0.0.141-10.0.0.142", "10.0.0.100-10.0.0.142,10.0.0.143-10.0.0.146 (draining)"),
        ("reopen web 10.0.0.143-10.0.0.146", "10.0.0.100-10.0.0.146  "),
    ] {
        assert_mentions(server.ctl(&format!("pool {command}")).ok(), &[ranges]);
    }
    assert_mentions(server.ctl("plan").ok(), &["10.0.0.100-10.0.0.146"]);
    server.ctl("pool update web --remove-range 10.0.0.140-10.0.0.150").fails(3, &["10.0.0.140-10.0.0.150", "wholly"]);
    server.ctl("pool update web --remove-range 10.0.0.125-10.0.0.146").fails(6, &["\"host\" holds"]);
    for command in ["update lan --remove-range", "drain lan"] {
        server.ctl(&format!("pool {command} 10.0.0.200-10.0.0.255")).fails(2, &["FIRST-LAST"]);
    }

    server.ctl("adopt planned 10.0.0.16/28").ok();
    server.ctl("pool create db --from-reservation planned").ok();
    assert_mentions(server.ctl("allocate db-1 --pool db").ok(), &["10.0.0.16/32"]);
}
