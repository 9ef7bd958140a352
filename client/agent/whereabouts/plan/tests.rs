use std::time::SystemTime;

use cidrd::{Allocation, Cidr, Pool, PoolKind, PoolSpec, Revision, wire::listed};
use serde_json::{Value, json};

use super::{
    Settings,
    adoption::Adoptions,
    creation::Creation,
    definition::Definition,
    group::{Group, check_one_defaults_file, groups},
    hand_back::HandBack,
    layout::Layout,
    network::Network,
    records::{Entry, IpPool, Pod, Records, Reservation},
};
use crate::whereabouts::report;

fn settings() -> Settings {
    let (cluster_name, cluster_id, space) = ("east".into(), "id".into(), "default".into());
    Settings {
        cluster_name,
        cluster_id,
        space,
        pool_prefix: String::new(),
        defaults: None,
        drop_static_addresses: false,
        whereabouts_namespace: None,
    }
}

fn definition(path: &str, config: &Value) -> Definition {
    let (namespace, name) = path.split_once('/').unwrap_or(("ns", path));
    Definition { namespace: namespace.into(), name: name.into(), config: config.to_string(), ..Definition::default() }
}

/// From the keys of its `ipam` section, with single quotes.
fn network(path: &str, keys: &str) -> Network {
    let ipam: Value = serde_json::from_str(&format!("{{'type': 'whereabouts', {keys}}}").replace('\'', "\"")).unwrap();
    Network::read(definition(path, &json!({"type": "macvlan", "ipam": ipam})), &settings()).unwrap()
}

/// The pools, changes and problems of networks named a, b and so on.
fn laid_out(sections: &[&str], on_server: &[PoolSpec]) -> String {
    let networks = Vec::from_iter(sections.iter().zip(["a", "b", "c"]).map(|(keys, name)| network(name, keys)));
    let on_server = Vec::from_iter(on_server.iter().map(|spec| Pool::new(spec.clone(), Revision::default())));
    let lines = groups(&networks).into_iter().flat_map(|group| {
        let layout = Layout::new(&group, &networks, &on_server, &settings());
        match [group.problems, layout.problems].concat() {
            problems if problems.is_empty() => layout.pools.iter().map(report::pool).chain(layout.notes).collect(),
            problems => problems,
        }
    });
    Vec::from_iter(lines).join(" | ").replace("subnet-10.0.0.0-24", "S")
}

#[test]
fn ranges_become_pools_that_grant_nothing_that_whereabouts_would_not() {
    let whole = "'range': '10.0.0.0/24'";
    for (sections, expected) in [
        (&["'Range': '10.0.0.9/24', 'gateway': '10.0.0.1'"][..], "a: 10.0.0.0/24; gateway 10.0.0.1"),
        (
            &["'range': '10.0.0.0/24', 'exclude': ['10.0.0.9/30', '10.0.0.1']"],
            "a: 10.0.0.0/24; excluding 10.0.0.1, 10.0.0.8/30",
        ),
        (&["'range': '10.0.0.10-10.0.0.20/24'"], "S: 10.0.0.0/24 | a: 10.0.0.10-10.0.0.20; in S"),
        (&["'range': '10.0.0.0/24', 'range_end': '10.0.0.20'"], "S: 10.0.0.0/24 | a: 10.0.0.0-10.0.0.20; in S"),
        (&["'range': '10.0.0.0/24', 'range_start': '10.9.0.1', 'range_end': '10.0.0.0'"], "a: 10.0.0.0/24"),
        (
            &["'ipRanges': [{'range': 'fd00::/64'}], 'range': '10.0.0.0/24', 'gateway': 'fe80::1'"],
            "a: 10.0.0.0/24, fd00::/64; gateway fe80::1",
        ),
        (&[whole, whole], "a: 10.0.0.0/24"),
        (
            &["'range': '10.0.0.0/24', 'node_slice_size': '/28'", "'range': '10.0.0.0/24', 'network_name': 'red'"],
            "a: 10.0.0.0/24 | b: 10.0.0.0/24; space red",
        ),
        (&[whole, "'range': '10.0.0.0/24', 'network_name': 'red'"], "a: 10.0.0.0/24 | b: 10.0.0.0/24; space red"),
        (
            &[
                "'range': '10.0.0.0/24', 'exclude': ['10.0.0.128/25']",
                "'range': '10.0.0.0/24', 'exclude': ['10.0.0.0/25']",
            ],
            "S: 10.0.0.0/24 | a: 10.0.0.0/25; in S | b: 10.0.0.128/25; in S",
        ),
        (
            &["'range': '10.0.0.10-10.0.0.90/24'", "'range': '10.0.0.80-10.0.0.99/24'"],
            "S: 10.0.0.0/24 | b: 10.0.0.80-10.0.0.99; in S | a: 10.0.0.10-10.0.0.79; in S | ns/a: new pods get no address in a narrower network's range",
        ),
        (
            &[whole, "'range': '10.0.0.0/24', 'exclude': ['10.0.0.7'], 'gateway': '10.0.0.1'"],
            "a: 10.0.0.0/24; gateway 10.0.0.1; excluding 10.0.0.7 | ns/a gets its subnet's gateway 10.0.0.1 | ns/a, ns/b share a pool, which excludes what any of them does",
        ),
    ] {
        assert_eq!(laid_out(sections, &[]), expected);
    }
}

