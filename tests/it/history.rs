//! Lookup, history and Watch.

use std::time::{Duration, SystemTime};

use cidrd::{AllocateRequest, Filter, Reason, ReleaseRequest, Revision, proto};
use futures::{StreamExt, TryStreamExt, stream};

use crate::support::{Server, cidr};

const POOL: &str = "--pool pods=10.0.0.0/8";

async fn allocate(server: &Server, owners: impl IntoIterator<Item = impl ToString>) {
    let client = server.client();
    let allocate = async |owner: String| drop(client.allocate(AllocateRequest::new(owner).pool("pods")).await.unwrap());
    stream::iter(owners.into_iter().map(|owner| owner.to_string())).for_each_concurrent(64, allocate).await;
}

#[tokio::test]
async fn lookup_knows_the_past_for_as_long_as_history_does() {
    let mut server = Server::start("--pool pods=10.0.0.0/24 --history-max-events 5").await;
    let client = server.client();
    let holders = async |at| {
        let found = client.lookup("default", cidr("10.0.0.7"), at).await.map_err(|error| error.reason())?;
        Ok(found.items.into_iter().map(|allocation| allocation.owner).collect::<String>())
    };
    let mut times = vec![(SystemTime::now(), "")];
    for (command, holder) in [
        ("allocate a --pool pods", "a"),
        ("release a", ""),
        ("allocate b --pool pods", "b"),
        ("adopt c 10.0.0.0/8", "bc"),
    ] {
        server.ctl(command).ok();
        times.push((SystemTime::now(), holder));
    }
    server.restart().await;
    for &(time, holder) in &times {
        assert_eq!(holders(Some(time)).await, Ok(holder.into()));
    }
    server.ctl("release b").ok();
    server.ctl("adopt c 10.1.0.0/16").ok();
    assert_eq!(holders(None).await, Ok(String::new()));
    server.restart().await;
    assert_eq!(holders(Some(times[0].0)).await, Err(Reason::HistoryUnavailable));
    assert_eq!(holders(Some(times[1].0)).await, Ok("a".into()));
}

#[tokio::test]
async fn history_is_filtered_by_owner_pool_address_and_time_and_bounded_by_age() {
    let mut server = Server::start("--pool pods=10.0.0.0/16 --pool more=10.1.0.0/16").await;
    allocate(&server, ["a"]).await;
    let middle = SystemTime::now();
    server.ctl("allocate b --pool more").ok();
    server.ctl("release a").ok();
    let client = server.client();
    let revisions = async |filter: Filter, start, end| {
        let history = client.list_history(&filter, start, end).await.unwrap();
        Vec::from_iter(history.events.iter().map(|event| event.revision.number()))
    };
    let mut by_address = Filter::default();
    by_address.address = Some(cidr("10.1.0.9"));
    assert_eq!(revisions(Filter::default().owner("a"), None, None).await, [3, 5]);
    assert_eq!(revisions(Filter::default().pool("pods"), None, None).await, [1, 3, 5]);
    assert_eq!(revisions(by_address, None, None).await, [2, 4]);
    assert_eq!(revisions(Filter::default(), Some(middle), None).await, [4, 5]);
    assert_eq!(revisions(Filter::default(), None, Some(middle)).await, [1, 2, 3]);
    assert_eq!(revisions(Filter::space("other"), None, None).await, [0; 0]);
    server.flags = "--history-max-age 1ms".into();
    server.restart().await;
    assert_eq!(revisions(Filter::default(), None, None).await, [0; 0]);
    assert_eq!(server.held().await.len(), 1);
}

