//! Callers that are known by a token which an issuer has signed.

use std::{convert::Infallible, fs, sync::Arc};

use cidrd::{AllocateRequest, Filter, Reason, Revision};
use futures::TryStreamExt;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use serde_json::json;
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs},
};

use crate::support::{
    Server, assert_mentions, becomes, own_loopback,
    pki::Authority,
    signer::{DAEMON, Signer, now},
    site::{self, Site},
};

fn hosts_of(cluster: &str) -> String {
    format!("{{name: {cluster}, role: host, issuer: {cluster}, subject: '{DAEMON}', cluster: {cluster}, pools: [lan]}}")
}

/// The issuers east and west, whose keys are in files of those names.
async fn two_clusters(files: &Authority, east: &Signer, west: &Signer) -> Server {
    files.write("east", &Signer::keys(&[east]));
    files.write("west", &Signer::keys(&[west]));
    let issuers = "[{name: east, audience: cidrd, keys_file: east}, {name: west, audience: cidrd, keys_file: west}]";
    let access = files
        .write("access.yaml", &format!("issuers: {issuers}\ncallers: [{}, {}]", hosts_of("east"), hosts_of("west")));
    Server::start(&format!("--access-file {access} --pool lan=10.0.0.0/8")).await
}

async fn refusal(server: &Server, token: &str) -> Option<String> {
    let error = server.client_with(token).list_pools(None).await.err()?;
    assert_eq!(error.reason(), Reason::Unauthenticated, "{error}");
    Some(error.to_string())
}

#[tokio::test]
async fn a_token_counts_only_with_the_right_key_audience_time_and_subject() {
    let (files, east, west) = (Authority::new(), Signer::new(), Signer::new());
    let server = two_clusters(&files, &east, &west).await;
    let good = east.token(json!({}));
    let (header_and_claims, _) = good.rsplit_once('.').unwrap();
    let claims = header_and_claims.split_once('.').unwrap().1;
    for (token, problem) in [
        (east.token(json!({"aud": ["https://kubernetes.default.svc"]})), "audience"),
        (east.token(json!({"aud": null})), "\"aud\""),
        (east.token(json!({"exp": now() - 120})), "expired"),
        (east.token(json!({"exp": null})), "\"exp\""),
        (east.token(json!({"nbf": now() + 600})), "not valid yet"),
        (east.token(json!({"sub": "system:serviceaccount:shop:cidrd-cni"})), "no caller"),
        (east.token(json!({"kubernetes.io": null})), "name its Node"),
        (east.token_of_type("logout+jwt", json!({})), "no credential"),
        (east.token_of("node1/x"), "name its Node"),
        (Signer::new().token(json!({})), "has the key"),
        (format!("{header_and_claims}.{}", west.token_of("other").rsplit_once('.').unwrap().1), "has the key"),
        // {"alg":"none"} and {"alg":"HS256"}.
        (format!("eyJhbGciOiJub25lIn0.{claims}."), "not known"),
        (format!("eyJhbGciOiJIUzI1NiJ9.{claims}.AAAA"), "has the key"),
    ] {
        assert_mentions(refusal(&server, &token).await.expect(problem), &[problem]);
    }

    // The two clusters give themselves one name, and their Nodes too.
    let grant = AllocateRequest::new("cni/east/node1/h/net/c/eth0").pool("lan");
    let denied = server.client_with(&west.token(json!({}))).allocate(grant.clone()).await.unwrap_err();
    assert_eq!(denied.reason(), Reason::PermissionDenied);
    server.client_with(&good).allocate(grant).await.unwrap();
    let history = server.client_with(&good).list_history(&Filter::default().owner_prefix("cni/"), None, None).await;
    assert_eq!(history.unwrap().events.last().unwrap().caller, "east/node1");
}

#[tokio::test]
async fn a_new_key_counts_at_once_and_a_withdrawn_one_ends_its_watches() {
    let (files, old, new, west) = (Authority::new(), Signer::new(), Signer::new(), Signer::new());
    let server = two_clusters(&files, &old, &west).await;
    let mut watch = server.client_with(&old.token(json!({}))).watch(Filter::all_spaces(), Some(Revision::new("", 0)));
    watch.try_next().await.unwrap();

    files.write("east", &Signer::keys(&[&old, &new]));
    assert_eq!(refusal(&server, &new.token(json!({}))).await, None);
    files.write("east", &Signer::keys(&[&new]));
    assert_eq!(watch.try_collect::<Vec<_>>().await.unwrap_err().reason(), Reason::Unauthenticated);

    files.write("west", &Signer::keys(&[&new]));
    becomes(true, async || {
        refusal(&server, &new.token(json!({}))).await.is_some_and(|it| it.contains("proves neither"))
    })
    .await;

    // The last key goes too, and one that is only for encrypting does not stand in for it.
    files.write("west", &Signer::keys(&[]));
    becomes(None, async || refusal(&server, &new.token_of_type("at+JWT", json!({}))).await).await;
    files.write("east", &Signer::keys(&[&new]).replace("\"kty\"", "\"key_ops\":[\"encrypt\"],\"kty\""));
    becomes(true, async || refusal(&server, &new.token(json!({}))).await.is_some_and(|it| it.contains("has the key")))
        .await;
}

