//! Roles and scopes.

use cidrd::{
    AdoptRequest, AllocateRequest, BlockRequest, Client, Error, Filter, FreeQuery, PoolField, PoolSpec, Reason,
    ReleaseRequest, Revision, TransferRequest, UpdateAllocationRequest, UpdatePoolRequest, proto,
};
use futures::{TryStreamExt, stream};

use crate::support::{
    Server, assert_mentions, becomes, blocks, cidr,
    cluster::Cluster,
    pki::Authority,
    plugin::{self, Network},
};

const ROLES: [&str; 3] = ["reader", "allocator", "admin"];
pub const ROOT: &str = "the-token-of-root";

/// An allocation that exists. The first is within every scope, and each other is outside one bound.
struct Target {
    space: &'static str,
    pool: &'static str,
    owner: &'static str,
    block: &'static str,
}

const TARGETS: [Target; 4] = [
    Target { space: "blue", pool: "ours", owner: "ours/a", block: "10.1.0.0/24" },
    Target { space: "red", pool: "ours", owner: "ours/b", block: "10.2.0.0/24" },
    Target { space: "blue", pool: "theirs", owner: "ours/c", block: "10.3.0.0/24" },
    Target { space: "blue", pool: "ours", owner: "theirs/d", block: "10.1.1.0/24" },
];

pub const SCOPES: [&str; 5] =
    ["", "spaces: [blue]", "pools: [ou*]", "owner_prefix: ours/", "spaces: [blue], pools: [ou*], owner_prefix: ours/"];

