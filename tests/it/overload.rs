//! No caller can take the server down.

use std::{
    convert::Infallible,
    io::{Read, Write},
    net::TcpStream,
    time::Duration,
};

use cidrd::{AdoptRequest, AllocateRequest, PoolSpec, Reason, proto, proto::ipam_service_client::IpamServiceClient};
use futures::{StreamExt, future::join_all, stream};
use http_body_util::StreamBody;
use hyper::body::{Bytes, Frame};
use tonic::{Code, Status, body::Body, transport::Channel};
use tower::ServiceExt;

use crate::support::{PATIENCE, Server, assert_mentions, becomes, cidr, http_get, own_loopback};

/// Sends bytes as a call's body, which ends only if `is_whole`. Returns the status in the reply's headers.
async fn send(channel: Channel, method: &str, body: Bytes, is_whole: bool) -> Option<Status> {
    let end = stream::pending().take(usize::from(!is_whole));
    let frames = stream::iter([Ok::<_, Infallible>(Frame::data(body))]).chain(end);
    let request =
        http::Request::post(format!("/cidrd.v1.IpamService/{method}")).header("content-type", "application/grpc");
    let reply = channel.oneshot(request.body(Body::new(StreamBody::new(frames))).unwrap()).await.ok()?;
    Status::from_header_map(reply.headers())
}

fn framed(message: &[u8]) -> Bytes {
    [&[0][..], &(message.len() as u32).to_be_bytes(), message].concat().into()
}

/// A CreatePool of 4 MB, whose million empty `usage` entries would decode to hundreds of MB.
fn swelling_request() -> Bytes {
    let mut message = vec![0x0a];
    prost::encode_length_delimiter(3_900_000, &mut message).unwrap();
    message.extend([0xaa, 0x01, 0x00].repeat(1_300_000));
    framed(&message)
}

fn peak_mib(server: &Server) -> u64 {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.process.id())).unwrap();
    let line = status.lines().find(|line| line.starts_with("VmHWM")).unwrap();
    line.split_whitespace().nth(1).unwrap().parse::<u64>().unwrap() >> 10
}

#[tokio::test]
async fn a_malformed_or_swelling_message_is_refused_before_it_is_decoded() {
    let server = Server::start("").await;
    let before = peak_mib(&server);
    for (method, body, code, cause) in [
        ("CreatePool", swelling_request(), Code::InvalidArgument, "262144 entries"),
        ("Allocate", framed(b"\xff\xff"), Code::InvalidArgument, "request:"),
        ("Allocate", [framed(b""), framed(b"")].concat().into(), Code::InvalidArgument, "exactly one"),
        ("Allocate", Bytes::new(), Code::InvalidArgument, "exactly one"),
        ("Nothing", framed(b""), Code::Unimplemented, "no such method"),
    ] {
        let status = send(server.channel(), method, body, true).await.unwrap();
        assert_eq!(status.code(), code, "{status}");
        assert_mentions(status.message(), &[cause]);
    }
    let selector = "a,".repeat(1 << 20);
    let refusal = server.raw().watch(proto::WatchRequest { selector, ..Default::default() }).await.unwrap_err();
    assert_mentions(refusal.message(), &["selector", "limit of 4096"]);
    assert!(peak_mib(&server) < before + 64, "{before} MiB grew to {}", peak_mib(&server));
}

#[tokio::test]
#[ignore = "waits for the server's timeout; run tests/run"]
async fn a_connection_that_never_finishes_its_greeting_is_closed() {
    let server = Server::start("").await;
    let connect = |start: &[u8]| {
        let mut connection = TcpStream::connect(&server.address).unwrap();
        connection.set_read_timeout(Some(PATIENCE)).unwrap();
        connection.write_all(start).map(|()| connection).unwrap()
    };
    for mut connection in [&b""[..], b"P", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r", b"G"].map(connect) {
        assert_eq!(connection.read(&mut [0]).unwrap(), 0);
    }
}

