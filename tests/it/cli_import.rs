//! Bringing in a plan from NetBox or phpIPAM. The files have the shape of those programs' exports.

use std::collections::BTreeMap;

use cidrd::{Cidr, PoolSpec};
use serde_json::json;

use crate::{
    support::{Server, assert_mentions, blocks, manual::examples},
    task_pages::shell,
};

const NETBOX: &str = "adopt -f - --from netbox";
const RESUME: &str = "pool resume --all --all-spaces";

const PREFIXES: &str = "\
Prefix,Status,Children,VRF,Utilization,Tenant,Scope,VLAN,Role,Description,ID,Prefix (Flat),Marked Utilized,Last updated\r
10.1.1.0/24,Active,0,Global,2.75%,\"Shop, Inc.\",Zürich 1,servers (30),,Servers,3,10.1.1.0/24,False,2026-03-01T10:00:00+00:00\r
10.0.0.0/8,Container,4,Global,0.39%,,,,,Company,1,10.0.0.0/8,False,2026-03-01T10:00:00+00:00\r
10.1.12.0/31,Active,0,Global,50.0%,,,,,,4,10.1.12.0/31,False,2026-03-01T10:00:00+00:00\r
2001:db8:1::/64,Active,0,Global,5.4e-18%,,,,,,7,2001:db8:1::/64,False,2026-03-01T10:00:00+00:00\r
10.1.13.0/28,Container,0,Global,0.0%,,,,,,5,10.1.13.0/28,False,2026-03-01T10:00:00+00:00\r
10.1.1.0/24,Active,0,R&amp;D (65000:1),0.39%,,,,,,6,10.1.1.0/24,False,2026-03-01T10:00:00+00:00\r
10.1.0.0/16,Container,3,Global,1.99%,,,,,,2,10.1.0.0/16,False,2026-03-01T10:00:00+00:00\r
";

const ADDRESSES: &str = "\
IP Address,VRF,Status,Role,Assigned,DNS name,Description,ID,Owner,Interface,Parent\r
10.1.1.1/24,Global,Active,,1,,,1,,Vlan30,sw1\r
10.1.12.0/31,Global,Active,,2,,,2,,Ethernet1/1,sw1\r
10.1.1.2/24,Global,Active,,,web.example.com,Shop,3,Network team,,\r
2001:db8:1::2/64,Global,Active,,,web.example.com,Shop,4,Network team,,\r
10.1.1.2/24,R&amp;D (65000:1),Active,,,web.example.com,,5,,,\r
10.1.1.3/24,Global,Active,,1,,,6,,eth0,vm1\r
10.1.1.4/24,Global,Active,,1,,,7,,eth0,vm1\r
10.1.1.5/24,Global,Reserved,,,,spare,8,Network team,,\r
";

const RANGES: &str = "\
Start address,End address,Size,VRF,Status,Role,Tenant,Description\r
10.1.1.6/24,10.1.1.199/24,194,Global,Active,,,DHCP\r
";

async fn specs(server: &Server) -> Vec<PoolSpec> {
    server.client().list_pools(None).await.unwrap().items.into_iter().map(|pool| pool.spec).collect()
}

/// Each pool, as `SPACE NAME KIND PARENT`.
async fn pools(server: &Server) -> Vec<String> {
    let line = |it: PoolSpec| format!("{} {} {} {}", it.space, it.name, it.kind, it.parent.unwrap_or("-".into()));
    specs(server).await.into_iter().map(line).collect()
}

/// Each allocation, as `SPACE OWNER BLOCKS POOL`.
async fn allocations(server: &Server) -> Vec<String> {
    let list = server.client().list_allocations(&cidrd::Filter::all_spaces()).await.unwrap().items;
    let pool = |it: &cidrd::Allocation| it.blocks[0].pool.clone().unwrap_or("-".into());
    list.iter().map(|it| format!("{} {} {} {}", it.space, it.owner, blocks(it), pool(it))).collect()
}

fn revision(server: &Server) -> serde_json::Value {
    server.ctl("list -o json").json()["revision"].take()
}

