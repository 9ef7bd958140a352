//! Export and import.

use cidrd::{AllocateRequest, Filter, ReleaseOutcome, ReleaseRequest, Revision, proto::ImportRequest};
use futures::{StreamExt, TryStreamExt, stream};

use crate::support::{Server, run, words};

const FIXTURES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures");

/// Of its 14 changes, two were trimmed from the pools that had the most.
const FIXTURE_REVISIONS: [u64; 12] = [2, 3, 4, 5, 6, 7, 8, 9, 11, 12, 13, 14];

async fn fill(server: &Server, owners: std::ops::Range<usize>) {
    let client = server.client();
    let allocate = async |at| {
        let mut request = AllocateRequest::new(format!("owner-{at}")).pool("pods");
        request.description = "x".repeat(200);
        client.allocate(request).await.unwrap();
    };
    stream::iter(owners).for_each_concurrent(256, allocate).await;
}

/// What `tests/fixtures/make` put in each fixture.
async fn assert_is_the_fixture(server: &Server) {
    let listed = (server.ctl("list -o csv").ok() + &server.ctl("list --space lab -o csv").ok()).replace('"', "");
    let expected = "owner,cidr,note\nstray,192.168.0.0/24,\nteam-1,10.32.16.0/26,\nweb-01,10.32.0.0/24,größe = 1\n\
                    web-01,fd00:10::/80,größe = 1\nowner,cidr\nvm-1,10.0.0.2/32\n";
    assert_eq!(listed, expected);
    let pods = server.ctl("pool get pods -o json").json();
    assert_eq!(
        (&pods["exclusions"][0], &pods["selector"], &pods["usage"][0]["cooling"]),
        (&"10.47.0.1-10.47.0.9".into(), &"rack in (a,b)".into(), &"1".into())
    );
    assert_eq!(server.ctl("get web-01 -o json").json()["uid"], "first");
    assert_eq!(server.ctl("get vm-1 --space lab -o json").json()["blocks"][0]["gateway"], "10.0.0.1");
    server.ctl("pool resume pods").ok();
    server.ctl("allocate next --pool pods --family ipv4").ok();
    assert_eq!(server.held_by("next").await, "10.32.32.0/24");
}

async fn assert_has_what_format_2_adds(server: &Server) {
    let client = server.client();
    let history = client.list_history(&Filter::all_spaces(), None, None).await.unwrap().events;
    assert_eq!(Vec::from_iter(history[..12].iter().map(|event| event.revision.number())), FIXTURE_REVISIONS);
    assert_eq!(client.get_pool("later", "hosts").await.unwrap().unwrap().spec.description, "the \"lab\"");
    let granted = history.iter().find(|event| event.revision.number() == 11).unwrap();
    let holder = &client.lookup("later", crate::support::cidr("10.9.0.1"), Some(granted.time)).await.unwrap().items[0];
    assert_eq!((&*holder.owner, &*holder.description), ("first", "größe"));
    assert_eq!(history[11].allocation.as_ref().unwrap().subject().expiry.unwrap().ttl.as_secs(), 3650 * 86_400);
}

#[tokio::test]
async fn the_store_and_the_backup_of_every_format_open_whole() {
    let folder = tempfile::tempdir().unwrap();
    run(words("tar", &format!("-xzf {FIXTURES}/store-v1.tar.gz -C")).arg(folder.path()), "").ok();
    let server = Server::start_in(Some(folder.path()), "--history-max-age 1000y").await;
    assert_eq!(server.ctl("history -A -o json").json()["events"].as_array().unwrap().len(), 9);
    assert_is_the_fixture(&server).await;

    let folder = tempfile::tempdir().unwrap();
    run(words("tar", &format!("-xzf {FIXTURES}/store-v2.tar.gz -C")).arg(folder.path()), "").ok();
    let server = Server::start_in(Some(folder.path()), "--history-max-age 1000y").await;
    assert_has_what_format_2_adds(&server).await;
    assert_is_the_fixture(&server).await;

    for version in 1..=2 {
        let mut server = Server::start("--history-max-age 1000y").await;
        server.ctl(&format!("import {FIXTURES}/backup-v{version}.jsonl")).ok();
        server.restart().await;
        if version == 2 {
            assert_has_what_format_2_adds(&server).await;
        }
        assert_is_the_fixture(&server).await;
    }
}