#[test]
fn what_cannot_be_translated_is_refused_with_the_reason() {
    let whole = "'range': '10.0.0.0/24'";
    for (sections, expected) in [
        (&["'log_file': 'a'"][..], "it has no range"),
        (&["'range': '10.0.0.0'"], "ns/a: range: "),
        (&["'range': '10.0.0.0/31'"], "whereabouts grants nothing"),
        (&["'range': 7"], "range: invalid type"),
        (&["'range': '10.0.0.0/24', 'exclude': ['x']"], "exclude: "),
        (&["'range': '10.0.0.0/24', 'dns': {'nameservers': ['x']}"], "dns.nameservers: "),
        (&["'range': '10.0.0.0/24', 'ipRanges': [{'range': '10.1.0.0/24'}]"], "one of each family"),
        (&["'range': '10.0.0.0/24', 'configuration_path': '/a'"], "--defaults"),
        (&[whole, "'range': '10.0.0.0/23'"], "a pool has one mask"),
        (&[whole, "'range': '10.0.0.0/24', 'network_name': 'default'"], "give another --space"),
        (&[whole, "'range': '10.0.0.0/24', 'ipRanges': [{'range': 'fd00::/64'}]"], "ns/b would have no address left"),
        (
            &["'range': '10.0.0.0/24', 'gateway': '10.0.0.1'", "'range': '10.0.0.0/24', 'gateway': '10.0.0.2'"],
            "can have one",
        ),
        (
            &[
                "'range': '10.0.0.0/24', 'gateway': '10.0.0.1'",
                "'range': '10.0.0.0/24', 'routes': [{'dst': '0.0.0.0/0'}]",
            ],
            "changes its routes",
        ),
        (
            &[
                "'range': '10.0.0.0/24', 'node_slice_size': '/28'",
                "'range': '10.0.0.0/24', 'node_slice_size': '/28', 'network_name': 'red'",
            ],
            "cannot be told from those of ns/b",
        ),
        (
            &["'range': '10.8.0.0/16', 'node_slice_size': '/24'", "'range': '10.8.1.0/24', 'network_name': 'red'"],
            "cannot be told from those of ns/b",
        ),
    ] {
        let found = laid_out(sections, &[]);
        assert!(found.contains(expected), "{sections:?} gave {found}");
    }
    let broken = [network("a", whole), network("b", "'range': '10.0.0.0/24', 'gateway': 'x'")];
    assert_eq!(groups(&broken)[0].title(), "ns/a, ns/b");
}

#[test]
fn the_servers_pools_are_built_on_and_never_taken_over() {
    let pool = |name: &str, range: &str, kind| {
        let mut spec = PoolSpec::new(name, [range.parse().unwrap()]);
        spec.kind = kind;
        spec
    };
    let (lan, corp) = (pool("lan", "10.0.0.0/24", PoolKind::Addresses), pool("corp", "10.0.0.0/8", PoolKind::Blocks));
    for (keys, on_server, expected) in [
        ("'range': '10.0.0.0/24'", corp, "a: 10.0.0.0/24; in corp"),
        ("'range': '10.0.0.8-10.0.0.9/24'", lan.clone(), "a: 10.0.0.8/31; in lan"),
        (
            "'range': '10.0.0.0/24', 'gateway': '10.0.0.1'",
            lan,
            "pool lan would give these networks other gateways than they have",
        ),
        (
            "'range': '10.0.0.0/24'",
            pool("a", "10.9.0.0/24", PoolKind::Addresses),
            "pool a exists, and no move made it; give --pool-prefix",
        ),
    ] {
        assert_eq!(laid_out(&[keys], &[on_server]), expected);
    }
    let namesakes = [network("x/a", "'range': '10.0.0.0/24'"), network("y/a", "'range': '10.1.0.0/24'")];
    let names = groups(&namesakes).into_iter().flat_map(|it| Layout::new(&it, &namesakes, &[], &settings()).pool_names);
    assert_eq!(listed(names), "x-a, y-a");
}