#[tokio::test]
async fn the_page_on_netbox_prints_what_it_shows() {
    let server = Server::start("").await;
    shell(&server).follow(&examples("netbox.md", "NetBox and phpIPAM", "")).await;
}

#[tokio::test]
async fn netbox_files_give_one_plan_in_any_order_and_a_second_run_changes_nothing() {
    let mut plans = Vec::new();
    for order in [[0, 1, 2], [0, 2, 1], [1, 0, 2], [1, 2, 0], [2, 0, 1], [2, 1, 0]] {
        let (server, files) = (Server::start("").await, order.map(|at| [PREFIXES, ADDRESSES, RANGES][at]));
        files.iter().for_each(|file| drop(server.ctl_with(NETBOX, file).ok()));
        assert_eq!(
            pools(&server).await,
            [
                "R-D 10.1.1.0-24 addresses -",
                "default 10.0.0.0-8 blocks -",
                "default 10.1.0.0-16 blocks 10.0.0.0-8",
                "default 10.1.1.0-24 addresses 10.1.0.0-16",
                "default 10.1.12.0-31 addresses 10.1.0.0-16",
                "default 10.1.13.0-28 blocks 10.1.0.0-16",
                "default 2001-db8-1-64 addresses -",
            ]
        );
        assert_eq!(
            allocations(&server).await,
            [
                "R-D web.example.com 10.1.1.2/32 10.1.1.0-24",
                "default sw1/Ethernet1/1 10.1.12.0/32 10.1.12.0-31",
                "default sw1/Vlan30 10.1.1.1/32 10.1.1.0-24",
                "default unnamed/10.1.1.5 10.1.1.5/32 10.1.1.0-24",
                "default vm1/10.1.1.3 10.1.1.3/32 10.1.1.0-24",
                "default vm1/10.1.1.4 10.1.1.4/32 10.1.1.0-24",
                "default web.example.com 10.1.1.2/32,2001:db8:1::2/128 10.1.1.0-24",
            ]
        );
        plans.push(specs(&server).await);

        server.ctl("allocate new --pool 10.1.1.0-24").fails(6, &["paused"]);
        server.ctl(RESUME).ok();
        assert_mentions(server.ctl("allocate new --pool 10.1.1.0-24").ok(), &["10.1.1.200/32"]);
        let before = revision(&server);
        files.iter().for_each(|file| assert_mentions(server.ctl_with(NETBOX, file).ok(), &[": 0 added, 0 changed"]));
        assert_eq!(revision(&server), before);
    }
    assert!(plans.iter().all(|plan| *plan == plans[0]));
}

#[tokio::test]
async fn other_columns_are_labels_which_a_later_export_updates() {
    let server = Server::start("").await;
    assert_mentions(
        server.ctl_with(&format!("{NETBOX} --dry-run"), PREFIXES).ok(),
        &["row 2: pool 10.1.1.0-24", "7 added"],
    );
    assert_mentions(
        server.ctl_with(&format!("{NETBOX} --dry-run"), ADDRESSES).ok(),
        &["row 2: sw1/Vlan30 holds 10.1.1.1/32"],
    );
    assert_eq!(revision(&server), "0");

    server.ctl_with(NETBOX, PREFIXES).ok();
    server.ctl_with(NETBOX, ADDRESSES).ok();
    let web = server.ctl("get web.example.com -o json").json();
    let labels = json!({"cidrd.io/imported-from": "netbox", "dns-name": "web.example.com", "id": "3", "ipv6-id": "4",
        "owner": "Network team", "status": "Active"});
    assert_eq!((&web["labels"], &web["description"]), (&labels, &json!("Shop")));

    let later = PREFIXES.replace("2.75%", "3%").replace(",Servers,", &format!(",{},", "é".repeat(600)));
    let ran = server.ctl_with(&format!("{NETBOX} -o json"), later);
    assert_mentions(&ran.stderr, &["row 2: only the first 1024 bytes of the column description"]);
    let summary = json!({"contents": "prefixes", "added": 0, "changed": 1, "unchanged": 6, "leftOut": 0, "spaces": ["R-D", "default"]});
    assert_eq!(ran.json(), summary);
    let servers = server.client().get_pool("default", "10.1.1.0-24").await.unwrap().unwrap().spec;
    assert_eq!((servers.description, servers.labels.get("tenant")), ("é".repeat(512), Some("Shop, Inc.")));
}