#[tokio::test]
#[ignore = "needs curl; run tests/run"]
async fn overlapping_scrapes_each_have_every_series() {
    let address = format!("{}:17432", own_loopback());
    let server = Server::start(&format!("--metrics-listen {address}")).await;
    let client = server.client();
    let pools = (0..250).map(|at| PoolSpec::new(format!("p{at}"), [cidr(&format!("10.{at}.0.0/16"))]));
    join_all(pools.map(|spec| client.create_pool(spec))).await;
    let count = || http_get(&format!("http://{address}/metrics")).unwrap().matches("\ncidrd_pool_blocks{").count();
    std::thread::scope(|threads| {
        for _ in 0..6 {
            threads.spawn(|| (0..5).for_each(|_| assert_eq!(count(), 250 * 6)));
        }
    });
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "takes a minute and a GiB; run tests/run"]
async fn with_every_limit_reached_at_once_the_server_stays_under_a_gib_and_answers() {
    let server = Server::start("--pool pods=10.0.0.0/8").await;
    let (client, address) = (server.client(), server.address.clone());
    let largest = |at: u32| {
        let mut request =
            AdoptRequest::new(format!("{:01024}", at % 1000), [std::net::IpAddr::from(at.to_be_bytes()).into()]);
        request.labels = (0..64).map(|key| (format!("k{key}"), "v".repeat(512))).collect();
        request
    };
    // A thousand of the largest allocations, changed until history is at its bound in bytes.
    stream::iter(0..5000).for_each_concurrent(50, async |at| drop(client.adopt(largest(at)).await.unwrap())).await;
    // A small window leaves what is unread in the server, and not in this process.
    let slow = || Channel::from_shared(server.url()).unwrap().initial_stream_window_size(1024).connect_lazy();

    let idle = |_| {
        let mut connection = TcpStream::connect(&address).unwrap();
        connection.write_all(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n\0\0\0\x04\0\0\0\0\0").map(|()| connection).unwrap()
    };
    raise_the_file_limit(&server);
    let _connections: Vec<_> = (0..8000).map(idle).collect();

    let mut exporter = IpamServiceClient::new(slow());
    let mut exports = Vec::new();
    while let Ok(export) = exporter.export(proto::ExportRequest::default()).await {
        exports.push(export);
    }
    assert_eq!(exports.len(), 128);

    let (mut watches, mut pages, mut uploads) = (Vec::new(), Vec::new(), tokio::task::JoinSet::new());
    for _ in 0..17 {
        let watcher = IpamServiceClient::new(slow());
        let watch = async |_| watcher.clone().watch(proto::WatchRequest::default()).await;
        watches.extend(join_all((0..1000).map(watch)).await.into_iter().flatten());
    }
    // The stalled exports and the idle watches fit side by side, until the watches have something to send.
    assert_eq!(watches.len(), 16_384);
    for at in 5000..5010 {
        client.adopt(largest(at)).await.unwrap();
    }
    for _ in 0..4 {
        let channel = slow();
        let page = |_| {
            let request = http::Request::post("/cidrd.v1.IpamService/ListAllocations");
            channel.clone().oneshot(request.body(Body::new(http_body_util::Full::new(framed(b"")))).unwrap())
        };
        pages.extend(join_all((0..200).map(page)).await);
    }
    let (almost_whole, swelling) = (framed(&vec![0; 4 << 20]).slice(..4 << 20), swelling_request());
    for _ in 0..4 {
        let channel = server.channel();
        for _ in 0..100 {
            let unfinished = send(channel.clone(), "Allocate", almost_whole.clone(), false);
            uploads.spawn(tokio::time::timeout(Duration::from_secs(15), unfinished));
        }
        join_all((0..20).map(|_| send(server.channel(), "CreatePool", swelling.clone(), true))).await;
    }
    uploads.join_all().await;

    let granted = async || client.allocate(AllocateRequest::new("web").pool("pods")).await.map_err(|it| it.reason());
    becomes(None::<Reason>, async || granted().await.err()).await;
    assert_mentions(server.process.log(), &["holds too much memory"]);
    println!("the server's peak was {} MiB", peak_mib(&server));
    assert!(peak_mib(&server) < 1024);
}

/// For this process and the server, whose soft limit may be 1,024.
fn raise_the_file_limit(server: &Server) {
    for process in [std::process::id(), server.process.id()] {
        crate::support::run(&mut crate::support::words("prlimit", &format!("--nofile=20000: --pid {process}")), "")
            .ok();
    }
}
