//! Asking the plan: tree, free, whois and forecast, and lists that are too long for one page.

use std::time::{Duration, SystemTime};

use cidrd::{AdoptRequest, AllocationQuery, Filter, Order, Reason, proto};
use futures::TryStreamExt;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use crate::{
    support::{Server, assert_mentions, cidr, http_get, manual::examples, own_loopback},
    task_pages::shell,
};

const DAY: Duration = Duration::from_hours(24);

fn restore(server: &Server, lines: impl IntoIterator<Item = Value>) {
    let header = json!({"cidrd_backup": {"version": 2, "revision": 1_000_000}});
    let file: String = [header].into_iter().chain(lines).map(|line| format!("{line}\n")).collect();
    let checksum: String = Sha256::digest(&file).iter().map(|byte| format!("{byte:02x}")).collect();
    server.ctl_with("import -", format!("{file}{}\n", json!({"end": {"sha256": checksum}}))).ok();
}

fn pool(name: &str, range: &str) -> Value {
    json!({"pool": {
        "space": "default", "name": name, "kind": "blocks", "strategy": "rotate", "ranges": [range],
        "ipv4_prefix_length": 24, "ipv6_prefix_length": 64,
    }})
}

fn held(owner: &str, block: &str, pool: Option<&str>) -> Value {
    json!({"space": "default", "owner": owner, "blocks": [{"cidr": block, "pool": pool}]})
}

fn column(list: &Value, field: &str) -> Vec<String> {
    list.as_array().unwrap().iter().map(|item| item[field].as_str().unwrap().to_owned()).collect()
}

fn nanos_ago(days: u32) -> u64 {
    (SystemTime::now() - DAY * days).duration_since(SystemTime::UNIX_EPOCH).unwrap().as_nanos() as u64
}

/// A server with 40 days of history: `pods` gained two blocks a day, `jobs` lost as many as it gained, and `legacy` was
/// filled by two imports.
async fn with_a_past(churn_a_day: usize) -> Server {
    let mut lines = vec![pool("pods", "10.32.0.0/16"), pool("jobs", "10.33.0.0/16"), pool("legacy", "10.34.0.0/16")];
    let mut revision = 0;
    for (ago, time) in (0..=40).rev().map(|ago| (ago, nanos_ago(ago))) {
        for (count, kind, pool, block) in [
            (2, "allocated", "pods", "10.32.0.0/24"),
            (churn_a_day, "allocated", "jobs", "10.33.0.0/24"),
            (churn_a_day, "released", "jobs", "10.33.0.0/24"),
            (if ago % 20 == 5 { 50 } else { 0 }, "adopted", "legacy", "10.34.0.0/24"),
        ] {
            for _ in 0..count {
                revision += 1;
                let allocation = held("a", block, Some(pool));
                lines.push(json!({"event": {"revision": revision, "unix_nanos": time, "kind": kind, "allocation": allocation}}));
            }
        }
    }
    lines.push(json!({"history": {"since_unix_nanos": nanos_ago(40), "until_unix_nanos": nanos_ago(0), "gaps": []}}));
    let server = Server::start("").await;
    restore(&server, lines);
    server
}

#[tokio::test]
async fn the_page_prints_what_it_shows() {
    let server = Server::start("").await;
    shell(&server).follow(&examples("explore.md", "Explore the plan", "See when")).await;

    let server = with_a_past(3).await;
    server.ctl("pool create lab 10.35.0.0/16").ok();
    let mut steps = examples("explore.md", "See when", "Long lists");
    let time = server.ctl("forecast --pool pods -o json").json()["forecasts"][0]["fullTime"].clone();
    let left = humantime::parse_rfc3339(time.as_str().unwrap()).unwrap().duration_since(SystemTime::now()).unwrap();
    assert_eq!(left.div_duration_f64(DAY).round(), 128.0);
    // Midnight may pass meanwhile, and then there is a day more.
    steps[0].output = steps[0].output.replace("2027-05-04", "...").replace(" 39 ", " ... ");
    shell(&server).follow(&steps).await;
}