#[tokio::test]
async fn an_imported_address_keeps_its_owner_and_any_other_holder_is_a_conflict() {
    let server = Server::start("").await;
    server.ctl("adopt db 10.0.0.9").ok();
    server.ctl("adopt granted 10.0.0.5").ok();
    server.ctl("adopt same 10.0.0.6").ok();
    server.ctl_with(NETBOX, "address,dns_name\n10.0.0.1/24,web\n10.0.0.2/24,old\nfd00::2/64,old\n").ok();
    let later = "address,dns_name\n10.0.0.1/24,web\n10.0.0.3/24,web\n10.0.0.2/24,new\n10.0.0.4/24,db\n10.0.0.4/24,db2\n\
        10.0.0.5/24,printer\n10.0.0.6/24,same\n";
    server.ctl_with(&format!("{NETBOX} --refuse-overlap"), later).fails(2, &["row 7", "\"granted\" holds"]);
    let ran = server.ctl_with(NETBOX, later);
    assert_mentions(
        &ran.stderr,
        &[
            "no column VRF",
            "row 4: 10.0.0.2 stays with \"old\"",
            "row 6: left out, since row 5",
            "row 7: \"printer\" overlaps",
        ],
    );
    assert_mentions(ran.ok(), &["3 added, 2 changed, 1 unchanged, 1 left out"]);
    let expected = [
        ("db", "10.0.0.9/32"),
        ("db/10.0.0.4", "10.0.0.4/32"),
        ("granted", "10.0.0.5/32"),
        ("old", "10.0.0.2/32,fd00::2/128"),
        ("printer", "10.0.0.5/32"),
        ("same", "10.0.0.6/32"),
        ("web", "10.0.0.1/32"),
        ("web/10.0.0.3", "10.0.0.3/32"),
    ];
    assert_eq!(server.held().await, BTreeMap::from(expected.map(|(owner, blocks)| (owner.into(), blocks.into()))));
    assert_mentions(server.ctl_with(NETBOX, later).ok(), &["0 added, 0 changed, 6 unchanged"]);
}

#[tokio::test]
async fn a_prefix_that_netbox_would_not_grant_from_grants_nothing() {
    let server = Server::start("").await;
    let file = "Prefix,Status,VRF,Utilization\n10.0.1.0/24,Deprecated,,0.0%\n10.0.2.0/24,Active,,100%\n10.0.3.0/24,Active,,100.0%\n\
        10.0.4.0/24,Veraltet,,0.0%\n10.0.3.0/24,Active,,0.0%\n10.0.8.0/22,Active,,0.0%\n10.0.8.0/24,Active,,0.0%\n";
    assert_mentions(
        server.ctl_with(NETBOX, file).stderr,
        &[
            "rows 2-3: made a draining pool",
            "row 5: the status \"veraltet\"",
            "row 6: left out, since row 4",
            "row 8: made a slice",
        ],
    );
    server.ctl_with(NETBOX, "prefix,mark_utilized\n10.0.5.0/24,true\n10.0.5.0/25,false\n").ok();
    server.ctl(RESUME).ok();
    for pool in ["10.0.1.0-24", "10.0.2.0-24", "10.0.5.0-24"] {
        server.ctl(&format!("allocate a --pool {pool}")).fails(6, &["draining"]);
    }
    server.ctl("allocate a --pool 10.0.3.0-24").ok();
    assert_eq!(server.ctl("allocate b --pool 10.0.8.0-24 -o json").json()["blocks"][0]["subnetPrefixLength"], 22);
}

