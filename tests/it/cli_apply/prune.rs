//! What `--prune` deletes, and what it must not.

use cidrd::{Management, PoolField, PoolSpec, UpdatePoolRequest};

use super::{apply, pools, save};
use crate::support::{Server, assert_mentions};

/// A file with a /16 for each name, by its first letter.
fn file(head: &str, names: &str) -> String {
    let pool = |name: &str| format!("{{name: {name}, ranges: [10.{}.0.0/16]}}", name.as_bytes()[0]);
    format!("{head}\npools: [{}]", Vec::from_iter(names.split_whitespace().map(pool)).join(", "))
}

async fn names(server: &Server) -> String {
    Vec::from_iter(pools(server).await.iter().map(|pool| pool.split([' ', '<']).next().unwrap())).join(" ")
}

#[tokio::test]
async fn only_the_empty_pools_that_this_file_made_are_pruned() {
    let server = Server::start("").await;
    server.ctl("pool create hand 10.104.0.0/16").ok();
    apply(&server, "", &file("name: other", "theirs")).ok();
    apply(&server, "", &file("name: net", "agent busy empty hand parent stays theirs")).ok();
    server.ctl("allocate web --pool busy").ok();
    server.ctl("pool create child --parent parent --carve ipv4/20").ok();
    let mut managed = PoolSpec::new("agent", []);
    managed.management = Some(Management::by("east"));
    server.client().update_pool(UpdatePoolRequest::new(managed, [PoolField::Management])).await.unwrap();

    let short = file("name: net", "stays");
    assert_eq!(apply(&server, "", &short).ok(), "pool stays unchanged\n");
    assert_eq!(server.ctl_with("diff -f -", &short).ok(), "");
    server.ctl_with("diff -f - --prune", &short).fails(1, &["pool empty would be deleted", "3 difference(s)"]);
    assert_eq!(
        apply(&server, "--prune", &short).ok(),
        "pool stays unchanged\n\
         pool busy kept\n  the file no longer names it, but it holds 1 block(s)\n\
         pool empty deleted\n\
         pool parent kept\n  the file no longer names it, but it has the child pool child\n"
    );
    assert_eq!(names(&server).await, "agent busy child hand parent stays theirs");
}

#[tokio::test]
async fn a_whole_branch_is_pruned_at_once_in_a_space_that_the_file_has_left() {
    let server = Server::start("").await;
    let branch = "name: net\npools:
- {name: a, space: blue, ranges: [10.0.0.0/8]}
- {name: b, space: blue, parent: a, carve: [ipv4/16]}
- {name: c, space: blue, parent: b, carve: [ipv4/20]}";
    apply(&server, "", branch).ok();
    apply(&server, "--prune", "name: net").fails(2, &["declares no pools"]);
    assert_mentions(apply(&server, "--prune", &file("name: net", "x")).ok(), &["pool a deleted in space blue"]);
    assert_eq!(names(&server).await, "x");
}

#[tokio::test]
async fn a_file_without_a_name_is_known_by_its_place() {
    let server = Server::start("").await;
    let run = |path: &str, head, names, flags| {
        save(&server, path, &file(head, names));
        server.ctl(&format!("apply -f {path} {flags}"))
    };
    run("red/pools.yaml", "", "a b c shared", "").ok();
    run("blue/pools.yaml", "", "d shared", "").ok();
    run("blue/pools.yaml", "", "e", "--prune").ok();
    run("blue/../red/pools.yaml", "", "a b shared", "--prune").ok();
    assert_eq!(names(&server).await, "a b e shared");

    assert_mentions(run("clone/pools.yaml", "", "a shared", "--prune").stderr, &["none is pruned", "--claim"]);
    apply(&server, "--prune", &file("", "a")).fails(2, &["name: NAME"]);
    assert_eq!(names(&server).await, "a b e shared");

    run("red/pools.yaml", "name: red", "a shared", "--prune").ok();
    run("clone/pools.yaml", "name: red", "a", "--prune").ok();
    assert_eq!(names(&server).await, "a e");
}

#[tokio::test]
async fn one_name_in_another_space_or_in_one_file_of_its_folder_prunes_nothing() {
    let server = Server::start("").await;
    save(&server, "net/a.yaml", &file("name: net", "a"));
    save(&server, "net/b.yaml", &file("", "b"));
    for line in ["net", "net --space blue", "net/a.yaml"] {
        server.ctl(&format!("apply --prune -f {line}")).ok();
    }
    assert_eq!(names(&server).await, "a b a b");
}

#[tokio::test]
async fn claim_moves_a_pool_from_one_file_to_another() {
    let server = Server::start("").await;
    apply(&server, "", &file("name: old", "a b")).ok();
    assert_eq!(apply(&server, "--claim", &file("name: new", "b")).ok(), "pool b updated\n  made by: old -> new\n");
    apply(&server, "--prune", &file("name: old", "")).ok();
    assert_eq!(names(&server).await, "b");
    apply(&server, "--prune", &file("name: new", "")).ok();
    assert_eq!(names(&server).await, "");
}