#[tokio::test]
async fn a_forecast_reads_a_long_history_in_steps_and_is_the_same_after_a_restart() {
    let mut server = with_a_past(420).await;
    let first = server.raw().list_forecasts(proto::ListForecastsRequest::default()).await.unwrap().into_inner();
    assert!(first.forecasts.is_empty() && !first.next_page_token.is_empty());
    let rates = |server: &Server| {
        let forecasts = server.ctl("forecast --days 30 -o json").json()["forecasts"].take();
        Vec::from_iter(forecasts.as_array().unwrap().iter().map(|it| format!("{} {}", it["pool"], it["blocksPerDay"])))
    };
    assert_eq!(rates(&server), ["\"pods\" 2.0", "\"legacy\" null", "\"jobs\" 0.0"]);
    server.restart().await;
    assert_eq!(rates(&server)[0], "\"pods\" 2.0");

    let (backup, restored) = (server.ctl("export").ok(), Server::start("").await);
    assert_eq!(restored.ctl("forecast -o json").json()["forecasts"], json!([]));
    restored.ctl_with("import -", backup).ok();
    restored.ctl("adopt all 10.33.0.0/16").ok();
    restored.ctl("pool drain legacy").ok();
    let outlooks = column(&restored.ctl("forecast -o json").json()["forecasts"], "outlook");
    assert_eq!(outlooks, ["OUTLOOK_FULL", "OUTLOOK_TOO_LITTLE_HISTORY", "OUTLOOK_CLOSED"]);
    restored.ctl("forecast --pool typo").fails(3, &["no pool \"typo\""]);
    assert_eq!(restored.client().forecasts(&Filter::default(), 6).await.unwrap_err().reason(), Reason::InvalidValue);
}

#[tokio::test]
async fn free_finds_room_for_a_subnet_outside_other_subnets_and_never_lists_without_end() {
    let server = Server::start("").await;
    for command in [
        "pool create site 10.0.0.0/22 fd00::/32",
        "pool create lan 10.0.0.0/24 --parent site --kind addresses",
        "pool update lan --paused",
        "adopt printer 10.0.1.9",
        "adopt stray 10.0.5.0/24",
    ] {
        server.ctl(command).ok();
    }
    let free = |flags: &str| column(&server.ctl(&format!("free {flags} -o json")).json()["blocks"], "cidr").join(" ");
    assert_eq!(
        free("--within 10.0.0.0/21 --prefix-length 24"),
        "10.0.2.0/24 10.0.3.0/24 10.0.4.0/24 10.0.6.0/24 10.0.7.0/24"
    );
    assert_eq!(free("--within 10.0.0.0/23 --prefix-length /26"), "10.0.1.64/26 10.0.1.128/26 10.0.1.192/26");
    assert_eq!(free("--within 10.0.0.0/24 --prefix-length 26"), "10.0.0.64/26 10.0.0.128/26");
    assert_eq!(free("--pool site --prefix-length 23 --limit 5"), "10.0.2.0/23");
    assert_eq!(free("--pool site --within ::/0"), "fd00::/32");
    assert_mentions(server.ctl("free --pool lan").ok(), &["paused"]);

    let vast = server.ctl("free --pool site --prefix-length 64");
    assert_mentions(&vast.stderr, &["the first 1000"]);
    assert_eq!(vast.ok().lines().count(), 1001);
    assert!(free("--pool site --prefix-length 64 --limit 4097").ends_with("fd00:0:0:fff::/64 fd00:0:0:1000::/64"));
    assert_mentions(server.ctl("free --pool site --prefix-length 8").stderr, &["no /8 is free"]);
    server.ctl("free --pool lan --within 10.9.0.0/16").fails(2, &["outside the ranges of pool lan"]);
    server.ctl("free").fails(2, &["--pool", "--within"]);
    server.ctl("free --pool typo").fails(3, &["no pool \"typo\""]);
    server.ctl("free --pool lan --prefix-length 64").fails(2, &["longer than an IPv4 address"]);
}