#[tokio::test]
async fn prefixes_fit_around_and_inside_the_pools_that_are_there() {
    let server = Server::start("--pool pods=10.32.0.0/12 --pool dual=172.16.0.0/16,fd00::/48").await;
    server.ctl("pool create office 192.168.0.0/23 --kind addresses").ok();
    server.ctl("allocate node --pool pods").ok();
    let header = "prefix,status,vrf\n";
    server
        .ctl_with(NETBOX, format!("{header}10.32.0.0/25,active,\n10.9.0.0/16,active,\n"))
        .fails(4, &["row 2", "node"]);
    assert_eq!(specs(&server).await.len(), 3);

    let file = "10.0.0.0/8,container,\n10.32.0.0/11,container,\n10.32.0.0/12,active,\n172.16.0.0/12,container,\n192.168.1.0/24,active,\n";
    assert_mentions(
        server.ctl_with(NETBOX, format!("{header}{file}")).stderr,
        &[
            "row 4: left out, since the pool pods",
            "row 5: left out, since 172.16.0.0/12 would hold only part of the pool dual",
            "row 6: made a slice",
        ],
    );
    assert_eq!(
        pools(&server).await,
        [
            "default 10.0.0.0-8 blocks -",
            "default 10.32.0.0-11 blocks 10.0.0.0-8",
            "default 192.168.1.0-24 addresses office",
            "default dual blocks -",
            "default office addresses -",
            "default pods blocks 10.32.0.0-11",
        ]
    );
    assert_mentions(server.ctl("allocate next --pool pods").ok(), &["10.32.1.0/24"]);
}

#[tokio::test]
async fn a_range_that_comes_before_its_prefix_does_not_decide_what_the_prefix_becomes() {
    let ranges =
        "start_address,end_address\n10.0.2.1/23,10.0.2.200/23\n10.0.9.1/24,10.0.9.9/24\n10.0.7.1/24,10.0.7.9/24\n";
    let prefixes = "prefix,status\n10.0.2.0/23,active\n10.0.2.0/24,active\n10.0.9.0/24,deprecated\n";
    let mut plans = Vec::new();
    for files in [[ranges, prefixes], [prefixes, ranges]] {
        let server = Server::start("").await;
        files.iter().for_each(|file| drop(server.ctl_with(NETBOX, file).ok()));
        plans.push(specs(&server).await);
        server.ctl(RESUME).ok();
        assert_mentions(server.ctl("allocate a --pool 10.0.2.0-24").ok(), &["10.0.2.201/32"]);
        server.ctl("allocate b --pool ranges-10.0.7.0-24").fails(6, &["draining"]);
        server.ctl("pool reopen ranges-10.0.7.0-24").ok();
        assert_mentions(
            server.ctl_with(NETBOX, "prefix\n10.0.7.0/24\n").stderr,
            &["stays the pool of blocks ranges-10.0.7.0-24"],
        );
    }
    // A range is excluded in the innermost pool that is there, which gives the same free space.
    plans.iter_mut().flatten().filter(|it| it.name.starts_with("10.0.2.")).for_each(|it| it.exclusions.clear());
    assert_eq!(plans[0], plans[1]);
}

#[tokio::test]
async fn a_vrf_keeps_its_space_from_file_to_file_and_never_shares_one_unasked() {
    let server = Server::start("").await;
    let file =
        "Prefix,VRF\n10.0.0.0/24,blue (65000:1)\n10.0.0.0/24,blue (65000:2)\n10.0.0.0/24,default\n10.0.0.0/24,東京\n";
    let problems =
        ["row 3: the VRF \"blue (65000:2)\" would share", "row 4: the VRF \"default\"", "row 5: the VRF \"東京\""];
    server.ctl_with(NETBOX, file).fails(2, &problems);
    let chosen = "--vrf 'blue (65000:2)=navy' --vrf default=main --vrf 東京=tokyo --vrf gren=green";
    assert_mentions(server.ctl_with(&format!("{NETBOX} {chosen}"), file).stderr, &["\"gren\", which no row has"]);

    server.ctl_with(NETBOX, "address,vrf\n10.0.0.1/24,blue\n").fails(2, &["several VRFs have the name"]);
    server.ctl_with(NETBOX, "address,vrf,device\n10.0.0.1/24,blue (65000:2),a\n10.0.0.1/24,東京,b\n").ok();
    assert_eq!(allocations(&server).await, ["navy a 10.0.0.1/32 10.0.0.0-24", "tokyo b 10.0.0.1/32 10.0.0.0-24"]);
}

