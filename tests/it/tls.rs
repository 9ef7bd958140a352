//! TLS, client certificates, and connections that misbehave.

use std::{fs, io::Write, net::TcpStream};

use cidrd::{Client, Credentials, Filter};
use futures::StreamExt;
use tokio::time::timeout;

use crate::support::{
    CIDRD, PATIENCE, Process, Ran, Server, assert_mentions, becomes, pki::Authority, plugin::Network, run, words,
};

const TOKEN: &str = "a-token-of-some-length";

async fn server(ca: &Authority) -> Server {
    let callers =
        format!("callers: [{{name: ann, role: admin, certificate: ann}}, {{name: bo, role: admin, token: {TOKEN}}}]");
    let (access, roots) = (ca.write("access.yaml", &callers), ca.path("ca.crt"));
    let flags = format!("--tls-client-ca-file {roots} --access-file {access} --pool pods=10.0.0.0/16");
    Server::start(&format!("{flags} {}", ca.flags("tls-", "cidrd"))).await
}

fn list(server: &Server, trusted: &Authority, flags: &str) -> Ran {
    let (address, roots) = (&server.address, trusted.path("ca.crt"));
    server.ctl(&format!("pool list --server https://{address} --ca-file {roots} --server-name cidrd {flags}"))
}

#[tokio::test]
async fn only_a_current_certificate_of_a_known_caller_gets_in() {
    let (ca, foreign) = (Authority::new(), Authority::new());
    let server = server(&ca).await;
    let refused = |trusted, flags: &str, cause| {
        let ran = list(&server, trusted, &format!("--timeout 1s {flags}"));
        assert_ne!(ran.code, Some(0));
        assert_mentions(ran.stderr, &[cause]);
    };
    assert_mentions(list(&server, &ca, &ca.flags("", "ann")).ok(), &["pods"]);
    list(&server, &ca, &format!("--token-file {}", ca.write("token", TOKEN))).ok();
    refused(&ca, "", "needs a bearer token or a client certificate");
    refused(&ca, &ca.flags("", "eve"), "no caller in the access file");
    refused(&ca, &foreign.flags("", "ann"), "does not trust the client certificate");
    let (certificate, key) = ca.issue_until("ann", 2001);
    refused(&ca, &format!("--cert-file {certificate} --key-file {key}"), "expired");
    refused(&foreign, &ca.flags("", "ann"), "invalid peer certificate");
    assert_ne!(server.ctl("pool list --timeout 1s").code, Some(0), "plain text is served");

    let network = Network::new(&server, "node-block").with("ipam pool", "pods").with("ipam serverName", "cidrd");
    let (certificate, key) = ca.issue("ann");
    let network =
        network.with("ipam server", format!("https://{}", server.address)).with("ipam caFile", ca.path("ca.crt"));
    assert_eq!(network.with("ipam certFile", certificate).with("ipam keyFile", key).add("a"), "10.0.0.2/24");
}

#[tokio::test]
async fn a_new_certificate_is_served_without_a_restart() {
    let (old, new) = (Authority::new(), Authority::new());
    let mut server = server(&old).await;
    let token = format!("--timeout 1s --token-file {}", old.write("token", TOKEN));
    let (certificate, key) = new.issue("cidrd");
    old.write("cidrd.crt", &fs::read_to_string(certificate).unwrap());
    server.process.logs("is not the key of").await;
    becomes(Some(0), async || list(&server, &old, &token).code).await;
    old.write("cidrd.key", &fs::read_to_string(key).unwrap());
    becomes(Some(0), async || list(&server, &new, &token).code).await;
}

#[tokio::test]
async fn an_open_connection_loses_a_dropped_authority_and_takes_up_a_renewed_certificate() {
    let (old, new) = (Authority::new(), Authority::new());
    let server = server(&old).await;
    let read = |path: String| fs::read_to_string(path).unwrap();
    let (certificate, key) = old.issue("ann");
    let mut credentials = Credentials::default();
    (credentials.cert_file, credentials.key_file) = (Some(certificate.into()), Some(key.into()));
    credentials.ca_file = Some(old.write("servers.crt", &read(old.path("ca.crt"))).into());
    credentials.server_name = Some("cidrd".into());
    let client = Client::with_credentials(format!("https://{}", server.address).parse().unwrap(), credentials).unwrap();
    let mut watch = client.watch_until_disconnected(&Filter::default(), None).await.unwrap();

    old.write("ca.crt", &read(new.path("ca.crt")));
    while timeout(PATIENCE, watch.next()).await.unwrap().unwrap().is_ok() {}
    assert_mentions(client.list_pools(None).await.unwrap_err(), &["does not trust"]);
    let (certificate, key) = new.issue("ann");
    old.write("ann.crt", &read(certificate));
    old.write("ann.key", &read(key));
    client.list_pools(None).await.unwrap();
}

