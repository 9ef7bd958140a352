//! cidrctl through a proxy, which plays a server from before transactions or slips in another caller's change.

use std::sync::Arc;

use cidrd::proto;
use http_body_util::{BodyExt, Full};
use hyper::{body::Incoming, server::conn::http2, service::service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use prost::Message;
use tonic::body::Body;
use tower::ServiceExt;

use crate::support::{CIDRCTL, Server, assert_mentions, run, words};

/// Returns the flag that leads to it. `edit` may change a call's message. If it gives `None`, the RPC is unknown.
async fn proxy(server: &Server, edit: impl Fn(&str, &[u8]) -> Option<Vec<u8>> + Send + Sync + 'static) -> String {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let (address, channel, edit) = (listener.local_addr().unwrap(), server.channel(), Arc::new(edit));
    let service = service_fn(move |request: http::Request<Incoming>| {
        let (channel, edit) = (channel.clone(), edit.clone());
        async move {
            let (head, body) = request.into_parts();
            let frame = body.collect().await.unwrap().to_bytes();
            let Some(message) = edit(head.uri.path().rsplit('/').next().unwrap(), &frame[5..]) else {
                return Ok(tonic::Status::unimplemented("").into_http());
            };
            let frame = [&[0][..], &(message.len() as u32).to_be_bytes(), &message].concat();
            channel.oneshot(http::Request::from_parts(head, Body::new(Full::new(frame.into())))).await
        }
    });
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            tokio::spawn(
                http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(socket), service.clone()),
            );
        }
    });
    format!("--server http://{address}")
}

/// Runs a cidrctl command past the proxy.
fn meanwhile(server: &Server, line: &str) -> impl Fn() + use<> {
    let line = format!("{line} --timeout 60s --server {}", server.url());
    move || drop(run(&mut words(CIDRCTL, &line), "").ok())
}