/// For each scope, the targets that an RPC reaches.
type Reach = [&'static str; 5];
const POOL: Reach = ["abcd", "acd", "abd", "abcd", "ad"];
const OWNER: Reach = ["abcd", "acd", "abd", "abc", "ac"];
const POOL_AND_OWNER: Reach = ["abcd", "acd", "abd", "abc", "a"];
const SPACE: Reach = ["abcd", "acd", "abcd", "abcd", "acd"];
const STORE: Reach = ["abcd", "", "", "", ""];

/// `hosts.rs` has the role host.
const NOTHING: Reach = [""; 5];

const ROWS: [(&str, &str, Reach); 29] = [
    ("CreatePool", "admin", POOL),
    ("GetPool", "reader", POOL),
    ("ListPools", "reader", POOL),
    ("UpdatePool", "admin", POOL),
    ("DeletePool", "admin", POOL),
    ("ApplyPools", "admin", POOL),
    ("Allocate", "allocator", POOL_AND_OWNER),
    ("Adopt", "allocator", OWNER),
    ("Release", "allocator", OWNER),
    ("UpdateAllocation", "allocator", OWNER),
    ("Transfer", "allocator", OWNER),
    ("Transact", "allocator", OWNER),
    ("GetAllocation", "reader", OWNER),
    ("ListAllocations", "reader", OWNER),
    ("Lookup", "reader", OWNER),
    ("ListFreeBlocks", "reader", POOL),
    ("ListForecasts", "reader", POOL),
    ("Watch", "reader", OWNER),
    ("ListHistory", "reader", OWNER),
    ("Export", "reader", OWNER),
    ("Import", "admin", STORE),
    ("ListAwaitedNodes", "reader", POOL),
    ("ReportHost", "allocator", NOTHING),
    ("ReportNodes", "allocator", STORE),
    ("ListSpaces", "reader", SPACE),
    ("GetTree", "reader", POOL),
    ("GetMap", "reader", POOL_AND_OWNER),
    ("Search", "reader", OWNER),
    ("ListVersions", "reader", OWNER),
];

/// Likewise for the calls of the web page, which the handwritten client does not have.
async fn view_shows(server: &Server, token: &str, rpc: &str, target: &Target) -> Option<Result<bool, tonic::Status>> {
    fn by<T>(token: &str, message: T) -> tonic::Request<T> {
        let mut request = tonic::Request::new(message);
        request.metadata_mut().insert("authorization", format!("Bearer {token}").parse().unwrap());
        request
    }
    let [space, pool, owner, window] = [target.space, target.pool, target.owner, target.block].map(String::from);
    let (mut raw, has_owner) =
        (server.raw(), |reply: &dyn std::fmt::Debug| format!("{reply:?}").contains(target.owner));
    Some(match rpc {
        "ListSpaces" => {
            raw.list_spaces(by(token, Default::default())).await.map(|it| it.get_ref().spaces.contains(&space))
        }
        "GetTree" => {
            let tree = raw.get_tree(by(token, proto::GetTreeRequest { space, ..Default::default() })).await;
            tree.map(|it| it.get_ref().rows.iter().flat_map(|row| &row.pool).any(|it| it.name == pool))
        }
        "GetMap" => raw.get_map(by(token, proto::GetMapRequest { space, pool, window })).await.map(|it| has_owner(&it)),
        "Search" => {
            raw.search(by(token, proto::SearchRequest { space, ..Default::default() })).await.map(|it| has_owner(&it))
        }
        "ListVersions" => {
            raw.list_versions(by(token, proto::ListVersionsRequest { space, owner })).await.map(|it| has_owner(&it))
        }
        _ => return None,
    })
}

/// Whether the call acts on the target, or shows it.
async fn reaches(client: &Client, rpc: &str, &Target { space, pool, owner, block }: &Target) -> Result<bool, Error> {
    let mut spec = PoolSpec::new(pool, [cidr("10.9.0.0/16")]);
    spec.space = space.into();
    let shows = |reply: &dyn std::fmt::Debug| format!("{reply:?}").contains(owner);
    let ends_with = |reason, error: Error| if error.reason() == reason { Ok(true) } else { Err(error) };
    let (all, start) = (Filter::all_spaces(), Revision::new("", 0));
    Ok(match rpc {
        "CreatePool" => ends_with(Reason::PoolExists, client.create_pool(spec).await.unwrap_err())?,
        "GetPool" => client.get_pool(space, pool).await?.is_some(),
        "ListPools" => {
            client.list_pools(None).await?.items.iter().any(|it| it.spec.space == space && it.spec.name == pool)
        }
        "UpdatePool" => client.update_pool(UpdatePoolRequest::new(spec, [PoolField::Priority])).await.map(|_| true)?,
        "DeletePool" => ends_with(Reason::PoolInUse, client.delete_pool(space, pool, None).await.unwrap_err())?,
        "ApplyPools" => {
            let mut plan = cidrd::ApplyPoolsRequest::default();
            plan.update.push(UpdatePoolRequest::new(spec, [PoolField::Priority]));
            client.apply_pools(plan).await.map(|_| true)?
        }
        "Allocate" => shows(&client.allocate(AllocateRequest::new(owner).space(space).pool(pool)).await?),
        "Adopt" => shows(&client.adopt(AdoptRequest::new(owner, [cidr("172.16.0.0/24")]).space(space)).await?),
        "Release" => shows(&client.release(ReleaseRequest::new(owner).space(space)).await?),
        "UpdateAllocation" => {
            let renewal = UpdateAllocationRequest::new(owner).space(space).ttl(crate::support::PATIENCE);
            shows(&client.update_allocation(renewal).await?)
        }
        "Transfer" => client.transfer(TransferRequest::new(owner, "ours/new").space(space)).await.map(|_| true)?,
        "Transact" => shows(&client.transact([ReleaseRequest::new(owner).space(space)]).await?),
        "GetAllocation" => shows(&client.get_allocation(space, owner).await?),
        "ListAllocations" => shows(&client.list_allocations(&all).await?),
        "Lookup" => shows(&client.lookup(space, cidr(block), None).await?),
        "ListFreeBlocks" => {
            let around = FreeQuery::new(space).within(cidr(&block.replace(".1.0/", ".0.0/").replace("/24", "/16")));
            !client.free_blocks(&around).try_next().await?.unwrap().items.is_empty()
        }
        "ListForecasts" => client.forecasts(&all, 7).await?.items.iter().any(|it| it.space == space && it.pool == pool),
        "Watch" => shows(&client.watch_until_disconnected(&all, Some(&start)).await?.try_next().await?),
        "ListHistory" => shows(&client.list_history(&all, None, None).await?),
        "Export" => shows(&String::from_utf8(client.export().await?.try_concat().await?)),
        "Import" => ends_with(Reason::StoreNotEmpty, client.import(stream::empty()).await.unwrap_err())?,
        "ListAwaitedNodes" => client.awaited_nodes(space, pool).await?.is_empty(),
        "ReportHost" => client.report_host("", "").await.map(|_| true)?,
        "ReportNodes" => client.report_nodes("east", Vec::new()).await.map(|()| true)?,
        _ => panic!("{rpc} has a row, and no call"),
    })
}

/// A server with the targets, for `root` and these callers. Each one's token is its name, padded.
pub async fn server_for(callers: impl IntoIterator<Item = (String, String)>, files: &Authority) -> Server {
    let line = |(name, rights): (String, String)| format!("  - {{name: {name}, token: {}, {rights}}}\n", token(&name));
    let callers: String = callers.into_iter().map(line).collect();
    let file =
        files.write("access.yaml", &format!("callers:\n  - {{name: root, token: {ROOT}, role: admin}}\n{callers}"));
    let server = Server::start(&format!("--access-file {file} --log-level trace")).await;
    let root = server.client_with(ROOT);
    for Target { space, pool, owner, block } in TARGETS {
        if root.get_pool(space, pool).await.unwrap().is_none() {
            let mut spec = PoolSpec::new(pool, [cidr(&block.replace("/24", "/16"))]);
            spec.space = space.into();
            root.create_pool(spec).await.unwrap();
        }
        assert_eq!(blocks(&root.allocate(AllocateRequest::new(owner).space(space).pool(pool)).await.unwrap()), block);
    }
    server
}

pub fn token(name: &str) -> String {
    format!("the-token-of-{name}")
}

#[tokio::test]
async fn every_rpc_keeps_to_every_role_and_scope() {
    assert_eq!(Vec::from_iter(proto::methods()), ROWS.map(|(rpc, ..)| rpc), "every RPC needs a row");
    let callers = || (0..ROLES.len()).flat_map(|role| (0..SCOPES.len()).map(move |scope| (role, scope)));
    let name = |(role, scope): (usize, usize)| format!("{}-{scope}", ROLES[role]);
    let declared = callers().map(|it| (name(it), format!("role: {}, {}", ROLES[it.0], SCOPES[it.1])));
    let files = Authority::new();
    let server = server_for(declared, &files).await;

    for (rpc, needed, reach) in ROWS {
        let of_view = view_shows(&server, "a-token-of-nobody", rpc, &TARGETS[0]).await;
        assert!(
            of_view.iter().all(|it| it.as_ref().is_err_and(|status| status.code() == tonic::Code::Unauthenticated))
        );
        for stranger in [server.client(), server.client_with("a-token-of-nobody")].iter().filter(|_| of_view.is_none())
        {
            assert_eq!(
                reaches(stranger, rpc, &TARGETS[0]).await.unwrap_err().reason(),
                Reason::Unauthenticated,
                "{rpc}"
            );
        }
        for (role, scope) in callers() {
            let (client, mut reached) =
                (server.client_with(&token(&name((role, scope)))).validate_only(true), String::new());
            for (target, letter) in TARGETS.iter().zip('a'..) {
                if let Some(shown) = view_shows(&server, &token(&name((role, scope))), rpc, target).await {
                    assert!(
                        shown.as_ref().err().is_none_or(|it| it.code() == tonic::Code::PermissionDenied),
                        "{shown:?}"
                    );
                    reached.extend(shown.is_ok_and(|is_shown| is_shown).then_some(letter));
                    continue;
                }
                match reaches(&client, rpc, target).await {
                    Ok(is_reached) => reached.extend(is_reached.then_some(letter)),
                    Err(error) => assert_eq!(error.reason(), Reason::PermissionDenied, "{rpc}: {error}"),
                }
            }
            let expected = if ROLES[..=role].contains(&needed) { reach[scope] } else { "" };
            assert_eq!(reached, expected, "{rpc} for {} with {:?}", ROLES[role], SCOPES[scope]);
        }
    }
    assert!(!server.process.log().contains("token-of"), "a token was logged");
}

#[tokio::test]
async fn a_holder_out_of_scope_is_never_named_and_history_has_the_caller() {
    let files = Authority::new();
    let server = server_for([("team".into(), format!("role: admin, {}", SCOPES[4]))], &files).await;
    let team = server.client_with(&token("team"));
    let taken =
        AllocateRequest::new("ours/new").space("blue").pool("ours").block(BlockRequest::exact(cidr("10.1.1.0/24")));
    let refusal = team.allocate(taken).await.unwrap_err();
    assert_eq!(refusal.reason(), Reason::BlockTaken);
    let mut overlapping = PoolSpec::new("our-second", [cidr("10.3.0.0/16")]);
    overlapping.space = "blue".into();
    let overlap = team.create_pool(overlapping).await.unwrap_err();
    assert_eq!(overlap.reason(), Reason::PoolOverlap);
    let lookup = team.lookup("blue", cidr("10.1.1.7"), None).await.unwrap();
    assert!(lookup.items.is_empty() && lookup.has_withheld);

    let adopted = team.adopt(AdoptRequest::new("ours/new", [cidr("10.1.1.0/24")]).space("blue")).await.unwrap();
    assert!(adopted.allocation.blocks[0].conflict && adopted.conflicts.len() == 1);
    assert!(!format!("{refusal:?} {overlap:?} {adopted:?}").contains("theirs"));
    team.adopt(AdoptRequest::new("ours/elsewhere", [cidr("10.3.9.0/24")]).space("blue")).await.unwrap();
    let history = team.list_history(&Filter::space("blue").owner("ours/new"), None, None).await.unwrap();
    assert_eq!(history.events[0].caller, "team");
}

#[tokio::test]
async fn a_change_to_the_access_file_applies_at_once_and_a_bad_one_changes_nothing() {
    let files = Authority::new();
    let mut server = server_for([("team".into(), "role: reader".into())], &files).await;
    let team = server.client_with(&token("team"));
    let mut watch = team.watch(Filter::all_spaces(), Some(Revision::new("", 0)));
    watch.try_next().await.unwrap();

    files.write("access.yaml", "callers: [{name: a, role: admin, token: the-token-of-a-typo, pool: [x]}]");
    server.process.logs("cannot reload the access file").await;
    team.list_pools(None).await.unwrap();
    files.write("access.yaml", "callers: [{name: new, role: reader, token: the-token-of-the-new}]");
    let ended = watch.try_collect::<Vec<_>>().await.unwrap_err();
    assert_eq!(ended.reason(), Reason::Unauthenticated);
    server.client_with("the-token-of-the-new").list_pools(None).await.unwrap();
    assert!(!server.process.log().contains("token-of"), "a token was logged");
}

#[tokio::test]
async fn a_cni_credential_gets_addresses_and_cannot_change_a_pool() {
    let files = Authority::new();
    let mut server = plugin::server("").await;
    let caller =
        format!("callers: [{{name: cni, role: allocator, token: {ROOT}, pools: [cluster-wide], owner_prefix: cni/}}]");
    server.flags = format!("--access-file {}", files.write("access.yaml", &caller));
    server.restart().await;
    let (network, token_file) = (Network::new(&server, "cluster-wide"), files.write("token", &format!("{ROOT}\r\n")));
    plugin::assert_error(network.call("ADD", "a"), 103, "token");
    let network = network.with("ipam tokenFile", &*token_file);
    assert_eq!(network.add("a"), "10.1.0.2/20,fd01::2/64");
    network.del("a");
    assert_mentions(
        server.ctl(&format!("pool drain cluster-wide --token-file {token_file}")).stderr,
        &["needs the role admin"],
    );
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs etcd and kube-apiserver; run tests/run"]
async fn an_agent_bound_to_its_cluster_manages_its_pool_and_nodes_over_mutual_tls() {
    let (cluster, ca) = (Cluster::start().await, Authority::new());
    let callers = "callers: [{name: east, role: admin, certificate: east, pools: [east-*], owner_prefix: node/east/}]";
    let (access, roots) = (ca.write("access.yaml", callers), ca.path("ca.crt"));
    let flags = format!(
        "{} --tls-client-ca-file {roots} --access-file {access} --pool west-pods=10.9.0.0/16",
        ca.flags("tls-", "cidrd")
    );
    let server = Server::start(&flags).await;
    let credentials =
        format!("--server https://{} --ca-file {roots} --server-name cidrd {}", server.address, ca.flags("", "east"));
    cluster.join_with("old", "10.9.3.0/24").await;
    let _agent = cluster.agent(&server, &format!("{credentials} --cluster-name east --cluster-cidr 10.8.0.0/16"));
    assert_eq!(cluster.serve("new").await, "10.8.0.0/24");
    let listed = |what| server.ctl(&format!("{credentials} {what}")).ok();
    assert_mentions(listed("list"), &["node/east/old", "node/east/new"]);
    assert!(!listed("pool list").contains("west"));
    cluster.delete("new").await;
    becomes(false, async || listed("list").contains("node/east/new")).await;
}

#[tokio::test]
async fn no_change_to_a_pool_brings_anothers_block_into_reach() {
    let files = Authority::new();
    let rights = "role: admin, pools: [east-*]";
    let callers =
        [("east".into(), rights.into()), ("confined".into(), format!("{rights}, adopt_outside_pools: false"))];
    let server = server_for(callers, &files).await;
    let (root, east) = (server.client_with(ROOT), server.client_with(&token("east")));
    root.adopt(AdoptRequest::new("west/n1", [cidr("10.50.1.0/24")])).await.unwrap();
    root.adopt(AdoptRequest::new("west/n2", [cidr("10.60.0.0/16")])).await.unwrap();

    let over = east.create_pool(PoolSpec::new("east-a", [cidr("10.50.0.0/16")])).await.unwrap_err();
    assert_eq!(over.reason(), Reason::PermissionDenied);
    assert!(!over.to_string().contains("west"), "{over}");
    let inside = PoolSpec::new("east-a", [cidr("10.60.0.0/17")]);
    let confined = server.client_with(&token("confined"));
    assert_eq!(confined.create_pool(inside.clone()).await.unwrap_err().reason(), Reason::PermissionDenied);
    east.create_pool(inside).await.unwrap();
    for ranges in [["10.60.0.0/17", "10.50.0.0/16"], ["10.60.0.0/16", "10.70.0.0/16"]] {
        let grown = UpdatePoolRequest::new(PoolSpec::new("east-a", ranges.map(cidr)), [PoolField::Ranges]);
        assert_eq!(east.update_pool(grown).await.unwrap_err().reason(), Reason::PermissionDenied);
    }
    let grown = PoolSpec::new("east-a", ["10.60.0.0/17", "10.70.0.0/16"].map(cidr));
    east.update_pool(UpdatePoolRequest::new(grown, [PoolField::Ranges])).await.unwrap();
    assert_eq!(east.list_allocations(&Filter::default()).await.unwrap().items, []);
}

#[tokio::test]
async fn a_bounded_caller_cannot_adopt_over_a_whole_range_and_a_confined_one_stays_in_its_pools() {
    let files = Authority::new();
    let rights = "role: allocator, pools: [ours], owner_prefix: ours/";
    let callers =
        [("loose".into(), rights.into()), ("confined".into(), format!("{rights}, adopt_outside_pools: false"))];
    let server = server_for(callers, &files).await;
    for (block, allowed) in [
        ("10.1.7.0/24", [true, true]),
        ("10.1.0.0/16", [true, true]),
        ("10.3.7.0/24", [true, false]),
        ("172.16.0.0/24", [true, false]),
        ("10.3.0.0/16", [false, false]),
        ("0.0.0.0/0", [false, false]),
    ] {
        for (name, is_allowed) in ["loose", "confined"].into_iter().zip(allowed) {
            let client = server.client_with(&token(name)).validate_only(true);
            let outcome = client.adopt(AdoptRequest::new("ours/new", [cidr(block)]).space("blue")).await;
            let expected = (!is_allowed).then_some(Reason::PermissionDenied);
            assert_eq!(outcome.err().map(|error| error.reason()), expected, "{block} for {name}");
        }
    }
    let held = AdoptRequest::new("ours/c", [cidr("10.3.0.0/24")]).space("blue");
    server.client_with(&token("confined")).adopt(held).await.unwrap();
}

#[tokio::test]
async fn what_can_have_no_effect_in_the_flags_or_the_access_file_is_logged() {
    let files = Authority::new();
    let callers = "callers: [{name: a, role: admin, certificate: a, pools: ['*-pods'], owner_prefix: 'node/*'}]";
    let server = Server::start(&format!("--insecure --access-file {}", files.write("access.yaml", callers))).await;
    let warnings = ["--insecure has no effect", "without --tls-client-ca-file", "matches nothing", "is no wildcard"];
    assert_mentions(server.process.log(), &warnings);
}