#[tokio::test]
async fn a_paged_list_and_a_watch_from_it_have_no_gap_and_no_repeat() {
    let mut server = Server::start(POOL).await;
    allocate(&server, ["a", "c", "e"]).await;
    let page = async |server: &Server, page_token| {
        server
            .raw()
            .list_allocations(proto::ListAllocationsRequest { page_size: 1, page_token, ..Default::default() })
            .await
            .unwrap()
            .into_inner()
    };
    let first = page(&server, String::new()).await;
    allocate(&server, ["b"]).await;
    server.client().release(ReleaseRequest::new("c")).await.unwrap();
    let second = page(&server, first.next_page_token).await;
    let third = page(&server, second.next_page_token).await;
    assert_eq!([&*second.allocations[0].owner, &third.allocations[0].owner, &third.next_page_token], ["c", "e", ""]);

    let mut events = server.client().watch(Filter::default(), Some(Revision::new(third.epoch, third.revision)));
    let mut next = async || {
        events
            .try_next()
            .await
            .unwrap()
            .map(|it| format!("{} {}", it.kind, it.allocation.unwrap().subject().owner))
            .unwrap()
    };
    assert_eq!([next().await, next().await], ["allocated b", "released c"]);
    server.restart().await;
    allocate(&server, ["f"]).await;
    assert_eq!(next().await, "allocated f", "the stream resumes by itself");
}

#[tokio::test]
async fn a_watch_that_cannot_be_gapless_says_to_list_again() {
    let server = Server::start(&format!("{POOL} --history-max-events 2")).await;
    let client = server.client();
    let old = client.list_pools(None).await.unwrap().revision;
    allocate(&server, 0..5).await;
    for revision in [old.clone(), old.with_number(99), Revision::new("other", 6)] {
        let error = client.watch(Filter::default(), Some(revision)).try_next().await.unwrap_err();
        assert_eq!(error.reason(), Reason::RevisionUnavailable);
        assert!(error.to_string().contains("list again"));
    }
}

#[tokio::test]
async fn a_reader_that_does_not_read_holds_no_write_up_and_is_told_so() {
    let server = Server::start(&format!("{POOL} --history-max-events 200")).await;
    let narrow =
        tonic::transport::Channel::from_shared(server.url()).unwrap().initial_stream_window_size(1024).connect_lazy();
    let watch = proto::ipam_service_client::IpamServiceClient::new(narrow).watch(proto::WatchRequest::default()).await;
    let mut watch = watch.unwrap().into_inner();
    allocate(&server, (0..1500).map(|at| format!("{at:01000}"))).await;
    let mut expected = 2..;
    let status = loop {
        match watch.message().await {
            Ok(message) => {
                message.unwrap().events.iter().for_each(|event| assert_eq!(Some(event.revision), expected.next()))
            }
            Err(status) => break status,
        }
    };
    assert_eq!(status.code(), tonic::Code::OutOfRange, "{status}");
}

#[tokio::test]
async fn a_cooldown_survives_a_restart_and_lets_only_the_last_owner_back() {
    let mut server = Server::start("").await;
    server.ctl("pool create pods 10.0.0.0/24 --cooldown 1h").ok();
    allocate(&server, ["a"]).await;
    server.ctl("release a").ok();
    server.restart().await;
    assert_eq!(server.ctl("pool get pods -o json").json()["usage"][0]["cooling"], "1");
    server.ctl("allocate b --pool pods").fails(5, &["no free IPv4 /24"]);
    server.ctl("allocate b --pool pods --cidr 10.0.0.0/24").fails(6, &["cools down until"]);
    server.ctl("pool create child 10.0.0.0/24 --parent pods").fails(6, &["cooling down"]);
    server.ctl("allocate a --pool pods").ok();
    server.ctl("release a").ok();
    server.ctl("pool update pods --cooldown 1ms").ok();
    tokio::time::sleep(Duration::from_millis(2)).await;
    server.ctl("allocate b --pool pods").ok();
}

async fn holders(server: &Server, address: &str, at: SystemTime) -> Result<String, Reason> {
    let found = server.client().lookup("default", cidr(address), Some(at)).await.map_err(|error| error.reason())?;
    Ok(found.items.into_iter().map(|allocation| allocation.owner).collect())
}

/// Grants and releases so many blocks of `pods`.
async fn churn(server: &Server, count: usize) {
    let owners = || (0..count).map(|at| format!("pod-{at}"));
    server.client().transact(owners().map(|owner| AllocateRequest::new(owner).pool("pods"))).await.unwrap();
    server.client().transact(owners().map(ReleaseRequest::new)).await.unwrap();
}

