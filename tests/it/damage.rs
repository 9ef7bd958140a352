//! A damaged folder is served whole, or not at all.

use std::{
    fs,
    path::{Path, PathBuf},
};

use cidrd::{AllocateRequest, ReleaseRequest};
use futures::{StreamExt, stream};

use crate::support::{Server, assert_mentions, becomes, run, words};

fn files_in(folder: &Path) -> Vec<PathBuf> {
    let mut paths: Vec<_> = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect();
    paths.sort();
    paths.into_iter().flat_map(|path| if path.is_dir() { files_in(&path) } else { vec![path] }).collect()
}

/// Returns what it did.
fn damage(path: &Path, random: &mut fastrand::Rng) -> String {
    let mut bytes = fs::read(path).unwrap();
    let used = bytes.iter().rposition(|&byte| byte != 0).unwrap_or(0) + 1;
    // Headers and the latest writes matter most.
    let near = random.usize(..used.min(200));
    let at = random.choice([near, used - 1 - near, random.clone().usize(..used)]).unwrap();
    let how = match random.u8(..8) {
        0 => {
            fs::remove_file(path).unwrap();
            return format!("{} removed", path.display());
        }
        1..=3 => {
            bytes.truncate(at);
            "truncated"
        }
        _ => {
            bytes[at] ^= 1 << random.u8(..8);
            "flipped"
        }
    };
    fs::write(path, bytes).unwrap();
    format!("{} {how} at {at}", path.display())
}

#[tokio::test]
async fn a_truncated_flipped_or_missing_file_is_never_served_as_whole() {
    let mut server = Server::start("--pool pods=10.0.0.0/8 --history-max-events 50").await;
    for round in 0..2 {
        let client = server.client();
        let churn = async |at: usize| {
            let mut request = AllocateRequest::new(format!("{round}-{at}")).pool("pods");
            request.labels = (0..if at < 8 { 64 } else { 1 }).map(|key| (format!("k{key}"), "v".repeat(512))).collect();
            let granted = client.allocate(request).await.unwrap();
            if at % 3 == 2 {
                client.release(ReleaseRequest::of(&granted)).await.unwrap();
            }
        };
        stream::iter(0..150).for_each_concurrent(8, churn).await;
        // The next start writes a snapshot.
        if round == 0 {
            server.restart().await;
        }
    }
    let (held, whole) = (server.held().await, server.scratch.path().join("whole"));
    server.process.kill();
    fs::rename(&server.data_dir, &whole).unwrap();

    let rounds = std::env::var("CIDRD_DAMAGES").map_or(60, |count| count.parse().unwrap());
    let mut refused = 0;
    for seed in 0..rounds {
        let mut random = fastrand::Rng::with_seed(seed);
        run(words("cp", "-a").arg(&whole).arg(&server.data_dir), "").ok();
        let files = files_in(&server.data_dir);
        let any = random.choice(files).unwrap();
        let file = random.choice([server.data_dir.join("sled/db"), server.data_dir.join("wal"), any]).unwrap();
        let done = damage(&file, &mut random);
        eprintln!("{done}");
        // A refusal must not turn into service at the next start.
        for _ in 0..2 {
            server.respawn();
            becomes(true, async || !server.process.is_running() || server.process.log().contains("serving")).await;
            if server.process.log().contains("serving") {
                assert!(server.held().await == held, "grants are missing after {done}");
            } else {
                assert_eq!(server.process.exit_code().await, Some(1));
                assert_mentions(server.process.log(), &["the store is damaged", "cidrctl import"]);
                refused += 1;
            }
        }
        server.process.kill();
        fs::remove_dir_all(&server.data_dir).unwrap();
    }
    assert!(refused > 0, "no damage mattered");
}
