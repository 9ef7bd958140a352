//! Starting, stopping and being reached.

use std::{fs, os::unix::fs::PermissionsExt, time::Duration};

use cidrd::{AllocateRequest, Client, Filter, Reason};
use futures::TryStreamExt;
use tonic_health::pb::{HealthCheckRequest, health_check_response::ServingStatus, health_client::HealthClient};

use crate::support::{CIDRD, Process, Server, blocks, own_loopback, words};

#[tokio::test]
async fn the_pool_flag_never_undoes_a_later_change() {
    let mut server = Server::start("--pool pods=10.0.0.0/16").await;
    server.ctl("pool update pods --add-range 10.7.0.0/16").ok();
    server.ctl("allocate a --pool pods").ok();
    server.ctl("release a").ok();
    let before = server.ctl("pool list -o json").ok();
    server.restart().await;
    assert_eq!(server.ctl("pool list -o json").ok(), before);
    server.ctl("allocate b --pool pods").ok();
    assert_eq!(server.held_by("b").await, "10.0.1.0/24", "the rotation survives a restart");
}

#[tokio::test]
async fn a_unix_socket_is_private_and_is_reclaimed_after_a_kill() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("cidrd.sock");
    let mut server = Server::start(&format!("--pool pods=10.0.0.0/16 --listen unix:{}", path.display())).await;
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
    let client = Client::new(format!("unix:{}", path.display()).parse().unwrap());
    client.allocate(AllocateRequest::new("a").pool("pods")).await.unwrap();
    server.restart().await;
    assert_eq!(blocks(&client.allocate(AllocateRequest::new("b").pool("pods")).await.unwrap()), "10.0.1.0/24");
    server.process.terminate().await;
    assert!(!path.exists());
}

#[tokio::test]
async fn sigterm_stops_it_cleanly_with_a_watch_open_and_logs_are_json() {
    let mut server = Server::start("--log-format json").await;
    let health = HealthClient::new(server.channel()).check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(health.get_ref().status(), ServingStatus::Serving);
    let mut watch = server.client().watch_until_disconnected(&Filter::default(), None).await.unwrap();
    watch.try_next().await.unwrap();
    server.process.signal(libc::SIGTERM);
    assert_eq!(watch.try_next().await.unwrap_err().reason(), Reason::NotServing);
    assert_eq!(server.process.exit_code().await, Some(0));
    let messages: Vec<_> = server
        .process
        .log()
        .lines()
        .map(|line| serde_json::from_str::<serde_json::Value>(line).unwrap()["message"].clone())
        .collect();
    assert_eq!(messages, ["listening", "serving", "stopped"]);
}

#[tokio::test]
async fn health_is_not_serving_until_recovery_ends() {
    let mut server = Server::start("").await;
    server.process.terminate().await;
    // Recovery blocks on reading this, for as long as nobody writes to it.
    let snapshot = server.data_dir.join("sled/snap.0FFFFFFFFFFFFFFF");
    crate::support::run(words("mkfifo", "").arg(snapshot), "").ok();
    server.respawn();
    server.process.logs("listening").await;
    let health = HealthClient::new(server.channel()).check(HealthCheckRequest::default()).await.unwrap();
    assert_eq!(health.get_ref().status(), ServingStatus::NotServing);
    assert_eq!(server.client().without_retries().list_pools(None).await.unwrap_err().reason(), Reason::NotServing);
}

#[tokio::test]
async fn a_folder_in_use_or_of_a_newer_format_is_refused_untouched() {
    let mut server = Server::start("--pool pods=10.0.0.0/16").await;
    server.ctl("allocate a --pool pods").ok();
    Server::spawn(&server.address, &server.data_dir, "").fails_with(&["in use by another cidrd"]).await;
    server.process.terminate().await;

    let (format, log) = (server.data_dir.join("format"), server.data_dir.join("sled/db"));
    let before = (fs::read(&format).unwrap(), fs::read(&log).unwrap());
    fs::write(&format, "99\n").unwrap();
    server.respawn();
    server.process.fails_with(&["format version 99", "newer cidrd"]).await;
    assert!(fs::read(&log).unwrap() == before.1);
    fs::write(&format, before.0).unwrap();
    server.restart().await;
    assert_eq!(server.held_by("a").await, "10.0.0.0/24");
}

#[tokio::test]
async fn flags_that_cannot_work_are_refused_before_the_folder_is_made() {
    let folder = tempfile::tempdir().unwrap();
    for (flags, cause) in [
        ("--listen 0.0.0.0:0", "--insecure"),
        ("--listen 7431", "ADDRESS:PORT"),
        ("--pool 10.0.0.0/8", "NAME=CIDR"),
        ("--pool pods=10.0.0.1/8", "did you mean 10.0.0.0/8?"),
        ("--pool a=10.0.0.0/8 --pool b=10.1.0.0/16", "overlaps 10.0.0.0/8"),
    ] {
        Process::spawn(words(CIDRD, flags).current_dir(&folder)).fails_with(&[cause]).await;
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 0);
}

#[tokio::test]
async fn the_client_retries_until_the_server_is_back_and_keeps_its_deadline() {
    let mut server = Server::start("--pool pods=10.0.0.0/16").await;
    let client = server.client();
    server.process.kill();
    let (granted, ()) = tokio::join!(client.allocate(AllocateRequest::new("a").pool("pods")), server.restart());
    assert_eq!(blocks(&granted.unwrap()), "10.0.0.0/24");

    let impatient = |client: Client| client.with_deadline(Duration::from_millis(200));
    server.process.signal(libc::SIGSTOP);
    assert_eq!(impatient(client).list_pools(None).await.unwrap_err().reason(), Reason::TimedOut);
    let nowhere = Client::new(own_loopback().to_string().parse().unwrap());
    assert_eq!(nowhere.without_retries().list_pools(None).await.unwrap_err().reason(), Reason::Unreachable);
}