#[tokio::test]
async fn one_bad_row_stops_the_file_and_each_is_named() {
    let server = Server::start("").await;
    for (file, parts) in [
        (
            "prefix,mark_utilized\n10.0.0.0/24,\n10.0.1.1/24,\n10.0.2.0,\n,true\n10.0.3.0/24,perhaps\n",
            &["row 3: ", "row 4: ", "row 5: the prefix is empty", "row 6: the column mark-utilized"][..],
        ),
        ("address,dns_name\n10.0.0.1/24,a\n10.0.0.256/24,b\n10.0.0.3/24,\"c\td\"\n", &["row 3: ", "row 4: owner"]),
        ("start_address,end_address\n10.0.0.9/24,10.0.0.1/24\n10.0.0.1/24,\n", &["row 2: ", "row 3: the end address"]),
        ("Aggregate,RIR\n10.0.0.0/8,RFC 1918\n", &["found no header", "in English"]),
    ] {
        server.ctl_with(NETBOX, file).fails(2, parts);
    }
    let too_deep = String::from_iter((8..30).map(|length| format!("10.0.0.0/{length}\n")));
    server.ctl_with(NETBOX, format!("prefix\n{too_deep}")).fails(2, &["nothing was changed", "levels"]);
    assert_eq!(revision(&server), "0");
}

#[tokio::test]
async fn shuffled_prefixes_in_several_files_each_get_the_nearest_parent() {
    let (server, mut random) = (Server::start("").await, fastrand::Rng::with_seed(15));
    let draw = |_| {
        Cidr::around(std::net::Ipv4Addr::from(0x0a00_0000 | random.u32(..1 << 16)).into(), random.u8(16..26)).unwrap()
    };
    let mut prefixes = Vec::from_iter(std::collections::BTreeSet::from_iter((0..400).map(draw)));
    random.shuffle(&mut prefixes);
    for file in prefixes.chunks(70) {
        let rows = String::from_iter(file.iter().map(|cidr| format!("{cidr},container\n")));
        server.ctl_with(NETBOX, format!("prefix,status\n{rows}")).ok();
    }
    let specs = specs(&server).await;
    assert_eq!(specs.len(), prefixes.len());
    for spec in &specs {
        let around = specs.iter().filter(|other| other.name != spec.name && other.ranges[0].contains(spec.ranges[0]));
        assert_eq!(spec.parent.as_ref(), around.max_by_key(|it| it.ranges[0].prefix_length()).map(|it| &it.name));
    }
}

#[tokio::test]
async fn prefixes_past_one_request_go_in_parts_and_their_dry_run_passes() {
    let (server, comment) = (Server::start("").await, format!(",{}", "x".repeat(500)).repeat(60));
    let header = String::from_iter((0..60).map(|at| format!(",c{at}")));
    let rows = String::from_iter((0..600).map(|at| format!("10.{}.{}.0/24{comment}\n", at / 256, at % 256)));
    let file = format!("prefix{header}\n{rows}10.0.0.0/8\n10.1.0.0/16\n");
    let ran = server.ctl_with(NETBOX, file);
    assert_mentions(&ran.stderr, &["works in"]);
    assert_mentions(ran.ok(), &["602 added"]);
    assert_eq!(
        server.client().get_pool("default", "10.1.255.0-24").await.unwrap().unwrap().spec.parent.unwrap(),
        "10.1.0.0-16"
    );
}