#[test]
fn every_key_is_passed_on_or_reported() {
    let network = network(
        "a",
        "'range': '10.0.0.0/24', 'network_name': 'red', 'exclude': ['10.9.0.0/24'], 'node_slice_size': '/28', \
         'routes': [{'dst': '0.0.0.0/0', 'gw': '', 'mtu': 1400, 'via': 1}], 'dns': {'search': ['a'], 'ttl': 1}, \
         'addresses': [{'address': '10.0.0.7/24'}], 'enable_overlapping_ranges': false, 'kubernetes': {}, \
         'log_level': 'debug', 'datastore': 'kubernetes'",
    );
    let keys = network.notes.iter().map(|note| note.split(':').next().unwrap());
    assert_eq!(
        listed(keys),
        "exclude, node_slice_size, addresses, routes[0].via, dns.ttl, enable_overlapping_ranges, kubernetes, log_level, datastore"
    );
    let (routes, dns) = (json!([{"dst": "0.0.0.0/0", "mtu": 1400}]), json!({"search": ["a"]}));
    assert_eq!(
        network.new_section("p"),
        json!({"type": "cidrd-cni", "pool": "p", "space": "red", "routes": routes, "dns": dns})
    );
}

#[test]
fn defaults_fill_in_and_a_bridge_keeps_its_address() {
    let defaults = json!({"range": "10.9.0.0/24", "network_name": "red"}).as_object().cloned();
    let ipam = json!({"type": "whereabouts", "range": "10.0.0.0/24", "configuration_path": "/a"});
    let config = json!({"type": "bridge", "isGateway": true, "ipam": ipam});
    let network = Network::read(definition("a", &config), &Settings { defaults, ..settings() }).unwrap();
    assert_eq!(
        (&*network.space, network.ranges[0].gateway, network.problems.len()),
        ("red", "10.0.0.1".parse().ok(), 0)
    );
}

#[test]
fn only_the_ipam_section_changes_in_each_direction() {
    let list =
        |mtu: u32, ipam: Value| json!({"plugins": [{"type": "macvlan", "mtu": mtu, "ipam": ipam}, {"type": "tuning"}]});
    let (old, new) =
        (json!({"type": "whereabouts", "range": "10.0.0.0/24"}), json!({"type": "cidrd-cni", "pool": "p"}));
    let before = Definition { config: format!("{:#}", list(1500, old.clone())), ..Definition::default() };
    let config = before.rewritten(new.clone()).unwrap();
    assert_eq!(config, list(1500, new.clone()).to_string());
    let mut after = Definition { config, old_config: Some(before.config.clone()), ..Definition::default() };
    assert_eq!((after.restored(), after.rewritten(new.clone())), (Some(before.config), None));
    after.config = list(9000, new).to_string();
    assert_eq!(after.restored(), Some(list(9000, old).to_string()));

    for config in [json!(7), json!([]), json!({"plugins": [1]}), json!({"ipam": {"type": "static"}})] {
        assert!(Network::read(definition("a", &config), &settings()).is_none());
    }
    let nested = definition("a", &json!({"delegate": {"ipam": {"type": "whereabouts"}}}));
    assert_eq!(Network::read(nested, &settings()).unwrap().problems.len(), 1);
}

fn group(keys: &str) -> Group {
    groups(&[network("a", &format!("'range': '10.0.0.0/24', 'ipRanges': [{{'range': 'fd00::/32'}}] {keys}"))]).remove(0)
}

