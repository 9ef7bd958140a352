//! The plan in a file: apply, diff and plan.

mod files;
mod prune;
mod reservations;
mod round_trip;
mod safeguards;

use std::fs;

use cidrd::wire::listed;

use crate::support::{Ran, Server, assert_mentions};

fn apply(server: &Server, flags: &str, file: &str) -> Ran {
    server.ctl_with(&format!("apply -f - {flags}"), file)
}

fn save(server: &Server, path: &str, text: &str) {
    let path = server.scratch.path().join(path);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, text).unwrap();
}

fn revision(server: &Server) -> String {
    server.ctl("list -o json").json()["revision"].as_str().unwrap().to_owned()
}

/// Each pool of every space, as `name<parent ranges`.
async fn pools(server: &Server) -> Vec<String> {
    let specs = server.client().list_pools(None).await.unwrap().items.into_iter().map(|pool| pool.spec);
    let parent = |parent: Option<String>| parent.map(|name| format!("<{name}")).unwrap_or_default();
    specs.map(|spec| format!("{}{} {}", spec.name, parent(spec.parent), listed(spec.ranges))).collect()
}

async fn pool_of(server: &Server, owner: &str) -> String {
    server.client().get_allocation("default", owner).await.unwrap().unwrap().blocks[0].pool.clone().unwrap()
}

#[tokio::test]
async fn a_mistyped_child_of_a_new_parent_fails_the_dry_run_and_the_whole_run() {
    let server = Server::start("").await;
    let file = "pools:
- {name: eu, ranges: [10.0.0.0/12]}
- {name: ams, parent: eu, ranges: [10.16.0.0/16]}
reservations: [{owner: vpn, blocks: [10.1.0.0/24]}]";
    for flags in ["--dry-run", ""] {
        apply(&server, flags, file).fails(2, &["nothing was changed", "stdin, line 3", "10.16.0.0/16"]);
    }
    apply(&server, "", &file.replace("parent: eu", "parent: ue")).fails(3, &["line 3", "\"ue\""]);
    assert_eq!(revision(&server), "0");
}

#[tokio::test]
async fn carves_get_what_the_dry_run_showed_in_whatever_order_they_stand() {
    let mut lines = [
        "- {name: top, ranges: [10.0.0.0/16]}",
        "- {name: a, parent: top, carve: [ipv4/20]}",
        "- {name: b, parent: top, carve: [ipv4/18]}",
        "- {name: c, parent: top, carve: [ipv4/20]}",
        "- {name: d, parent: top, carve: [ipv4/17]}",
        "- {name: inner, parent: d, carve: [ipv4/20]}",
        "- {name: fixed, parent: top, ranges: [10.0.192.0/20]}",
    ];
    for _ in 0..2 {
        let (server, file) = (Server::start("").await, format!("pools:\n{}", lines.join("\n")));
        let shown = apply(&server, "--dry-run", &file).ok();
        assert_eq!(revision(&server), "0");
        assert_eq!(apply(&server, "", &file).ok(), shown);
        assert_eq!(
            pools(&server).await,
            [
                "a<top 10.0.208.0/20",
                "b<top 10.0.128.0/18",
                "c<top 10.0.224.0/20",
                "d<top 10.0.0.0/17",
                "fixed<top 10.0.192.0/20",
                "inner<d 10.0.0.0/20",
                "top 10.0.0.0/16"
            ]
        );
        assert_eq!(server.ctl_with("diff -f -", &file).ok(), "");
        lines.reverse();
    }
}

#[tokio::test]
async fn two_pools_swap_ranges_and_the_blocks_go_along() {
    let server = Server::start("").await;
    let file = |a, b| format!("pools: [{{name: a, ranges: [{a}]}}, {{name: b, ranges: [{b}]}}]");
    apply(&server, "", &file("10.1.0.0/16", "10.2.0.0/16")).ok();
    server.ctl("allocate web --pool a").ok();
    apply(&server, "", &file("10.2.0.0/16", "10.1.0.0/16")).ok();
    assert_eq!(pools(&server).await, ["a 10.2.0.0/16", "b 10.1.0.0/16"]);
    assert_eq!((&*server.held_by("web").await, &*pool_of(&server, "web").await), ("10.1.0.0/24", "b"));
    apply(&server, "", &file("10.2.0.0/16", "10.3.0.0/16")).fails(6, &["\"web\" holds", "nothing was changed"]);
}

#[tokio::test]
async fn a_level_is_inserted_around_a_live_block_and_taken_out_again() {
    let server = Server::start("").await;
    let file = |parent, more| {
        format!(
            "name: net\npools:\n- {{name: site, parent: {parent}, ranges: [10.1.1.0/24], kind: addresses}}\n\
             - {{name: top, ranges: [10.0.0.0/8]}}\n{more}"
        )
    };
    let (flat, nested) = (file("top", ""), file("eu", "- {name: eu, parent: top, ranges: [10.1.0.0/16]}"));
    apply(&server, "", &flat).ok();
    server.ctl("allocate host --pool site").ok();
    server.ctl("adopt link 10.1.9.0/24").ok();
    apply(&server, "", &nested).fails(4, &["\"link\" holds", "absorb"]);
    assert_mentions(apply(&server, "--absorb", &nested).ok(), &["pool site updated\n  parent: top -> eu\n"]);
    assert_eq!([pool_of(&server, "link").await, pool_of(&server, "host").await], ["eu", "site"]);

    server.ctl("release link").ok();
    assert_mentions(apply(&server, "--prune", &flat).ok(), &["parent: eu -> top", "pool eu deleted"]);
    assert_eq!(pools(&server).await, ["site<top 10.1.1.0/24", "top 10.0.0.0/8"]);
}