#[tokio::test]
async fn phpipam_gives_subnets_from_a_workbook_and_addresses_with_their_gateway() {
    let (server, line) = (Server::start("").await, "adopt -f - --from phpipam");
    let ran = server.ctl_with(line, include_bytes!("../fixtures/phpipam-subnets.xls"));
    assert_mentions(&ran.stderr, &["left out: \"Sections\"", "row 2: left out, since a folder"]);
    assert_mentions(ran.ok(), &["3 added, 0 changed, 0 unchanged, 1 left out"]);
    server.ctl_with(line, "section,subnet,mask,vrf\nOffices,10.8.2.0,255.255.254.0,\n").ok();
    assert_eq!(
        pools(&server).await,
        [
            "default 10.8.0.0-16 blocks -",
            "default 10.8.1.0-24 addresses 10.8.0.0-16",
            "default 10.8.2.0-23 addresses 10.8.0.0-16",
            "guests 10.8.1.0-24 addresses -",
        ]
    );
    let addresses = "Section,IP Address,Hostname,Description,VRF,Subnet,MAC,Owner,Device,Note,Tag,Gateway\n\
        Offices,10.8.1.1,gw,,default,10.8.1.0/24,,,,,,Yes\nOffices,10.8.1.2,,,default,10.8.1.0/24,,Ann,sw1,,,Yes\n";
    assert_mentions(server.ctl_with(line, addresses).stderr, &["row 3: held, but not made a gateway"]);
    let one_subnet = "Printers\n10.8.1.0/24\nvlan: 30\n\nip address,tag,description,hostname\n10.8.1.3,Used,,printer\n";
    server.ctl_with(line, one_subnet).ok();
    assert_eq!(Vec::from_iter(server.held().await.into_keys()), ["gw", "printer", "sw1"]);
    server.ctl(RESUME).ok();
    let granted = &server.ctl("allocate new --pool 10.8.1.0-24 -o json").json()["blocks"][0];
    assert_eq!((&granted["cidr"], &granted["gateway"]), (&json!("10.8.1.4/32"), &json!("10.8.1.1")));
}

#[tokio::test]
async fn a_global_container_never_grants_a_prefix_of_a_vrf() {
    let global = "172.16.0.0/22,Container,Global\n172.16.1.0/25,Active,Global\n";
    let (vrf, both) = ("172.16.0.0/24,Active,prod\n172.16.1.0/24,Active,prod\n", "172.16.0.0/22,Container,lab\n");
    for files in
        [vec![format!("{global}{vrf}{both}")], vec![global.into(), vrf.into()], vec![vrf.into(), global.into()]]
    {
        let server = Server::start("").await;
        let import = |rows: &String| server.ctl_with(NETBOX, format!("Prefix,Status,VRF\n{rows}")).stderr;
        assert_mentions(String::from_iter(files.iter().map(import)), &["Global container 172.16.0.0-22 excludes"]);
        server.ctl(RESUME).ok();
        let before = revision(&server);
        files.iter().for_each(|file| drop(import(file)));
        assert_eq!(revision(&server), before);
        assert_mentions(server.ctl("allocate a --pool 172.16.0.0-22 --ipv4-prefix-length 25").ok(), &["172.16.2.0/25"]);
        assert_mentions(server.ctl("allocate b --pool 172.16.1.0-25").ok(), &["172.16.1.1/32"]);
    }
}

#[tokio::test]
async fn the_addresses_and_the_prefixes_of_a_vrf_never_part_unasked() {
    let (address, prefix) = ("address,vrf\n10.0.0.1/24,Lab net\n", "prefix,vrf\n10.0.0.0/24,Lab net\n");
    let server = Server::start("").await;
    server.ctl_with(&format!("{NETBOX} --vrf 'Lab net=lab'"), address).ok();
    server.ctl_with(&format!("{NETBOX} --vrf 'Lab net=other'"), prefix).fails(2, &["in the space lab, not other"]);
    server.ctl_with(NETBOX, prefix).ok();
    assert_eq!(allocations(&server).await, ["lab unnamed/10.0.0.1 10.0.0.1/32 10.0.0.0-24"]);
    server.ctl_with(&format!("{NETBOX} --vrf 'Lab net=other' --second-space"), prefix).ok();
    server.ctl_with(NETBOX, address).fails(2, &["is in the spaces lab, other"]);

    let (address, prefix) = (address.replace("Lab net", "Global"), prefix.replace("Lab net", "Global"));
    server.ctl_with(&format!("{NETBOX} --space corp"), address).ok();
    server.ctl_with(NETBOX, &prefix).fails(2, &["rows with no VRF in the space corp, not default"]);
    server.ctl_with(&format!("{NETBOX} --space crop"), &prefix).fails(2, &["in the space corp, not crop"]);
    server.ctl_with(&format!("{NETBOX} --space corp"), &prefix).ok();
}