/// From lines such as `pod NAME ADDRESS...`, `entry IPPOOL RANGE OFFSET POD` and `reserved NAME POD`.
fn records(lines: &[&str]) -> Records {
    let mut records = Records::default();
    for line in lines {
        let entry = |pod| Entry { id: format!("c-{pod}"), podref: format!("ns/{pod}"), ifname: "net1".into() };
        match Vec::from_iter(line.split(' '))[..] {
            ["entry", name, range, offset, pod] => records.ip_pools.push(IpPool {
                namespace: String::new(),
                name: name.into(),
                range: range.into(),
                allocations: [(offset.into(), entry(pod))].into(),
            }),
            ["reserved", name, pod] => {
                let entry = Entry { id: String::new(), ..entry(pod) };
                records.reservations.push(Reservation { namespace: String::new(), name: name.into(), entry });
            }
            [state, name, ref ips @ ..] => {
                let status = json!([{"name": "ns/a", "interface": "net1", "ips": ips}]);
                let interfaces = (!ips.is_empty()).then(|| serde_json::from_value(status).unwrap());
                let pod =
                    Pod { uid: format!("u-{name}"), node: Some("n".into()), has_ended: state == "ended", interfaces };
                records.pods.insert(format!("ns/{name}"), pod);
            }
            _ => unreachable!(),
        }
    }
    records
}

fn held(owner: &str, block: &str, labels: &[(&str, &str)]) -> Allocation {
    let mut held = Allocation::new("default".into(), owner.into(), SystemTime::UNIX_EPOCH);
    held.blocks.push(Cidr::parse_block(block).unwrap().into());
    labels.iter().for_each(|(key, value)| held.labels.insert(*key, *value));
    held
}

fn adopted(keys: &str, lines: &[&str], held: &[Allocation]) -> String {
    let Adoptions { requests, problems } = Adoptions::new(&group(keys), &records(lines), held, &settings());
    let requests = requests.iter().map(|it| {
        assert!(it.refuse_overlap && it.labels.get("cidrd.io/cluster-id") == Some("id"));
        let blocks = listed(it.blocks.iter().map(|block| block.address()));
        format!("{} {blocks} {}", it.owner, it.labels.get("cidrd.io/pod-uid").unwrap_or("-"))
    });
    let lines = if problems.is_empty() { Vec::from_iter(requests) } else { problems };
    lines.join(" | ").replace("cni/east/", "").replace("/whereabouts/a/", " ")
}

const FIVE: &str = "entry 10.0.0.0-24 10.0.0.0/24 5 p";

#[test]
fn every_address_that_may_be_in_use_is_adopted_once() {
    for (lines, expected) in [
        (
            &[FIVE, "entry fd00---32 fd00::/32 16 p", "pod p 10.0.0.5 fd00::10", "reserved 10.0.0.5 p"][..],
            "n c-p/net1 10.0.0.5, fd00::10 u-p",
        ),
        (&[FIVE, "pod p"], "n c-p/net1 10.0.0.5 u-p"),
        (&[FIVE], "unknown c-p/net1 10.0.0.5 -"),
        (&[FIVE, "pod p 10.0.0.6"], "n c-p/net1 10.0.0.5 u-p | n u-p/net1 10.0.0.6 u-p"),
        (&[FIVE, "ended p 10.0.0.6"], "unknown c-p/net1 10.0.0.5 -"),
        (&[FIVE, "pod p 10.0.0.6", "pod q 10.0.0.5"], "n u-p/net1 10.0.0.6 u-p | n u-q/net1 10.0.0.5 u-q"),
        (&[FIVE, "pod q 10.0.0.5"], "n u-q/net1 10.0.0.5 u-q"),
        (&["pod p 10.0.0.5 10.0.0.6 10.9.0.1"], "n u-p-10.0.0.6/net1 10.0.0.6 u-p | n u-p/net1 10.0.0.5 u-p"),
        (&["ended p 10.0.0.5"], ""),
        (&["reserved fd00--0 p", "reserved red-10.0.0.5 p", "pod p"], "n u-p/net1 fd00:: u-p"),
        (
            &["reserved 10.0.0.5 p", "reserved 10.0.0.6 q"],
            "unknown unknown-10.0.0.6/net1 10.0.0.6 - | unknown unknown/net1 10.0.0.5 -",
        ),
        (&["entry 10.0.0.128-25 10.0.0.128/25 5 p"], "unknown c-p/net1 10.0.0.133 -"),
        (&["entry red-10.0.0.0-24 10.0.0.0/24 5 p", "entry n-10.0.0.16-28 10.0.0.16/28 1 p"], ""),
        (&["entry 10.0.0.0-24 10.0.0.0/24 256 p"], "IPPool 10.0.0.0-24 has no address for \"ns/p\""),
        (&[FIVE, "pod p", "pod q 10.0.0.5"], "pods ns/p and ns/q both have 10.0.0.5; delete one"),
    ] {
        assert_eq!(adopted("", lines, &[]), expected, "{lines:?}");
    }
    let hidden = adopted("", &["entry red-10.0.0.0-24 10.0.0.0/24 5 p", "pod p 10.0.0.5"], &[]);
    assert!(hidden.contains("from another network_name"), "{hidden}");
    let sliced = adopted(", 'node_slice_size': '/28'", &["entry n-10.0.0.16-28 10.0.0.16/28 1 p"], &[]);
    assert_eq!(sliced, "unknown c-p/net1 10.0.0.17 -");
    let shared = adopted(", 'addresses': [{'address': '10.0.0.7/24'}]", &["pod p 10.0.0.7", "pod q 10.0.0.7"], &[]);
    assert_eq!(shared, "whereabouts/east/10.0.0.7 10.0.0.7 -");
}