#[tokio::test]
async fn whois_says_what_an_unheld_address_is() {
    let server = Server::start("").await;
    for command in [
        "pool create site 10.0.0.0/16 --exclude 10.0.0.100-10.0.0.199",
        "pool create lan 10.0.0.0/24 10.0.1.0/24 --parent site --kind addresses --gateway 10.0.0.1 --cooldown 1h",
        "pool create slice 10.0.0.0/26 --parent lan --kind addresses",
        "adopt old 10.0.0.70",
        "release old",
        "pool drain lan 10.0.1.0/24",
        "pool update slice --paused",
        "pool update site --exclude 10.0.3.16/29 --exclude 10.0.3.24/29 --exclude 10.0.3.40/29",
    ] {
        server.ctl(command).ok();
    }
    for (address, what) in [
        ("10.0.0.0", "the network address of 10.0.0.0/24 in pool slice"),
        ("10.0.0.1", "the gateway of 10.0.0.0/24 in pool slice"),
        ("10.0.0.63", "free in pool slice, as part of 10.0.0.32/27; the pool is paused"),
        ("10.0.0.70", "only old may have 10.0.0.70 back"),
        ("10.0.0.128/26", "excluded in pool lan, by 10.0.0.100-10.0.0.199 of pool site"),
        ("10.0.0.255", "the broadcast address of 10.0.0.0/24 in pool lan"),
        ("10.0.1.7", "the draining range 10.0.1.0/24 in pool lan"),
        ("10.0.0.0/20", "its addresses differ in pool site"),
        ("10.0.3.16/28", "excluded in pool site, by 10.0.3.16/28"),
        ("10.0.3.32/28", "its addresses differ"),
        ("fd00::1", "in no pool"),
    ] {
        assert_mentions(server.ctl(&format!("whois {address}")).ok(), &["nobody holds", what]);
    }
    let reply = server.ctl("whois 10.0.0.1 -o json").json();
    assert_eq!((&reply["allocations"], &reply["unheld"]["state"]), (&json!([]), &json!("ADDRESS_STATE_GATEWAY")));
    assert_eq!(server.ctl("whois 10.0.0.1 --at 0s -o json").json().get("unheld"), None);
    assert_mentions(server.ctl("map slice --within 10.0.0.0/26").ok(), &[&format!("  xx{}\n", ".".repeat(62))]);
}

#[tokio::test]
async fn a_gateway_outside_its_pool_is_warned_of_and_named_until_it_goes() {
    let server = Server::start("--pool corp=10.0.0.0/8").await;
    let created = server.ctl("pool create lan 10.1.0.0/25 --parent corp --kind addresses --gateway 10.1.0.254");
    assert_mentions(created.stderr, &["warning: gateway 10.1.0.254 is outside", "exclude it"]);
    let whois = || server.ctl("whois 10.1.0.254").ok();
    assert_mentions(whois(), &["it is the gateway of pool lan, and it is free in pool corp", "it can be granted"]);
    assert_mentions(server.ctl("free --pool corp --within 10.1.0.254/32").ok(), &["10.1.0.254/32"]);
    server.ctl("pool update corp --exclude 10.1.0.254").ok();
    assert_mentions(whois(), &["it is the gateway of pool lan, and it is excluded in pool corp"]);
    server.ctl("pool delete lan").ok();
    assert!(!whois().contains("gateway"));
}

#[tokio::test]
async fn pool_list_keeps_names_and_ranges_whole_in_a_pipe() {
    let server = Server::start("").await;
    let ctl = |line: &str| server.ctl(&format!("{line} --space production")).ok();
    let (site, vlan) = ("emea-amsterdam-dc1-prod", "emea-amsterdam-dc1-prod-storage-vlan10");
    ctl(&format!("pool create {site} 2001:db8:1234:5600::/56"));
    for n in [1, 2] {
        ctl(&format!("pool create {vlan}{n} 2001:db8:1234:560{n}::/64 --parent {site} --kind addresses"));
    }
    let table = ctl("pool list");
    assert!(table.starts_with("NAME") && table.lines().all(|line| line.len() <= 80), "{table}");
    assert_mentions(
        table,
        &[&format!("{vlan}1  2001:db8:1234:5601::/64"), &format!("{vlan}2  2001:db8:1234:5602::/64")],
    );

    let long = "n".repeat(70);
    ctl(&format!("pool create {long} 10.0.0.0/16 fd00::/48"));
    assert_eq!(ctl("pool list"), format!("NAME\n{site}\n{vlan}1\n{vlan}2\n{long}\n"));
}