#[tokio::test]
async fn each_section_of_phpipam_can_have_a_space_and_keeps_it() {
    let (server, line) = (Server::start("").await, "adopt -f - --from phpipam");
    for (section, space) in [("A", "a"), ("B", "b"), ("C", "default")] {
        server.ctl_with(&format!("{line} --space {space}"), format!("Section,Subnet\n{section},10.0.0.0/24\n")).ok();
    }
    server.ctl_with(line, "Section,IP Address\nB,10.0.0.1\n").fails(2, &["the section \"B\" in the space b"]);
    server.ctl_with(&format!("{line} --space b"), "IP Address\n10.0.0.1\n").ok();
    assert_eq!(allocations(&server).await, ["b unnamed/10.0.0.1 10.0.0.1/32 10.0.0.0-24"]);
}

#[tokio::test]
async fn an_address_that_will_expire_gets_a_warning_each_time() {
    let server = Server::start("").await;
    server.ctl("adopt db 10.0.0.1 --ttl 1h").ok();
    let export = (NETBOX, "address,dns_name\n10.0.0.1/24,db\n");
    for (line, file) in [export, export, ("adopt -f -", "owner,cidr\ndb,10.0.0.1\n")] {
        assert_mentions(server.ctl_with(line, file).stderr, &["row 2: its owner has an expiry", "--no-ttl"]);
    }
}

#[tokio::test]
async fn the_mark_of_a_utilized_prefix_survives_a_spreadsheet() {
    let server = Server::start("").await;
    let file = "Prefix;Utilization\n10.0.1.0/24;1\n10.0.2.0/24;100.00%\n10.0.3.0/24;100,00 %\n10.0.4.0/24;1%\n10.0.5.0/24;0.5\n";
    assert_mentions(server.ctl_with(NETBOX, file).stderr, &["rows 2-4: 100% counts as marked", "no column Status"]);
    assert_eq!(Vec::from_iter(specs(&server).await.iter().map(|it| it.draining)), [true, true, true, false, false]);
}

#[tokio::test]
async fn a_prefix_takes_over_every_placeholder_inside_it() {
    let server = Server::start("").await;
    for ranges in ["10.0.0.10/32,10.0.0.20/32\n10.0.1.1/32,10.0.1.9/32", "10.0.0.1/26,10.0.0.40/26"] {
        server.ctl_with(NETBOX, format!("start_address,end_address\n{ranges}\n")).ok();
    }
    server.ctl_with(NETBOX, "address\n10.0.0.41/24\n").ok();
    server.ctl(RESUME).ok();
    server.ctl_with(NETBOX, "prefix,status\n10.0.0.0/24,active\n10.0.0.0/16,container\n").ok();
    assert_eq!(pools(&server).await, ["default 10.0.0.0-16 blocks -", "default 10.0.0.0-24 addresses 10.0.0.0-16"]);
    server.ctl(RESUME).ok();
    assert_mentions(server.ctl("allocate a --pool 10.0.0.0-24").ok(), &["10.0.0.42/32"]);
    assert_mentions(server.ctl("allocate b --pool 10.0.0.0-16").ok(), &["10.0.2.0/24"]);
}

#[tokio::test]
async fn a_prefix_inside_a_placeholder_grants_and_the_placeholder_does_not() {
    let server = Server::start("").await;
    server.ctl_with(NETBOX, "start_address,end_address\n10.0.0.1/16,10.0.0.9/16\n").ok();
    server.ctl_with(NETBOX, "prefix,status\n10.0.0.0/24,active\n").ok();
    assert_mentions(
        server.ctl_with(NETBOX, "prefix,status\n10.0.0.0/16,container\n").stderr,
        &["row 2: left out", "drains"],
    );
    server.ctl(RESUME).ok();
    assert_mentions(server.ctl("allocate a --pool 10.0.0.0-24").ok(), &["10.0.0.10/32"]);
    server.ctl("allocate b --pool ranges-10.0.0.0-16").fails(6, &["draining"]);
}