#[tokio::test]
async fn a_pool_with_new_ranges_keeps_the_gateway_that_the_file_gives() {
    let server = Server::start("").await;
    let file = |range| format!("pools: [{{name: a, kind: addresses, ranges: ['{range}'], gateways: ['fe80::1']}}]");
    apply(&server, "", &file("fd01::/64")).ok();
    assert_eq!(apply(&server, "", &file("fd02::/64")).ok(), "pool a updated\n  ranges: fd01::/64 -> fd02::/64\n");
    assert_eq!(server.ctl_with("diff -f -", file("fd02::/64")).ok(), "");
}

/// Each caller's token is in a file of its name.
async fn server_for(callers: &[(&str, &str)]) -> (Server, tempfile::NamedTempFile) {
    let access = tempfile::NamedTempFile::new().unwrap();
    let lines = callers.iter().map(|(name, keys)| format!("{{name: {name}, token: the-token-of-{name}, {keys}}}"));
    fs::write(&access, format!("callers: [{}]", listed(lines))).unwrap();
    let server = Server::start(&format!("--access-file {}", access.path().display())).await;
    callers.iter().for_each(|(name, _)| save(&server, name, &format!("the-token-of-{name}")));
    (server, access)
}

#[tokio::test]
async fn a_team_keeps_its_part_in_a_file_without_seeing_the_parent() {
    let callers = [("admin", "role: admin"), ("team", "role: admin, spaces: [default], pools: [team*]")];
    let (server, _access) = server_for(&callers).await;
    let plan = "pools: [{name: top, ranges: [10.0.0.0/8]}, {name: team, parent: top, ranges: [10.1.0.0/16]}]";
    apply(&server, "--token-file admin", plan).ok();
    let part = "name: team\npools:\n- {name: team, parent: top, ranges: [10.1.0.0/16], strategy: pack}\n";
    apply(&server, "--token-file team", &format!("{part}- {{name: team-a, parent: team, carve: [ipv4/20]}}")).ok();
    assert_eq!(apply(&server, "--token-file team --prune", part).ok(), "pool team unchanged\npool team-a deleted\n");
    assert_eq!(server.ctl_with("diff -f - --token-file team", server.ctl("plan --token-file team").ok()).ok(), "");
    let mistyped = apply(&server, "--token-file team", &part.replace("parent: top", "parent: typo"));
    assert_mentions(mistyped.stderr, &["outside your scope", "`parent: typo` is not checked"]);
    apply(&server, "--token-file team", plan).fails(10, &["nothing was changed"]);
}

#[tokio::test]
async fn first_last_makes_a_slice_and_is_refused_for_any_other_pool() {
    let server = Server::start("").await;
    let file = "pools:
- {name: lan, kind: addresses, ranges: [10.0.0.0/24], gateways: [10.0.0.1]}
- {name: dhcp, kind: addresses, parent: lan, ranges: [10.0.0.100 - 10.0.0.199]}";
    apply(&server, "", &file.replace("10.0.0.0/24", "10.0.0.0-10.0.0.200")).fails(2, &["line 2", "write CIDRs"]);
    apply(&server, "", &file.replace("dhcp, kind: addresses", "dhcp")).fails(2, &["line 3", "`kind: addresses`"]);
    apply(&server, "", file).ok();
    let block = &server.ctl("allocate a --pool dhcp -o json").json()["blocks"][0];
    assert_eq!([&block["cidr"], &block["gateway"]], ["10.0.0.100/32", "10.0.0.1"]);
    assert_mentions(server.ctl("plan").ok(), &["10.0.0.100-10.0.0.199"]);
}

#[tokio::test]
async fn diff_exits_with_1_on_drift_and_needs_only_a_reader() {
    let (server, _access) = server_for(&[("admin", "role: admin"), ("reader", "role: reader")]).await;
    save(&server, "plan.yaml", "pools: [{name: a, ranges: [10.0.0.0/16]}, {name: b, parent: a, carve: [ipv4/20]}]");
    let (admin, diff) =
        (|line| server.ctl(&format!("{line} --token-file admin")).ok(), "diff -f plan.yaml --token-file reader");

    server.ctl(diff).fails(1, &["pool b would be created\n  carve: ipv4/20\n", "2 difference(s)"]);
    admin("apply -f plan.yaml");
    admin("pool update a --paused");
    admin("pool create by-hand 10.9.0.0/16");
    assert_eq!(server.ctl(diff).ok(), "");
    admin("pool update b --exclude 10.0.0.7");
    assert_eq!(server.ctl(diff).fails(1, &[]), "pool b would be updated\n  exclusions: 10.0.0.7 -> none\n");
    server.ctl("apply -f plan.yaml --token-file reader").fails(10, &["nothing was changed"]);
}

#[tokio::test]
async fn the_order_of_exclusions_is_no_drift() {
    let server = Server::start("").await;
    let file = |exclusions| format!("pools: [{{name: a, ranges: [10.0.0.0/16], exclusions: [{exclusions}]}}]");
    apply(&server, "", &file("10.0.0.1, 10.0.9.0/24")).ok();
    assert_eq!(server.ctl_with("diff -f -", file("10.0.9.0/24, 10.0.0.1")).ok(), "");
    server.ctl_with("diff -f -", file("10.0.9.0/24")).fails(1, &["exclusions"]);
}