#[tokio::test]
async fn adjacent_subnets_are_not_written_as_a_slice() {
    let server = Server::start("--pool corp=10.0.0.0/8").await;
    let created = server.ctl("pool create lan 10.2.0.0/24 10.2.1.0/24 --parent corp --kind addresses").ok();
    assert_mentions(created, &["10.2.0.0/24,10.2.1.0/24"]);
    assert_mentions(server.ctl("pool list").ok(), &["10.2.0.0/24 +1"]);
}

#[tokio::test]
async fn a_lookup_of_the_past_keeps_its_holders_from_page_to_page_and_across_a_restart() {
    let mut server = Server::start("").await;
    let owners = ["a", "b", "c", "d", "e"];
    for (n, owner) in owners.iter().enumerate() {
        server.ctl(&format!("adopt {owner} 10.0.0.{n}")).ok();
    }
    let (address, time) = ("10.0.0.0/8".into(), Some(SystemTime::now().into()));
    let mut request = proto::LookupRequest { address, time, page_size: 1, ..Default::default() };
    for (owner, change) in owners.iter().zip(["release b", "release c", "adopt cc 10.0.0.9", "release e", "release a"])
    {
        server.ctl(change).ok();
        if *owner == "d" {
            server.restart().await;
        }
        let page = server.raw().lookup(request.clone()).await.unwrap().into_inner();
        assert_eq!(Vec::from_iter(page.allocations.iter().map(|held| &*held.owner)), [*owner]);
        request.page_token = page.next_page_token;
    }
    assert_eq!(request.page_token, "");
}

#[tokio::test]
async fn the_tree_nests_equal_ranges_large_blocks_and_strays() {
    let server = Server::start("").await;
    for command in [
        "pool create z-top 10.0.0.0/16 fd00::/48",
        "pool create a-same 10.0.0.0/16 --parent z-top",
        "pool create lan 10.0.1.0/24 10.0.3.0/24 --parent a-same --kind addresses",
        "adopt host 10.0.1.9 fd00::9",
        "adopt wide 10.0.2.0/23",
        "adopt stray 10.1.0.1",
    ] {
        server.ctl(command).ok();
    }
    let tree = |flags: &str| {
        let entries = server.ctl(&format!("tree {flags} -o json")).json()["entries"].take();
        let rows =
            entries.as_array().unwrap().iter().map(|it| format!("{}{}", it["depth"], it["name"].as_str().unwrap()));
        Vec::from_iter(rows).join(" ")
    };
    assert_eq!(tree(""), "0z-top 1a-same 2lan 2lan 0z-top");
    assert_eq!(tree("10.0.0.0/8"), "0z-top 1a-same 2lan 3host 2wide 2lan 0stray");
    assert_eq!(tree("10.0.3.7"), "0z-top 1a-same 2wide 2lan");
    assert_eq!(tree("::/0"), "0z-top 1host");
    assert_eq!(tree("10.0.0.0/8 --depth 2"), "0z-top 1a-same");
    assert_mentions(server.ctl("map lan --within 10.0.3.0/29").ok(), &["10.0.3.0  ########\n"]);
}

