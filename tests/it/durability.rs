//! Every acknowledged grant outlives a crash, a power cut and a full disk.

use std::{collections::BTreeMap, sync::Mutex, time::Duration};

use cidrd::{AllocateRequest, Client};
use futures::future::join_all;

use crate::support::{Process, Server, assert_disjoint, becomes, blocks, cidr, disk::Disk, words};

const POOL: &str = "--pool pods=10.0.0.0/8,fd00::/32 --history-max-events 200";

type Acknowledged = Mutex<BTreeMap<String, String>>;

/// Allocates from many callers until the server fails. Some records are as large as the limits allow.
async fn load(client: Client, round: usize, acknowledged: &Acknowledged) {
    let client = client.without_retries();
    let caller = async |caller: usize| {
        for at in 0.. {
            let mut request = AllocateRequest::new(format!("{round}-{caller}-{at}")).pool("pods");
            if caller == 0 {
                request.labels = (0..64).map(|key| (format!("k{key}"), "v".repeat(512))).collect();
            }
            let Ok(allocation) = client.allocate(request).await else { return };
            acknowledged.lock().unwrap().insert(allocation.owner.clone(), blocks(&allocation));
        }
    };
    join_all((0..16).map(caller)).await;
}

async fn assert_nothing_lost(server: &Server, acknowledged: &Acknowledged) {
    let held = server.held().await;
    let acknowledged = acknowledged.lock().unwrap();
    let lost = acknowledged.iter().filter(|(owner, blocks)| held.get(*owner) != Some(blocks));
    assert_eq!(lost.count(), 0, "lost, of {} acknowledged", acknowledged.len());
    assert_disjoint(held.values().flat_map(|blocks| blocks.split(',')).map(cidr));
}

async fn crash_under_load(server: &mut Server, crash: impl Fn(&mut Server)) {
    let (acknowledged, mut random) = (Acknowledged::default(), fastrand::Rng::with_seed(1));
    for round in 0..6 {
        let (client, enough) = (server.client(), acknowledged.lock().unwrap().len() + 50);
        let crashing = async {
            becomes(true, async || acknowledged.lock().unwrap().len() >= enough).await;
            tokio::time::sleep(Duration::from_millis(random.u64(..150))).await;
            crash(server);
        };
        tokio::join!(load(client, round, &acknowledged), crashing);
        server.restart().await;
        assert_nothing_lost(server, &acknowledged).await;
    }
}

#[tokio::test]
async fn kill_9_under_load_loses_nothing() {
    crash_under_load(&mut Server::start(POOL).await, |server| server.process.kill()).await;
}

#[tokio::test]
#[ignore = "needs root, to mount a file system; run tests/run"]
async fn a_power_cut_under_load_loses_nothing() {
    let disk = Disk::ext4();
    let mut server = Server::start_in(Some(&disk.path.join("new/data")), POOL).await;
    let cut = |server: &mut Server| {
        disk.cut_power();
        server.process.kill();
        disk.restore_power();
    };
    crash_under_load(&mut server, cut).await;
}

#[tokio::test]
#[ignore = "needs root, to mount a file system; run tests/run"]
async fn a_full_or_read_only_disk_is_named_and_loses_nothing() {
    let disk = Disk::tmpfs("12m");
    let mut server = Server::start_in(Some(&disk.path), POOL).await;
    let acknowledged = Acknowledged::default();
    load(server.client(), 0, &acknowledged).await;
    server.process.fails_with(&["the disk", "full"]).await;
    assert!(!acknowledged.lock().unwrap().is_empty());

    disk.remount("size=256m,ro");
    server.respawn();
    server.process.fails_with(&["make the folder writable"]).await;
    disk.remount("rw");
    server.restart().await;
    assert_nothing_lost(&server, &acknowledged).await;
}

#[tokio::test]
#[ignore = "needs root and strace; run tests/run"]
async fn a_lone_grant_takes_one_sync_and_an_idle_server_none() {
    let server = Server::start(POOL).await;
    let calls = "fsync,fdatasync,sync_file_range,syncfs,msync";
    let mut strace = Process::spawn(&mut words("strace", &format!("-f -e trace={calls} -p {}", server.process.id())));
    strace.logs("attached").await;
    for at in 0..20 {
        server.client().allocate(AllocateRequest::new(format!("owner-{at}")).pool("pods")).await.unwrap();
    }
    server.held().await;
    tokio::time::sleep(Duration::from_secs(2)).await;
    assert_eq!(strace.log().matches("sync(").count(), 20, "{}", strace.log());
}