#[tokio::test]
async fn no_block_is_granted_out_of_a_prefix_that_is_no_container() {
    let (lan, host, container) = ("10.0.0.0/24,active\n", "10.0.0.200/32,active\n", "10.0.0.0/24,container\n");
    for rows in [[lan, host, container], [container, host, lan]] {
        let server = Server::start("").await;
        assert_mentions(
            server.ctl_with(NETBOX, format!("prefix,status\n{}", rows.concat())).stderr,
            &["row 3: made a slice"],
        );
        assert_eq!(
            pools(&server).await,
            ["default 10.0.0.0-24 addresses -", "default 10.0.0.200-32 addresses 10.0.0.0-24"]
        );
    }
    let server = Server::start("").await;
    server.ctl_with(NETBOX, format!("prefix,status\n{host}")).ok();
    assert_mentions(
        server.ctl_with(NETBOX, format!("prefix,status\n{lan}")).stderr,
        &["row 2: made a draining pool of blocks"],
    );
    server.ctl(RESUME).ok();
    server.ctl("allocate a --pool 10.0.0.0-24").fails(6, &["draining"]);
}

#[tokio::test]
async fn the_header_tells_what_a_file_holds_or_the_file_is_refused() {
    let server = Server::start("").await;
    for (file, summary) in [
        ("Prefix,Status,VRF\n", "prefixes: 0 added"),
        ("Prefix,Children,IP address\n10.0.0.0/24,0,10.0.0.1\n", "prefixes: 1 added"),
        ("IP Address,Assigned,Prefix\n10.0.0.1/24,,10.0.0.0/24\n", "addresses: 1 added"),
    ] {
        assert_mentions(server.ctl_with(NETBOX, file).ok(), &[summary]);
    }
    let unclear = "Prefix,IP address\n10.0.1.0/24,10.0.1.1\n";
    server.ctl_with(NETBOX, unclear).fails(2, &["row 1: the header fits more than one"]);
    assert_mentions(
        server.ctl_with(&format!("{NETBOX} --column 'router=IP address'"), unclear).ok(),
        &["prefixes: 1 added"],
    );

    let file = "address,Name,Net\n10.0.0.2/24,db,lab\n";
    server.ctl_with(&format!("{NETBOX} --column owner=Name"), file).fails(2, &["name it dns-name"]);
    server.ctl_with(&format!("{NETBOX} --column space=Net"), file).fails(2, &["name it vrf"]);
    server.ctl_with(&format!("{NETBOX} --column dns-name=Name --column vrf=Net"), file).ok();
    assert_eq!(allocations(&server).await[1], "lab db 10.0.0.2/32 -");
}

#[tokio::test]
async fn long_notes_and_names_with_a_slash_do_not_stop_a_file() {
    let server = Server::start("").await;
    let file = format!(
        "address,device,interface,description\n10.0.0.1/24,db,,v4\nfd00::1/64,db,,{}\n10.0.0.2/24,a/b,,\n10.0.0.3/24,a,b,\n\
         10.0.0.4/24,a,,\n10.0.0.5/24,a/10.0.0.4,,\n",
        "é".repeat(300)
    );
    assert_mentions(
        server.ctl_with(NETBOX, &file).stderr,
        &["row 3: only the first 512 bytes of the column description"],
    );
    let owners = ["a/10.0.0.4", "a/10.0.0.4/10.0.0.5", "a/b", "a/b/10.0.0.2", "db"];
    assert_eq!(Vec::from_iter(server.held().await.into_keys()), owners);
    assert_eq!(server.ctl("get db -o json").json()["labels"]["ipv6-description"], "é".repeat(256));
    assert_mentions(server.ctl_with(NETBOX, file).ok(), &["0 added, 0 changed, 6 unchanged"]);
}