#[tokio::test]
async fn a_long_list_is_printed_whole_and_a_narrow_question_fetches_one_page() {
    const COUNT: usize = 10_100;
    let metrics = format!("{}:19431", own_loopback());
    let server = Server::start(&format!("--metrics-listen {metrics}")).await;
    let address = |n: usize| format!("10.0.{}.{}/32", n / 256, n % 256);
    let hosts = (0..COUNT).map(|n| json!({"allocation": held(&format!("o{}", COUNT - n), &address(n), None)}));
    restore(&server, [pool("all", "10.0.0.0/8")].into_iter().chain(hosts));
    server.ctl("pool resume all").ok();
    server.ctl("pool create empty 10.9.0.0/16 --parent all").ok();
    server.ctl("update o9999 --description last").ok();

    let pages = || {
        let metrics = http_get(&format!("http://{metrics}/metrics")).unwrap();
        let line =
            metrics.lines().find(|line| line.starts_with("cidrd_rpcs_total") && line.contains("ListAllocations"));
        line.map_or(0, |line| line.rsplit(' ').next().unwrap().parse::<usize>().unwrap())
    };
    for (command, calls) in [
        ("list --address 10.0.0.1", 1),
        ("list --owner o1", 1),
        ("tree 10.0.3.0/24", 1),
        ("map empty", 1),
        ("check", 3 + cidrd::findings::LEAK_PREFIXES.len()),
    ] {
        let before = pages();
        server.ctl(command).ok();
        assert_eq!(pages() - before, calls, "{command}");
    }

    let table = server.ctl("list").ok();
    assert_eq!((table.lines().count(), table.matches("OWNER").count()), (COUNT + 1, 1));
    assert!(table.starts_with("OWNER") && table.ends_with("last\n"));
    assert!(server.ctl("list -A").ok().starts_with("SPACE"));
    let text = server.ctl("list --address 10.0.0.0/21 --sort address -o json").ok();
    let list: Value = serde_json::from_str(&text).unwrap();
    assert_eq!(text, format!("{list:#}\n"));
    assert_eq!(Vec::from_iter(list.as_object().unwrap().keys()), ["allocations", "nextPageToken", "revision", "epoch"]);
    assert_eq!(column(&list["allocations"], "owner"), Vec::from_iter((0..2048).map(|n| format!("o{}", COUNT - n))));

    let query = AllocationQuery::from(Filter::default()).order(Order::Address);
    let (client, mut listed) = (server.client(), Vec::new());
    let mut pages = client.allocation_pages(query);
    while let Some(page) = pages.try_next().await.unwrap() {
        listed.extend(page.items.iter().map(|it| it.blocks[0].cidr.to_string()));
        // One that was listed moves ahead, and one that was not moves back.
        client.adopt(AdoptRequest::new(format!("o{COUNT}"), [cidr("10.8.0.0")])).await.unwrap();
        client.adopt(AdoptRequest::new("o1", [cidr("9.0.0.0")])).await.unwrap();
    }
    assert_eq!(listed, Vec::from_iter((0..COUNT).map(address)));
}

#[tokio::test]
async fn yaml_has_the_same_values_as_json_whatever_the_text() {
    let server = Server::start("--pool pods=10.0.0.0/16").await;
    for (owner, note) in [("a", "two\nlines\n\n"), ("b", "\u{9b}31m"), ("c", "- x: y")] {
        server.ctl(&format!("allocate {owner} --pool pods --label 'note={note}' '--description={note}'")).ok();
    }
    for command in ["list", "list --owner none", "history", "tree 10.0.0.0/8", "free --pool pods", "forecast", "check"]
    {
        let yaml: Value = serde_saphyr::from_str(&server.ctl(&format!("{command} -o yaml")).ok()).unwrap();
        assert_eq!(yaml, server.ctl(&format!("{command} -o json")).json(), "{command}");
    }
}

#[tokio::test]
async fn the_server_filters_pools_by_label_address_and_parent() {
    let server = Server::start("--pool top=10.0.0.0/8").await;
    server.ctl("pool create eu 10.1.0.0/16 --parent top --label tier=region").ok();
    server.ctl("pool create us 10.2.0.0/16 --parent top --label tier=region").ok();
    server.ctl("pool create ams 10.1.0.0/20 --parent eu").ok();
    for ([selector, address, parent], expected) in [
        (["tier=region", "", ""], "eu us"),
        (["", "10.1.0.7", ""], "ams eu top"),
        (["!tier", "10.1.0.0/16", ""], "ams top"),
        (["", "10.1.0.7", "top"], "eu"),
    ] {
        let [selector, address, parent] = [selector, address, parent].map(str::to_owned);
        let request = proto::ListPoolsRequest { selector, address, parent, ..Default::default() };
        let pools = server.raw().list_pools(request).await.unwrap().into_inner().pools;
        assert_eq!(Vec::from_iter(pools.into_iter().map(|pool| pool.name)).join(" "), expected);
    }
}