#[tokio::test]
async fn an_access_file_that_would_let_any_pod_or_cluster_pass_for_a_host_is_refused() {
    let files = Authority::new();
    files.write("keys", &Signer::keys(&[&Signer::new()]));
    let issuer = |name| format!("{{name: {name}, audience: cidrd, keys_file: keys}}");
    let (east, both) = (issuer("east"), format!("{}, {}", issuer("east"), issuer("west")));
    for (issuers, callers, problem) in [
        (&*east, hosts_of("east").replace("subject", "group"), "an issuer and a subject"),
        (&east, hosts_of("east").replace(", pools: [lan]", ""), "needs cluster and pools"),
        (&east, hosts_of("west"), "issuers has no \"west\""),
        (
            &both,
            format!("{}, {}", hosts_of("east"), hosts_of("west").replace("cluster: west", "cluster: east")),
            "two issuers",
        ),
        ("{name: east, audience: cidrd, keys_url: 'http://127.0.0.1/keys'}", hosts_of("east"), "https://"),
        ("{name: east, audience: cidrd, keys_file: ca.crt}", hosts_of("east"), "not a JSON Web Key Set"),
        ("{name: east, keys_file: keys}", hosts_of("east"), "line 1 is not valid"),
    ] {
        let access = files.write("access.yaml", &format!("issuers: [{issuers}]\ncallers: [{callers}]"));
        Server::spawn("127.0.0.1:0", files.path("data").as_ref(), &format!("--access-file {access}"))
            .fails_with(&[problem])
            .await;
    }
}

/// Serves an OpenID configuration and its keys. Returns the provider's URL.
async fn provider(files: &Authority, keys: String) -> (String, tokio::task::JoinHandle<()>) {
    let address = own_loopback();
    let (url, (certificate, key)) = (format!("https://{address}:17443"), files.issue(&address.to_string()));
    let config =
        ServerConfig::builder_with_provider(aws_lc_rs::default_provider().into()).with_safe_default_protocol_versions();
    let (certificate, key) = (cidrd::pem::read_certificates(certificate.as_ref()), cidrd::pem::read_key(key.as_ref()));
    let config = config.unwrap().with_no_client_auth().with_single_cert(certificate.unwrap(), key.unwrap()).unwrap();
    let (tls, listener) =
        (TlsAcceptor::from(Arc::new(config)), tokio::net::TcpListener::bind((address, 17443)).await.unwrap());
    let configuration = json!({"issuer": url, "jwks_uri": format!("{url}/keys")}).to_string();
    let task = tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let service = service_fn(async |request: http::Request<_>| {
                let is_discovery = request.uri().path() == "/.well-known/openid-configuration";
                Ok::<_, Infallible>(http::Response::new(if is_discovery {
                    configuration.clone()
                } else {
                    keys.clone()
                }))
            });
            let Ok(socket) = tls.accept(socket).await else { continue };
            http1::Builder::new().keep_alive(false).serve_connection(TokioIo::new(socket), service).await.ok();
        }
    });
    (url, task)
}

#[tokio::test(flavor = "multi_thread")]
async fn people_are_known_by_a_providers_groups_also_after_a_start_while_it_is_away() {
    let (files, signer) = (Authority::new(), Signer::new());
    let (url, provider) = provider(&files, Signer::keys(&[&signer])).await;
    let issuers = format!("[{{name: sso, audience: cidrd, url: '{url}', ca_file: ca.crt, subject_claim: email}}]");
    let access = files.write(
        "access.yaml",
        &format!("issuers: {issuers}\ncallers: [{{name: net, role: admin, issuer: sso, group: net}}]"),
    );
    let mut server = Server::start(&format!("--access-file {access} --pool lan=10.0.0.0/8")).await;
    let person = |key: &str, value| {
        let mut claims = json!({"iss": url, "email": "ops@example.com", "groups": ["all", "net"]});
        claims[key] = value;
        signer.token(claims)
    };
    let member = person("email_verified", json!(true));
    becomes(None, async || refusal(&server, &member).await).await;
    for (token, problem) in [
        (person("groups", json!(["all"])), "no caller"),
        (person("email_verified", json!(false)), "not verified"),
        (person("iss", json!("https://other.example.com")), "issuer is not"),
    ] {
        assert_mentions(refusal(&server, &token).await.expect(problem), &[problem]);
    }

    becomes(true, async || server.process.log().contains("read an issuer's keys")).await;
    provider.abort();
    server.restart().await;
    let client = server.client_with(&member);
    client.allocate(AllocateRequest::new("a").pool("lan")).await.unwrap();
    let history = client.list_history(&Filter::default().owner("a"), None, None).await.unwrap();
    assert_eq!(history.events[0].caller, "net/ops@example.com");
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs kube-apiserver; run tests/run"]
async fn of_a_real_clusters_tokens_only_the_daemons_count_and_they_do_while_it_is_away() {
    let (files, mut east) = (Authority::new(), Site::start("east").await);
    let mut server = site::server(&[&east], &files).await;
    let host = east.host("n1", &server).await;
    assert_eq!(host.add("a", ""), "10.1.0.2/24");
    let of_any_pod = east.token("default", "default", "n1");
    assert_mentions(refusal(&server, of_any_pod.trim()).await.unwrap(), &["system:serviceaccount:default:default"]);
    let for_the_api_server = fs::read_to_string(files.path("east")).unwrap();
    assert_mentions(refusal(&server, for_the_api_server.trim()).await.unwrap(), &["audience"]);

    east.cluster.api_server.kill();
    server.restart().await;
    assert_eq!(host.add("b", ""), "10.1.0.3/24");
}