fn as_before_transactions(method: &str, message: &[u8]) -> Option<Vec<u8>> {
    match method {
        "Transact" | "Transfer" | "UpdateAllocation" => None,
        "Adopt" => {
            let request = proto::AdoptRequest::decode(message).unwrap();
            Some(proto::AdoptRequest { refuse_overlap: false, keep_held: false, ..request }.encode_to_vec())
        }
        _ => Some(message.to_vec()),
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_older_server_is_not_trusted_with_address_order_and_still_gets_a_map() {
    let server = Server::start("").await;
    for command in ["pool create dual 10.0.0.0/22 fd00::/48", "allocate b --pool dual", "allocate a --pool dual"] {
        server.ctl(command).ok();
    }
    let old = proxy(&server, |method, message| match method {
        "ListFreeBlocks" => None,
        "ListAllocations" => {
            let request = proto::ListAllocationsRequest::decode(message).unwrap();
            Some(proto::ListAllocationsRequest { order: 0, ..request }.encode_to_vec())
        }
        // A lookup of the past has no explanation, as none had before.
        "Lookup" => {
            let (request, time) = (proto::LookupRequest::decode(message).unwrap(), std::time::SystemTime::now());
            Some(proto::LookupRequest { time: Some(time.into()), ..request }.encode_to_vec())
        }
        _ => Some(message.to_vec()),
    })
    .await;
    for command in ["list --pool dual --sort address", "tree 10.0.0.0/8"] {
        server.ctl(&format!("{command} {old}")).fails(9, &["cannot sort by address"]);
    }
    assert_mentions(server.ctl(&format!("map dual {old}")).ok(), &["  ##..\n"]);
    assert_mentions(server.ctl(&format!("whois 10.0.3.1 {old}")).stderr, &["does not say what the address is"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_older_server_gets_bulk_changes_one_by_one_and_nothing_that_it_would_drop() {
    let server = Server::start("--pool pods=10.0.0.0/16").await;
    let old = proxy(&server, as_before_transactions).await;
    let sheet = "owner,cidr\na,10.0.1.0/24\nb,10.0.2.0/24\n";
    for (line, input) in [
        ("allocate a --pool pods --ttl 1h", ""),
        ("allocate a --pool pods --description x", ""),
        ("adopt a 10.0.1.0/24 --ttl 1h", ""),
        ("adopt -f - --description x", sheet),
        ("pool create lab 10.1.0.0/16 --description x", ""),
        ("pool update pods --description x", ""),
        ("apply -f -", "pools: [{name: lab, ranges: [10.1.0.0/16], description: x}]"),
        ("update a --ttl 1h", ""),
        ("transfer a b", ""),
    ] {
        server.ctl_with(&format!("{line} {old}"), input).fails(9, &["upgrade it"]);
    }
    assert_eq!(server.ctl("list -o json").json()["revision"], "1");

    assert_mentions(server.ctl_with(&format!("adopt -f - {old}"), sheet).stderr, &["not atomic"]);
    server
        .ctl(&format!("adopt c 10.0.1.0/25 --refuse-overlap {old}"))
        .fails(4, &["\"a\" holds", "nothing was adopted"]);
    let overlapping = "owner,cidr\nd,10.0.9.0/24\nc,10.0.1.0/25\n";
    server.ctl_with(&format!("adopt -f - --refuse-overlap {old}"), overlapping).fails(2, &["row 3", "\"a\" holds"]);
    assert_eq!(Vec::from_iter(server.held().await.into_keys()), ["a", "b"]);
    assert_mentions(server.ctl(&format!("release --pool pods --yes {old}")).stderr, &["not atomic", "released 2"]);
    assert_eq!(server.held().await.len(), 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_overlap_that_an_older_server_records_after_the_dry_run_is_a_failure() {
    let server = Server::start("--pool pods=10.0.0.0/16").await;
    let rival = meanwhile(&server, "allocate rival --pool pods");
    let old = proxy(&server, move |method, message| {
        if method == "Adopt" && !proto::AdoptRequest::decode(message).unwrap().validate_only {
            rival();
        }
        as_before_transactions(method, message)
    })
    .await;
    server.ctl(&format!("adopt a 10.0.0.0/24 --refuse-overlap {old}")).fails(4, &["has recorded the conflict"]);
}

/// Has another command run after every check, just before the transaction itself.
async fn raced_by(server: &Server, line: &str) -> String {
    let rival = meanwhile(server, line);
    proxy(server, move |method, message| {
        if method == "Transact" && !proto::TransactRequest::decode(message).unwrap().validate_only {
            rival();
        }
        Some(message.to_vec())
    })
    .await
}

#[tokio::test(flavor = "multi_thread")]
async fn a_row_that_is_refused_after_its_check_is_named_and_no_row_is_recorded() {
    let server = Server::start("--pool pods=10.0.0.0/16").await;
    let raced = raced_by(&server, "adopt b 10.0.7.0/24").await;
    let sheet = "owner,cidr\na,10.0.1.0/24\n\nb,10.0.2.0/24\n";
    server.ctl_with(&format!("adopt -f - {raced}"), sheet).fails(4, &["nothing was changed", "row 4: ", "10.0.7.0/24"]);
    assert_eq!(Vec::from_iter(server.held().await.into_keys()), ["b"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_allocation_that_changes_after_it_was_listed_is_not_released() {
    let server = Server::start("--pool pods=10.0.0.0/16").await;
    server.ctl_with("adopt -f -", "owner,cidr\na,10.0.1.0/24\nb,10.0.2.0/24\n").ok();
    let raced = raced_by(&server, "update b --label keep=yes").await;
    server.ctl(&format!("release --pool pods --yes {raced}")).fails(4, &["were not released: b"]);
    assert_eq!(Vec::from_iter(server.held().await.into_keys()), ["b"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn apply_changes_nothing_if_what_it_read_has_changed_meanwhile() {
    let before = "name: net\npools: [{name: a, ranges: [10.1.0.0/16]}, {name: b, ranges: [10.2.0.0/16]}]";
    let after = "name: net\npools: [{name: a, ranges: [10.1.0.0/16], strategy: pack}]\n\
                 reservations: [{owner: vpn, blocks: [10.1.0.0/24]}]";
    for (line, code, problem) in [
        ("pool update a --cooldown 1h", 4, "meanwhile"),
        ("pool update b --remove-label cidrd.io/plan", 4, "meanwhile"),
        ("allocate rival --pool b", 6, "still holds"),
        ("allocate rival --pool a", 4, "\"rival\" holds"),
        ("adopt vpn 10.9.0.0/24", 4, "10.9.0.0/24"),
    ] {
        let server = Server::start("").await;
        server.ctl_with("apply -f -", before).ok();
        let rival = meanwhile(&server, line);
        let via = proxy(&server, move |method, message| {
            if method == "Transact" {
                rival();
            }
            Some(message.to_vec())
        })
        .await;
        server.ctl_with(&format!("apply -f - --prune {via}"), after).fails(code, &[problem, "nothing was changed"]);
        assert_eq!(server.ctl("list -o json").json()["revision"], "3");
    }
}