#[test]
fn a_later_run_adopts_only_what_is_missing_and_takes_nothing() {
    let (own, other) =
        (held("cni/east/n/whereabouts/a/c-p/net1", "10.0.0.5", &[]), held("printer", "10.0.0.4/30", &[]));
    let by_uid = held("cni/east/n/host/a/c2/net1", "10.0.0.5", &[("cidrd.io/pod-uid", "u-p")]);
    for (lines, held, expected) in [
        (&[FIVE, "pod p"][..], &own, ""),
        (&[FIVE, "entry fd00---32 fd00::/32 16 p", "pod p"], &own, "n c-p/net1 10.0.0.5, fd00::10 u-p"),
        (&["pod p 10.0.0.5"], &by_uid, ""),
        (&[FIVE], &other, ""),
        (
            &[FIVE, "pod p"],
            &other,
            "pod ns/p has 10.0.0.5, which printer holds; release that if it is unused, or delete the pod",
        ),
    ] {
        assert_eq!(adopted("", lines, std::slice::from_ref(held)), expected, "{lines:?}");
    }
}

#[test]
fn whereabouts_is_told_of_every_holder() {
    let pod = [("cidrd.io/pod", "ns/q")];
    for (held, expected) in [
        (held("cni/east/n/host/a/c/net2", "10.0.0.9", &pod), "9 c ns/q net2"),
        (held("cni/west/n/host/a/c/net2", "10.0.0.9", &pod), "9 cni/west/n/host/a/c/net2  "),
        (held("cni/east/n/host/a/c/net2", "10.0.0.5", &pod), ""),
        (held("cni-stable/east/ns/pod/db-0/a", "fd00::10", &[("n/used-by", "db-0 u h b c net3")]), "16 c ns/db-0 net3"),
        (held("cni-stable/east/ns/pod/db-0/a", "10.0.0.9", &[]), "9 cni-stable/east/ns/pod/db-0/a ns/db-0 net1"),
        (held("printer", "10.0.0.8/30", &[]), "an IPPool cannot record 10.0.0.8/30, which printer holds"),
        (held("far", "fd00:0:1::", &[]), "an IPPool cannot record fd00:0:1::/128, which far holds"),
    ] {
        let records = records(&[FIVE, "pod p 10.0.0.5"]);
        let back = HandBack::new(&group(""), &Layout::default(), &[], &[held], &records, &settings());
        let entries = back
            .addresses
            .iter()
            .map(|it| format!("{} {} {} {}", it.offset, it.entry.id, it.entry.podref, it.entry.ifname));
        assert_eq!(listed(entries.chain(back.problems)), expected);
    }
}

#[test]
fn a_new_ip_pool_goes_where_whereabouts_has_its_others() {
    let (own, unknown) = ("10.0.0.0-24", "cannot tell where IPPool 10.0.0.0-24 belongs; give --whereabouts-namespace");
    for (existing, given, expected) in [
        (&[("wb", "other")][..], None, "wb"),
        (&[("wb", own), ("old", "other")], None, "wb"),
        (&[("wb", "other"), ("old", "other")], None, unknown),
        (&[], None, unknown),
        (&[("old", "other")], Some("wb"), "wb"),
        (&[("old", own)], Some("wb"), "old, wb"),
    ] {
        let ip_pools = existing.iter().map(|&(namespace, name)| IpPool {
            namespace: namespace.into(),
            name: name.into(),
            range: String::new(),
            allocations: [].into(),
        });
        let records = Records { ip_pools: ip_pools.collect(), ..Records::default() };
        let settings = Settings { whereabouts_namespace: given.map(str::to_owned), ..settings() };
        let group = groups(&[network("a", "'range': '10.0.0.0/24'")]).remove(0);
        let back = HandBack::new(&group, &Layout::default(), &[], &[], &records, &settings);
        assert_eq!(listed(back.ip_pools.into_iter().map(|it| it.namespace).chain(back.problems)), expected);
    }
}

