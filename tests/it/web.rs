//! The web page. `tests/browser/` has what Chromium does with it.

use std::{path::Path, process::Command};

use crate::support::{CIDRD, Server, assert_mentions, pki::Authority, run, words};

pub fn curl(line: &str) -> String {
    run(
        &mut words(
            "curl",
            &format!("--silent --show-error --globoff --noproxy * --write-out ' %{{http_code}}' {line}"),
        ),
        "",
    )
    .ok()
}

fn in_chromium(file: &str) {
    let files = Authority::new();
    files.issue("localhost");
    let mut node = Command::new("node");
    node.arg(file).current_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/browser"));
    node.env("CIDRD_PROGRAMS", Path::new(CIDRD).parent().unwrap()).env("CIDRD_CERTIFICATES", files.path(""));
    assert_mentions(run(&mut node, "").ok(), &["fail 0", "skipped 0"]);
}

#[test]
#[ignore = "needs Chromium and Node.js; run tests/run"]
fn every_view_and_change_works_in_chromium() {
    in_chromium("views.test.js");
}

#[test]
#[ignore = "needs Chromium and Node.js; run tests/run"]
fn in_chromium_other_origins_get_nothing_and_people_sign_in() {
    in_chromium("safety.test.js");
}

#[tokio::test]
#[ignore = "needs curl; run tests/run"]
async fn only_known_names_and_origins_are_answered_and_one_flag_turns_it_all_off() {
    let server = Server::start("--pool pods=10.32.0.0/12 --http-host ipam.example.com").await;
    let (url, form) = (server.url(), "/spaces/default/change/reserve -d pool=pods&owner=a&confirm=yes");
    let call = "/cidrd.v1.IpamService/ListPools -d {} -H Content-Type:application/json";
    for (line, status) in [
        ("/ -H Host:localhost:1", 200),
        ("/ -H Host:[::1]", 200),
        ("/ -H Host:IPAM.example.com", 200),
        ("/ -H Host:example.com", 403),
        ("/ -H Host:localhost.example.com", 403),
        ("/openapi.json -H Host:example.com --http2-prior-knowledge", 403),
        ("/nothing", 404),
        ("/spaces/%00/pools/%ff", 400),
        ("/spaces/default/pools/%20", 400),
        ("/spaces/default/pools/pods?map=192.168.0.0/24", 400),
        ("/spaces/default/search?q=a&at=yesterday", 400),
        (&format!("{call} -H Origin:{url}"), 200),
        (&format!("{call} -H Origin:null"), 403),
        (&format!("{call} -H Origin:{url}0"), 403),
        (&format!("{call} -H Sec-Fetch-Site:same-site"), 403),
        (form, 403),
        (&format!("{form} -H Origin:https://ipam.example.com:8443"), 403),
        (&format!("{form} -H Origin:{url} -H Transfer-Encoding:chunked"), 400),
        (&format!("{form}&ttl=18446744073709551615s1000ms -H Origin:{url}"), 400),
        (&format!("{form} -H Origin:https://ipam.example.com"), 303),
    ] {
        let reply = curl(&format!("--include {url}{line}"));
        assert!(reply.ends_with(&format!(" {status}")), "{line}: {reply}");
        assert_mentions(reply, &["default-src 'none'", "frame-ancestors 'none'", "nosniff"]);
    }

    let off = Server::start("--no-http").await;
    assert_ne!(run(&mut words("curl", &format!("--noproxy * {}", off.url())), "").code, Some(0));
    assert_eq!(curl(&format!("--http2-prior-knowledge {}{call}", off.url())), " 415");
    off.ctl("pool list").ok();
}

#[tokio::test]
#[ignore = "needs curl; run tests/run"]
async fn a_client_certificate_signs_in_at_the_name_in_the_servers_own() {
    let files = Authority::new();
    let (access, ca) =
        (files.write("access.yaml", "callers: [{name: ann, role: reader, certificate: ann}]"), files.path("ca.crt"));
    let flags = format!("{} --access-file {access} --tls-client-ca-file {ca}", files.flags("tls-", "cidrd.test"));
    let (server, (certificate, key)) = (Server::start(&flags).await, files.issue("ann"));
    for version in ["--http1.1", "--http2"] {
        let page =
            format!("{version} --cacert {ca} --connect-to cidrd.test:443:{} https://cidrd.test/", server.address);
        assert_mentions(curl(&page), &["Sign in", " 401"]);
        assert_mentions(curl(&format!("{page} --cert {certificate} --key {key}")), &[">ann<", " 200"]);
        assert_mentions(curl(&format!("{page} -H Host:other.test")), &["--http-host", " 403"]);
    }
}

#[tokio::test]
#[ignore = "needs curl; run tests/run"]
async fn the_longest_texts_leave_every_view_under_200_kilobytes() {
    let server = Server::start("--pool pods=10.32.0.0/16").await;
    let longest = |at: usize, bytes: usize| format!("{at:03}{}", "&".repeat(bytes - 3));
    let allocate = |at| {
        let mut request = cidrd::AllocateRequest::new(longest(at, if at % 2 == 0 { 200 } else { 1024 })).pool("pods");
        (request.description, request.labels) =
            (longest(at, 1024), (0..8).map(|key| (format!("k{key}"), longest(at, 512))).collect());
        request
    };
    server.client().transact((0..256).map(allocate)).await.unwrap();
    for path in ["", "/pools/pods", "/search?q=0", "/search?q=10.32.0.0/16", "/history"] {
        let page = curl(&format!("{}/spaces/default{path}", server.url()));
        assert!(page.ends_with(" 200") && page.len() < 200_000, "{path}: {} bytes", page.len());
    }
}