#[tokio::test]
#[ignore = "waits for a certificate to expire; run tests/run"]
async fn a_watch_ends_when_its_certificate_expires() {
    let ca = Authority::new();
    let server = server(&ca).await;
    let soon = std::time::SystemTime::now() + std::time::Duration::from_secs(10);
    let (certificate, key) = ca.issue_with("ann", |params| params.not_after = soon.into());
    let mut credentials = Credentials::default();
    (credentials.cert_file, credentials.key_file) = (Some(certificate.into()), Some(key.into()));
    (credentials.ca_file, credentials.server_name) = (Some(ca.path("ca.crt").into()), Some("cidrd".into()));
    let client = Client::with_credentials(format!("https://{}", server.address).parse().unwrap(), credentials).unwrap();
    let mut watch = client.watch(Filter::default(), Some(cidrd::Revision::new("", 0)));
    watch.next().await.unwrap().unwrap();
    assert_mentions(timeout(PATIENCE, watch.next()).await.unwrap().unwrap().unwrap_err(), &["has expired"]);
}

#[tokio::test]
async fn idle_and_slow_connections_hold_nobody_up() {
    let ca = Authority::new();
    let (secure, plain) = (server(&ca).await, Server::start("").await);
    let mut stalled = Vec::new();
    for (server, start) in [(&secure, &b"\x16\x03\x01\x02"[..]), (&secure, b""), (&plain, b"PRI * HTTP/2")] {
        for _ in 0..100 {
            stalled.push(TcpStream::connect(&server.address).unwrap());
            stalled.last().unwrap().write_all(start).unwrap();
        }
    }
    list(&secure, &ca, &ca.flags("", "ann")).ok();
    plain.ctl("pool list").ok();
}

#[tokio::test]
async fn other_hosts_need_both_tls_and_authentication() {
    let ca = Authority::new();
    let access = |callers: &str| format!("--access-file {}", ca.write("access.yaml", &format!("callers: [{callers}]")));
    let fails = async |flags: String, causes: &[&str]| {
        Process::spawn(words(CIDRD, &flags).arg("--data-dir").arg(ca.path("data"))).fails_with(causes).await;
    };
    for half in [ca.flags("tls-", "cidrd"), access("")] {
        fails(format!("--listen 192.0.2.1:7431 {half}"), &["--tls-cert-file", "--access-file", "--insecure"]).await;
    }
    fails(access("{name: a, role: admin, token: short}"), &["caller 1", "16 or more"]).await;
    fails(access("{name: a, role: admin, certificate: a, pools: []}"), &["caller 1", "is empty"]).await;
    fails(access("{name: a, role: boss, certificate: a}"), &["line 1", "reader, allocator, admin or host"]).await;
}

#[tokio::test]
#[ignore = "needs grpcurl; run tests/run"]
async fn grpcurl_gets_in_with_either_credential_and_health_needs_none() {
    let ca = Authority::new();
    let server = server(&ca).await;
    let grpcurl = |credential: &str, method: &str| {
        let line = format!("-cacert {} -servername cidrd {credential} {} {method}", ca.path("ca.crt"), server.address);
        run(&mut words("grpcurl", &line), "")
    };
    let (certificate, key) = ca.issue("ann");
    for credential in [format!("-cert {certificate} -key {key}"), format!("-H 'authorization: Bearer {TOKEN}'")] {
        assert_mentions(grpcurl(&credential, "cidrd.v1.IpamService/ListPools").ok(), &["10.0.0.0/16"]);
    }
    grpcurl("", "cidrd.v1.IpamService/ListPools").fails(80, &["Unauthenticated"]);
    assert_mentions(grpcurl("", "grpc.health.v1.Health/Check").ok(), &["SERVING"]);
}

#[tokio::test]
async fn a_client_gets_x25519_if_it_has_that_and_p384_if_not() {
    use tokio_rustls::rustls::{
        ClientConfig, RootCertStore,
        crypto::{
            CryptoProvider,
            aws_lc_rs::{
                default_provider,
                kx_group::{SECP384R1, X25519},
            },
        },
        pki_types::{CertificateDer, pem::PemObject},
    };

    let files = Authority::new();
    let server = Server::start(&files.flags("tls-", "cidrd")).await;
    let mut roots = RootCertStore::empty();
    roots.add(CertificateDer::from_pem_file(files.path("ca.crt")).unwrap()).unwrap();
    for kx_groups in [vec![X25519, SECP384R1], vec![SECP384R1]] {
        let first = kx_groups[0].name();
        let config = ClientConfig::builder_with_provider(CryptoProvider { kx_groups, ..default_provider() }.into());
        let config = config.with_safe_default_protocol_versions().unwrap().with_root_certificates(roots.clone());
        let connector = tokio_rustls::TlsConnector::from(std::sync::Arc::new(config.with_no_client_auth()));
        let socket = tokio::net::TcpStream::connect(&server.address).await.unwrap();
        let stream = connector.connect("cidrd".try_into().unwrap(), socket).await.unwrap();
        assert_eq!(stream.get_ref().1.negotiated_key_exchange_group().unwrap().name(), first);
    }
}