#[test]
fn defaults_fill_empty_lists_and_each_field_of_dns() {
    let defaults = json!({
        "exclude": ["10.0.0.8/30"], "routes": [{"dst": "10.1.0.0/16"}], "ipRanges": [{"range": "fd00::/64"}],
        "dns": {"domain": "theirs", "search": ["theirs"], "nameservers": ["10.0.0.2"]},
    });
    let settings = Settings { defaults: defaults.as_object().cloned(), ..settings() };
    let read = |ipam: Value| Network::read(definition("a", &json!({"ipam": ipam})), &settings).unwrap();
    let empty = read(json!({
        "type": "whereabouts", "range": "10.0.0.0/24", "exclude": [], "routes": [], "ipRanges": [],
        "dns": {"Domain": "own", "search": []},
    }));
    assert_eq!((&*listed(&empty.ranges[0].exclusions), empty.ranges.len()), ("10.0.0.8/30", 2));
    let section = empty.new_section("p");
    assert_eq!(section["routes"], defaults["routes"]);
    assert_eq!(section["dns"], json!({"domain": "own", "search": ["theirs"], "nameservers": ["10.0.0.2"]}));
    let own = read(json!({"type": "whereabouts", "range": "10.0.0.0/24", "exclude": ["10.0.0.16/30"]}));
    assert_eq!(listed(&own.ranges[0].exclusions), "10.0.0.16/30");
}

#[test]
fn one_defaults_cannot_stand_for_two_files() {
    let usual = "/etc/cni/net.d/whereabouts.d/whereabouts.conf";
    for (paths, is_one) in
        [(["", ""], true), (["/a", "/a"], true), (["", usual], true), (["/a", "/b"], false), (["", "/a"], false)]
    {
        let keys = |at: usize| format!("'range': '10.{at}.0.0/24', 'configuration_path': '{}'", paths[at]);
        let groups = groups(&[network("a", &keys(0)), network("b", &keys(1))]);
        assert_eq!(check_one_defaults_file(&groups).is_ok(), is_one, "{paths:?}");
    }
}

#[test]
fn a_paused_parent_gives_its_range_but_nothing_of_anyone_elses() {
    let pool = |name: &str, range: &str, kind, parent: Option<&str>, paused| {
        let mut spec = PoolSpec::new(name, [range.parse().unwrap()]);
        (spec.kind, spec.parent, spec.paused) = (kind, parent.map(str::to_owned), paused);
        Pool::new(spec, Revision::default())
    };
    let lan = |paused| pool("lan", "10.0.0.0/24", PoolKind::Addresses, None, paused);
    let slice = |range| pool("web", range, PoolKind::Addresses, Some("lan"), true);
    for (on_server, holder, expected) in [
        (vec![lan(false)], None, "false"),
        (vec![lan(true), slice("10.0.0.32/30")], Some(("printer", "10.0.0.7")), "true"),
        (vec![lan(true)], Some(("cni/east/n/h/a/c/net1", "10.0.0.17")), "true"),
        (vec![pool("corp", "10.0.0.0/8", PoolKind::Blocks, None, true)], None, "true, true"),
        (vec![lan(true)], Some(("printer", "10.0.0.17")), "false, pool a would take what printer holds from lan"),
        (vec![lan(true), slice("10.0.0.16/30")], None, "false, pool a would take pool web from lan"),
    ] {
        let networks = [network("a", "'range': '10.0.0.16-10.0.0.31/24'")];
        let layout = Layout::new(&groups(&networks)[0], &networks, &on_server, &settings());
        let held = Vec::from_iter(holder.map(|(owner, block)| held(owner, block, &[])));
        let Creation { request, problems } = Creation::new(&layout, &on_server, &held, &settings());
        let found = listed(request.create.iter().map(|it| it.absorb.to_string()).chain(problems));
        assert_eq!(found.split(';').next(), Some(expected));
    }
}
