//! What a host's token may change.

use cidrd::{
    AdoptRequest, AllocateRequest, Filter, Labels, Operation, Reason, ReleaseRequest, TransferRequest,
    UpdateAllocationRequest,
};

use crate::support::{
    PATIENCE, Server, assert_mentions, cidr,
    pki::Authority,
    signer::{DAEMON, Signer},
    site::ROOT,
};

const OWN: &str = "cni/east/n1/h/net/c/eth0";
const OTHERS: &str = "cni/east/n10/h/net/c/eth0";
const STABLE: &str = "cni-stable/east/shop/pod/db-0/net";

/// A server that trusts the hosts of the cluster east, with their pools `lan` and `blocks`.
pub async fn server(files: &Authority, signer: &Signer) -> Server {
    files.write("keys", &Signer::keys(&[signer]));
    let bounds = "cluster: east, spaces: [default], pools: [lan, blocks]";
    let host = format!("{{name: host, role: host, issuer: east, subject: '{DAEMON}', {bounds}}}");
    let hosts = files.write(
        "hosts.yaml",
        &format!("issuers: [{{name: east, audience: cidrd, keys_file: keys}}]\ncallers: [{host}]"),
    );
    let people = files.write("people.yaml", &format!("callers: [{{name: root, role: admin, token: {ROOT}}}]"));
    let server = Server::start(&format!("--access-file {hosts} --access-file {people}")).await;
    std::fs::write(server.scratch.path().join("root"), ROOT).unwrap();
    for pool in ["lan 10.1.0.0/24 --kind addresses", "blocks 10.2.0.0/16", "east-pods 10.3.0.0/16"] {
        server.ctl(&format!("pool create {pool} --token-file root")).ok();
    }
    server
}

fn adopt(owner: &str, block: &str) -> AdoptRequest {
    let mut request = AdoptRequest::new(owner, [cidr(block)]);
    (request.refuse_overlap, request.keep_held) = (true, true);
    request
}

fn relabel(owner: &str, labels: &[&str]) -> UpdateAllocationRequest {
    let mut request = UpdateAllocationRequest::new(owner);
    request.labels = Some(Labels::from_iter(labels.iter().map(|&key| (key, "x"))));
    request
}

#[tokio::test]
async fn a_host_changes_only_what_is_its_nodes_and_only_in_its_pools() {
    let (files, signer) = (Authority::new(), Signer::new());
    let server = server(&files, &signer).await;
    for request in [
        adopt(OWN, "10.1.0.11"),
        adopt(OTHERS, "10.1.0.12"),
        adopt(STABLE, "10.1.0.13").label("n2/used-by", "x"),
        adopt("cni/gateway/10.1.0.1", "10.1.0.1"),
        adopt("node/east/n1", "10.3.1.0/24"),
        adopt("node/east/n2", "10.3.2.0/24"),
    ] {
        server.client_with(ROOT).adopt(request).await.unwrap();
    }
    let host = server.client_with(&signer.token_of("n1")).validate_only(true);
    let (new, new_stable) = ("cni/east/n1/h/net/d/eth0", "cni-stable/east/shop/vm/new/net");
    let grant = |owner, pool| AllocateRequest::new(owner).pool(pool);

    let allowed: [Operation; 8] = [
        grant(new, "lan").into(),
        grant("cni-block/east/n1/h/net", "blocks").into(),
        grant(new_stable, "lan").label("n1/used-by", "x").into(),
        adopt(new, "10.1.0.50").into(),
        adopt(new_stable, "10.1.0.50").into(),
        adopt("cni/gateway/10.1.0.1", "10.1.0.1").into(),
        ReleaseRequest::new(OWN).into(),
        relabel(STABLE, &["n1/used-by", "n2/used-by"]).into(),
    ];
    for operation in allowed {
        host.transact([operation]).await.unwrap();
    }
    let denied: [Operation; 21] = [
        grant(OTHERS, "lan").into(),
        grant("cni/west/n1/h/net/c/eth0", "lan").into(),
        grant("web", "lan").into(),
        grant(new, "east-pods").into(),
        grant(STABLE, "lan").uid("mine").label("n1/used-by", "x").into(),
        grant(new_stable, "lan").label("n2/used-by", "x").into(),
        grant(new_stable, "lan").ttl(PATIENCE).into(),
        AdoptRequest::new(new, [cidr("10.1.0.50")]).into(),
        adopt(new, "10.3.9.0/24").into(),
        adopt(new, "192.0.2.1").into(),
        adopt("cni/gateway/10.1.0.50", "10.1.0.50").into(),
        adopt("node/east/n1", "10.3.1.0/24").into(),
        ReleaseRequest::new(OTHERS).into(),
        ReleaseRequest::new(STABLE).into(),
        ReleaseRequest::new("node/east/n1").into(),
        ReleaseRequest::new("cni/gateway/10.1.0.1").into(),
        relabel(STABLE, &["n1/used-by"]).into(),
        relabel(STABLE, &["n2/used-by", "cidrd.io/workload"]).into(),
        UpdateAllocationRequest::new(STABLE).ttl(PATIENCE).into(),
        TransferRequest::new(STABLE, new).into(),
        TransferRequest::new(OWN, new_stable).into(),
    ];
    for operation in denied {
        let outcome = host.transact([operation.clone()]).await;
        assert_eq!(outcome.map_err(|error| error.reason()).err(), Some(Reason::PermissionDenied), "{operation:?}");
    }
    assert_eq!(host.adopt(adopt(new, "10.1.0.12")).await.unwrap_err().reason(), Reason::BlockTaken);
    assert_eq!(host.report_nodes("east", Vec::new()).await.unwrap_err().reason(), Reason::PermissionDenied);
    let seen = host.list_allocations(&Filter::all_spaces()).await.unwrap().items.into_iter().map(|held| held.owner);
    assert_eq!(Vec::from_iter(seen), [STABLE, OWN, "cni/gateway/10.1.0.1", "node/east/n1"]);
}

#[tokio::test]
async fn a_cooling_address_does_not_show_a_host_whose_it_was() {
    let (files, signer) = (Authority::new(), Signer::new());
    let server = server(&files, &signer).await;
    for line in ["pool update lan --cooldown 1h", "adopt cni/west/secret 10.1.0.7", "release cni/west/secret"] {
        server.ctl(&format!("{line} --token-file root")).ok();
    }
    std::fs::write(server.scratch.path().join("host"), signer.token_of("n1")).unwrap();
    let whois = |token| {
        let ran = server.ctl(&format!("whois 10.1.0.7 --token-file {token}"));
        ran.stdout + &ran.stderr
    };
    assert_mentions(whois("root"), &["cooling", "secret"]);
    assert!(whois("host").contains("cooling") && !whois("host").contains("secret"), "{}", whois("host"));
}