#[tokio::test]
async fn an_export_is_one_snapshot_and_restores_paused_in_a_new_epoch() {
    let (old, new) = tokio::join!(Server::start("--pool pods=10.0.0.0/8"), Server::start(""));
    fill(&old, 0..2000).await;
    let (held, before) = (old.held().await, old.client().get_allocation("default", "owner-7").await.unwrap().unwrap());
    let export = old.client().export().await.unwrap();
    fill(&old, 2000..2100).await;
    old.ctl("release owner-999").ok();
    let backup = export.try_concat().await.unwrap();

    old.ctl_with("import -", &backup).fails(6, &["without --pool"]);
    new.ctl_with("import - --dry-run", &backup).ok();
    assert_eq!(new.held().await.len(), 0);
    new.ctl_with("import -", &backup).ok();
    assert_eq!(new.held().await, held);

    assert_ne!(
        new.client().list_allocations(&Filter::default()).await.unwrap().revision.epoch(),
        before.revision.epoch()
    );
    for revision in [before.revision.clone(), Revision::new("", before.revision.number())] {
        let outcome = new.client().release(ReleaseRequest::new("owner-7").revision(revision)).await.unwrap();
        assert!(matches!(outcome, ReleaseOutcome::Stale(_)));
    }
    new.ctl("allocate fresh --pool pods").fails(6, &["paused"]);
    new.ctl("whois 10.0.0.1 --at '1h ago'").fails(8, &["history reaches back only"]);
    for allowed in [
        "allocate owner-1 --pool pods",
        "adopt late 10.200.0.0/24",
        "release owner-2",
        "pool resume pods",
        "allocate fresh --pool pods",
    ] {
        new.ctl(allowed).ok();
    }
}

#[tokio::test]
async fn a_truncated_or_altered_backup_imports_nothing() {
    let server = Server::start("").await;
    let backup = std::fs::read_to_string(format!("{FIXTURES}/backup-v1.jsonl")).unwrap();
    let without = |word: &str| backup.lines().filter(|line| !line.contains(word)).collect::<Vec<_>>().join("\n");
    for (file, cause) in [
        (String::new(), "not a cidrd backup"),
        ("owner,cidr\n".into(), "not a cidrd backup"),
        (without("sha256"), "cut short"),
        (backup[..backup.len() - 200].into(), "cut short"),
        (without("stray"), "checksum does not match"),
        (backup.replace("192.168.0.0", "192.169.0.0"), "checksum does not match"),
        (backup.replace("\"version\":1", "\"version\":99"), "version 99"),
        (backup.repeat(2), "follows the checksum"),
    ] {
        server.ctl_with("import -", file).fails(2, &[cause, "nothing was imported"]);
    }
    assert_eq!(server.client().list_pools(None).await.unwrap().revision.number(), 0);
    server.ctl_with("import -", format!("\u{feff}{}\r\n", backup.replace('\n', "\r\n"))).ok();
}

#[tokio::test]
async fn an_import_killed_while_it_writes_leaves_nothing() {
    const OWNERS: usize = 6000;
    let mut server = Server::start("--pool pods=10.0.0.0/8").await;
    fill(&server, 0..OWNERS).await;
    server.ctl("export backup.jsonl").ok();
    server.lose_everything().await;

    // The kernel kills the server in the second half of the write-ahead log, which is at the import's second commit.
    let commits = || std::fs::read(server.data_dir.join("commits")).unwrap();
    let (limit, commits_before) = (server.data_dir.join("wal").metadata().unwrap().len() / 2 + 4096, commits());
    run(&mut words("prlimit", &format!("--pid {} --fsize={limit} --core=0", server.process.id())), "").ok();
    server.ctl("import backup.jsonl").fails(7, &["lost the connection"]);
    assert_ne!(commits(), commits_before, "nothing was staged");
    assert_eq!(server.process.exit_code().await, None);
    server.restart().await;
    assert_eq!((server.held().await.len(), server.client().list_pools(None).await.unwrap().items.len()), (0, 0));

    // A smaller backup shows whether anything staged by the first is left.
    server.ctl(&format!("import {FIXTURES}/backup-v1.jsonl")).ok();
    server.restart().await;
    assert_is_the_fixture(&server).await;
}

#[tokio::test]
async fn a_repeat_finds_its_block_under_its_former_pool_after_a_takeover_and_a_restore() {
    let mut server = Server::start("--pool old=10.0.0.0/16").await;
    let revision =
        server.ctl("allocate web --pool old --uid first -o json").json()["revision"].as_str().unwrap().to_owned();
    server.ctl("pool update old --remove-range 10.0.0.0/16 --add-range 10.1.0.0/16 --allow-stranded-blocks").ok();
    server.ctl("pool create new 10.0.0.0/16").ok();
    server.ctl(&format!("allocate web --pool old --uid second --revision {revision}")).ok();
    let backup = server.ctl("export").ok();
    server.lose_everything().await;
    server.ctl_with("import -", backup).ok();
    server.restart().await;
    assert_eq!(server.ctl("allocate web --pool old -o json").json()["blocks"][0]["cidr"], "10.0.0.0/24");
}

#[tokio::test]
async fn a_dry_run_that_is_asked_for_too_late_imports_nothing() {
    let server = Server::start("").await;
    let data = std::fs::read(format!("{FIXTURES}/backup-v2.jsonl")).unwrap();
    let messages =
        [ImportRequest { data, ..Default::default() }, ImportRequest { validate_only: true, ..Default::default() }];
    assert!(server.raw().import(stream::iter(messages)).await.unwrap_err().message().contains("first message"));
    assert_eq!(server.held().await.len(), 0);
}