async fn a_quiet_pools_past_outlasts_churn_a_restart_and_a_restore(flags: &str) {
    let mut server =
        Server::start(&format!("{POOL} --pool nodes=192.168.0.0/16 --history-max-events 1000 {flags}")).await;
    server.ctl("allocate gone --pool nodes").ok();
    server.ctl("allocate early --pool pods").ok();
    let early = SystemTime::now();
    for line in ["release gone", "release early", "adopt stays 192.168.0.0/24"] {
        server.ctl(line).ok();
    }
    churn(&server, 1500).await;
    server.process.terminate().await;
    server.restart().await;
    let before_backup = SystemTime::now();
    let (plain, with_history) = (server.ctl("export").ok(), server.ctl("export --history").ok());
    let after_backup = SystemTime::now();

    let (restored, again, bare) = tokio::join!(Server::start(""), Server::start(""), Server::start(""));
    restored.ctl_with("import -", with_history).ok();
    restored.ctl("release stays").ok();
    again.ctl_with("import -", restored.ctl("export --history").ok()).ok();
    for server in [&server, &restored, &again] {
        assert_eq!(holders(server, "192.168.0.1", early).await, Ok("gone".into()));
        assert_eq!(holders(server, "192.168.0.1", before_backup).await, Ok("stays".into()));
        assert_eq!(holders(server, "10.0.0.1", early).await, Err(Reason::HistoryUnavailable));
        let client = server.client();
        let history = async |filter| client.list_history(&filter, None, None).await.unwrap();
        let (nodes, pods) =
            (history(Filter::default().pool("nodes")).await, history(Filter::default().pool("pods")).await);
        assert!(nodes.oldest_time.unwrap() < early && early < pods.oldest_time.unwrap());
        assert!(nodes.events.len() >= 4 && (950..=996).contains(&pods.events.len()), "{}", pods.events.len());
    }
    for server in [&restored, &again] {
        assert_eq!(holders(server, "192.168.0.1", after_backup).await, Err(Reason::HistoryUnavailable));
        assert_eq!(holders(server, "192.168.0.1", SystemTime::now()).await, Ok(String::new()));
        assert!(server.ctl("history --pool nodes").stderr.contains("between the backup at"));
    }
    bare.ctl_with("import -", plain).ok();
    assert_eq!(holders(&bare, "192.168.0.1", early).await, Err(Reason::HistoryUnavailable));
}

#[tokio::test]
async fn on_sled_a_quiet_pools_past_outlasts_churn_a_restart_and_a_restore() {
    a_quiet_pools_past_outlasts_churn_a_restart_and_a_restore("").await;
}

#[cfg(feature = "etcd")]
#[tokio::test]
#[ignore = "needs etcd; run tests/run"]
async fn on_etcd_a_quiet_pools_past_outlasts_churn_a_restart_and_a_restore() {
    let etcd = crate::support::etcd::Etcd::start("");
    a_quiet_pools_past_outlasts_churn_a_restart_and_a_restore(&format!("--etcd-endpoints {}", etcd.url)).await;
}

#[tokio::test]
async fn a_watch_older_than_memory_goes_on_from_the_store_and_a_page_token_fails_across_a_trim() {
    // By their weight, fewer of these events fit in a MiB of memory than in a MiB of the store.
    let server = Server::start(&format!("{POOL} --history-max-mib 1")).await;
    churn(&server, 1400).await;
    let page = async |page_token| {
        let request = proto::ListHistoryRequest { page_size: 2, page_token, ..Default::default() };
        server.raw().list_history(request).await.map(tonic::Response::into_inner)
    };
    let first = page(String::new()).await.unwrap();
    let events = server.client().watch(Filter::default(), Some(Revision::new("", 0))).take(2801);
    let revisions: Vec<_> = events.map_ok(|event| event.revision.number()).try_collect().await.unwrap();
    assert_eq!(revisions, Vec::from_iter(1..=2801));
    assert_eq!(page(first.next_page_token.clone()).await.unwrap().events[0].revision, 3);

    churn(&server, 1400).await;
    assert_eq!(page(first.next_page_token).await.unwrap_err().code(), tonic::Code::OutOfRange);
    let error = server.client().watch(Filter::default(), Some(Revision::new("", 0))).try_next().await.unwrap_err();
    assert_eq!(error.reason(), Reason::RevisionUnavailable);
}
