//! The API as JSON and binary protobuf over HTTP, through curl, `buf curl` and schemathesis.

use serde_json::{Value, json};

use crate::{
    support::{Ran, Server, assert_mentions, manual::examples, pki::Authority, run, words},
    task_pages::shell,
    web::curl,
};

const POOL: &str = "--pool pods=10.32.0.0/24";

/// The status and the body.
fn post(server: &Server, method: &str, rest: &str) -> (u16, Value) {
    let reply = curl(&format!("{}/cidrd.v1.IpamService/{method} {rest}", server.url()));
    let (body, status) = reply.rsplit_once(' ').unwrap();
    (status.parse().unwrap(), serde_json::from_str(body).expect(body))
}

/// It sends binary protobuf.
fn buf_curl(server: &Server, method: &str, flags: &str, requests: &str) -> Ran {
    let schema = concat!(env!("CARGO_MANIFEST_DIR"), "/proto");
    let line = format!(
        "curl --schema {schema} --protocol connect {flags} -d @- {}/cidrd.v1.IpamService/{method}",
        server.url()
    );
    run(words("buf", &line).env("NO_PROXY", "*"), requests)
}

/// A unary call, a download and an upload.
pub fn serves_connect(server: &Server, empty: &Server) {
    let (status, reply) = post(server, "Allocate", r#"--json '{"owner": "a", "pool": "pods"}'"#);
    assert_eq!((status, &reply["allocation"]["blocks"][0]["cidr"]), (200, &json!("10.32.0.0/24")));
    assert_mentions(buf_curl(server, "GetAllocation", "", r#"{"owner": "a"}"#).ok(), &["10.32.0.0/24"]);
    let refusal = buf_curl(server, "Allocate", "", r#"{"owner": "b", "pool": "pods"}"#);
    assert_mentions(refusal.stderr, &["resource_exhausted", "POOL_EXHAUSTED"]);
    let backup = buf_curl(server, "Export", "--http2-prior-knowledge", "{}").ok();
    assert_eq!(buf_curl(empty, "Import", "", &backup).json()["allocations"], "1");
    assert_mentions(
        buf_curl(server, "Watch", "", r#"{"revision": "1", "epoch": "other"}"#).stderr,
        &["REVISION_UNAVAILABLE"],
    );
    assert_mentions(
        buf_curl(server, "Watch", "--timeout 2s", r#"{"revision": "0"}"#).stdout,
        &["EVENT_TYPE_ALLOCATED"],
    );
    assert_mentions(curl(&format!("{}/spaces/default/pools/pods", server.url())), &["held by a", " 200"]);
}

#[tokio::test]
#[ignore = "needs curl and buf; run tests/run"]
async fn calls_and_streams_speak_connect_and_errors_can_be_read_without_protobuf() {
    let (server, empty) = tokio::join!(Server::start(POOL), Server::start(""));
    serves_connect(&server, &empty);
    let large = server.scratch.path().join("large.json");
    std::fs::write(&large, format!(r#"{{"operations": [{}{{}}]}}"#, "{},".repeat(2 << 20))).unwrap();
    let large = format!("--json @{}", large.display());
    for (method, rest, status, reason) in [
        ("Allocate", r#"--json '{"owner": "b", "pool": "pods"}'"#, 429, "POOL_EXHAUSTED"),
        ("GetPool", r#"--json '{"name": "none"}'"#, 404, "POOL_NOT_FOUND"),
        ("CreatePool", r#"--json '{"pool": {"name": "pods", "ranges": ["10.0.0.0/24"]}}'"#, 409, "POOL_EXISTS"),
        ("DeletePool", r#"--json '{"name": "pods"}'"#, 400, "POOL_IN_USE"),
        ("Allocate", r#"--json '{"ower": "b"}'"#, 400, "INVALID_VALUE"),
        ("ListPools", "--json '{} {}'", 400, "INVALID_VALUE"),
        ("Allocate", &large, 400, "LIMIT_EXCEEDED"),
        ("Transact", &large, 400, "LIMIT_EXCEEDED"),
        ("Release", "-d owner=a", 415, "INVALID_VALUE"),
        ("Release", r#"-d '{"owner": "a"}' -H Content-Type:text/plain"#, 415, "INVALID_VALUE"),
        ("Watch", "--json {}", 415, "INVALID_VALUE"),
        ("ListPools", "--json {} -H Content-Encoding:gzip", 501, ""),
        ("Nothing", "--json {}", 404, ""),
    ] {
        let (got, error) = post(&server, method, rest);
        assert_eq!(
            (got, error["details"][0]["debug"]["reason"].as_str().unwrap_or_default()),
            (status, reason),
            "{error}"
        );
    }
    let cut = server.scratch.path().join("cut");
    std::fs::write(&cut, b"\0\0\0\0\x09{").unwrap();
    let stream = format!("-H Content-Type:application/connect+json --data-binary @{}", cut.display());
    let watch = format!("--silent --noproxy * {}/cidrd.v1.IpamService/Watch {stream}", server.url());
    let reply = words("curl", &watch).output().unwrap();
    assert_mentions(String::from_utf8_lossy(&reply.stdout), &["invalid_argument", "ends inside a message"]);
    let (_, error) = post(&server, "GetPool", r#"--json '{"name": "none"}'"#);
    assert_eq!(
        (&error["code"], &error["details"][0]["debug"]["metadata"]),
        (&json!("not_found"), &json!({"pool": "none"}))
    );
}

#[tokio::test]
#[ignore = "needs curl; run tests/run"]
async fn json_keeps_to_the_access_file_and_takes_no_cookie() {
    let files = Authority::new();
    let access = files.write("access.yaml", "callers: [{name: ann, role: reader, token: the-token-of-ann}]");
    let server = Server::start(&format!("--access-file {access}")).await;
    for (method, header, status) in [
        ("ListPools", "Authorization: Bearer the-token-of-ann", 200),
        ("Release", "Authorization: Bearer the-token-of-ann", 403),
        ("ListPools", "Cookie: cidrd_token=the-token-of-ann", 401),
    ] {
        assert_eq!(post(&server, method, &format!("--json {{}} -H '{header}'")).0, status, "{header}");
    }
}

#[tokio::test]
#[ignore = "needs schemathesis; run tests/run"]
async fn every_call_keeps_to_the_openapi_description() {
    let server = Server::start(POOL).await;
    let url = format!("{}/openapi.json", server.url());
    let description: Value = serde_json::from_str(curl(&url).trim_end_matches(" 200")).unwrap();
    assert_eq!(description["paths"].as_object().unwrap().len(), cidrd::proto::methods().count());
    assert_mentions(
        &description["paths"]["/cidrd.v1.IpamService/Allocate"]["post"]["description"],
        &["POOL_EXHAUSTED"],
    );
    assert_mentions(
        &description["components"]["schemas"]["BlockRequest"]["properties"]["cidr"],
        &["Exactly this block"],
    );
    // It cannot frame the messages of a stream.
    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance";
    let line = format!("run {url} --include-tag calls --checks {checks} --phases fuzzing --max-examples 15 --seed 1");
    let mut schemathesis = words("schemathesis", &line);
    run(schemathesis.env("NO_PROXY", "*").current_dir(&server.scratch), "").ok();
}

#[tokio::test]
#[ignore = "needs curl; run tests/run"]
async fn the_pages_on_json_and_on_the_web_page_print_what_they_show() {
    let server = Server::start("--pool pods=172.16.0.0/12").await;
    let mut steps = [examples("json.md", "JSON", "Streams"), examples("web.md", "Look around", "What it")].concat();
    for step in &mut steps {
        step.commands =
            step.commands.replace("127.0.0.1:7431", &server.address).replace("curl ", "curl --noproxy '*' ");
        step.commands = step.commands.replace("examples/", concat!(env!("CARGO_MANIFEST_DIR"), "/examples/"));
    }
    shell(&server).follow(&steps).await;
}
