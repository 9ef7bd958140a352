//! What replies hide from a caller with bounds.

use cidrd::{
    AdoptRequest, AllocateRequest, Filter, PoolField, Reason, ReleaseRequest, Revision, UpdatePoolRequest, proto,
};
use futures::TryStreamExt;

use crate::{
    access::{ROOT, SCOPES, server_for, token},
    support::{Server, assert_mentions, cidr, pki::Authority},
};

#[tokio::test]
async fn no_reply_names_a_pool_out_of_scope() {
    let files = Authority::new();
    let server = server_for([("team".into(), format!("role: admin, {}", SCOPES[4]))], &files).await;
    let (team, token_file) = (server.client_with(&token("team")), files.write("root", ROOT));
    let carve = "pool create our-child 10.3.64.0/18 --parent theirs --space blue";
    server.ctl(&format!("{carve} --token-file {token_file}")).ok();

    let (all, start) = (Filter::all_spaces(), Revision::new("", 0));
    let mut child = team.get_pool("blue", "our-child").await.unwrap().unwrap().spec;
    assert_eq!(child.parent.as_deref(), Some(cidrd::OUT_OF_SCOPE));
    let sent_back = team.update_pool(UpdatePoolRequest::new(child.clone(), [PoolField::Ranges])).await.unwrap();
    child.ranges.push(cidr("10.3.128.0/18"));
    let replies = [
        format!("{sent_back:?}"),
        format!("{:?}", team.update_pool(UpdatePoolRequest::new(child, [PoolField::Ranges])).await.unwrap_err()),
        format!("{:?}", team.list_pools(None).await.unwrap()),
        format!("{:?}", team.allocate(AllocateRequest::new("ours/c").space("blue")).await.unwrap()),
        format!("{:?}", team.adopt(AdoptRequest::new("ours/e", [cidr("10.3.1.0/24")]).space("blue")).await.unwrap()),
        format!("{:?}", team.get_allocation("blue", "ours/c").await.unwrap()),
        format!("{:?}", team.list_allocations(&all).await.unwrap()),
        format!("{:?}", team.lookup("blue", cidr("10.3.0.1"), None).await.unwrap()),
        String::from_utf8(team.export().await.unwrap().try_concat().await.unwrap()).unwrap(),
        format!("{:?}", team.release(ReleaseRequest::new("ours/c").space("blue")).await.unwrap()),
        format!("{:?}", team.list_history(&all, None, None).await.unwrap()),
        format!("{:?}", team.watch_until_disconnected(&all, Some(&start)).await.unwrap().try_next().await.unwrap()),
    ];
    for reply in replies {
        assert!(reply.contains("our") && !reply.contains("theirs"), "{reply}");
    }
    let plan = "pools: [{name: our-child, space: blue, parent: theirs, ranges: [10.3.64.0/18]}]";
    let applied = server.ctl_with(&format!("apply -f - --token-file {}", files.write("team", &token("team"))), plan);
    assert_eq!(applied.ok(), "pool our-child unchanged in space blue\n");
}

#[tokio::test]
async fn no_question_names_a_pool_or_an_owner_out_of_scope() {
    let files = Authority::new();
    let server = server_for([("team".into(), format!("role: reader, {}", SCOPES[4]))], &files).await;
    let ask = |caller: &str, line: &str| {
        server.ctl(&format!("{line} --space blue --token-file {}", files.write("token", &token(caller))))
    };
    for change in [
        "pool update theirs --exclude 10.3.64.0/24",
        "pool create our-child 10.3.64.0/18 --parent theirs --cooldown 1h",
        "allocate theirs/e --pool our-child",
        "release theirs/e",
        "adopt ours/f 10.1.1.7",
    ] {
        ask("root", change).ok();
    }
    for (question, answer) in [
        ("whois 10.3.9.9", "in a pool outside your scope"),
        ("whois 10.3.64.1", "of pool (out of scope)"),
        ("whois 10.3.65.1", "only (out of scope) may have"),
        ("tree 10.0.0.0/8", "our-child"),
        ("free --within 10.0.0.0/8", "our-child"),
        ("forecast", "our-child"),
        ("map ours", "drawn as withheld"),
        ("check", "10.1.1.7/32 overlaps a block outside your scope"),
    ] {
        let (text, data) = (ask("team", question), ask("team", &format!("{question} -o json")));
        assert_mentions(format!("{text:?}"), &[answer]);
        assert!(!format!("{text:?} {data:?}").contains("theirs"), "{text:?} {data:?}");
    }
    assert!(!ask("team", "free --within 10.0.0.0/8").ok().contains("10.2.0.0"), "it shows what is in no pool");
    ask("team", "free --pool theirs").fails(10, &["may not use pool"]);
    ask("team", "forecast --pool theirs").fails(10, &["may not use pool"]);
    let guess = server.client_with(&token("team")).child_pools(&Filter::space("blue"), "theirs").await;
    assert_eq!(guess.unwrap_err().reason(), Reason::PermissionDenied);
}

#[tokio::test]
async fn whois_and_map_show_nothing_of_other_pools_and_draw_none_of_it_as_free() {
    let files = Authority::new();
    let server = server_for([("team".into(), format!("role: reader, {}", SCOPES[2]))], &files).await;
    let ask = |caller: &str, line: &str| {
        server.ctl(&format!("{line} --space blue --token-file {}", files.write("token", &token(caller))))
    };
    for change in [
        "pool update theirs --cooldown 1h",
        "pool create their-child 10.1.4.0/23 --parent ours",
        "pool create their-lan 10.3.2.0/24 --parent theirs --kind addresses --gateway 10.3.2.9 --exclude 10.3.2.12",
        "pool create our-slice 10.3.2.8-10.3.2.15 --parent their-lan",
        "pool create our-lan 10.3.3.0/29 --parent theirs --kind addresses --cooldown 1h",
        "pool create our-covered 10.3.8.0/29 --parent theirs --kind addresses",
        "pool create our-cooling 10.3.16.0/29 --parent theirs --kind addresses",
        "adopt secret-wide 10.3.8.0/22",
        "adopt secret-merger 10.3.16.0/22",
        "release secret-merger",
        "adopt printer 10.3.3.2",
        "release printer",
    ] {
        ask("root", change).ok();
    }
    assert_mentions(ask("root", "whois 10.3.16.5").ok(), &["only secret-merger may have"]);
    for (question, answer) in [
        ("whois 10.3.16.5", "only (out of scope) may have"),
        ("whois 10.3.3.2", "only printer may have"),
        ("map ours --within 10.1.0.0/21", "  ##..??..\n"),
        ("map our-slice", "  .?..?...\n"),
        ("map our-lan", "  x.~....x\n"),
        ("map our-covered", "  ????????\n"),
    ] {
        let ran = ask("team", question);
        assert_eq!(ran.stderr.contains("withheld"), answer.contains('?'), "{ran:?}");
        assert_mentions(ran.ok(), &[answer]);
        assert!(!ask("team", &format!("{question} -o json")).ok().contains("secret"));
    }
}

#[tokio::test]
async fn every_page_of_a_lookup_tells_of_withheld_holders() {
    let files = Authority::new();
    let server = server_for([("team".into(), format!("role: reader, {}", SCOPES[3]))], &files).await;
    server.client_with(ROOT).adopt(AdoptRequest::new("ours/e", [cidr("10.3.1.0/24")]).space("blue")).await.unwrap();
    for time in [None, Some(std::time::SystemTime::now().into())] {
        for (address, expected) in [("10.0.0.0/8", &[true; 3][..]), ("10.3.0.0/16", &[false; 2])] {
            let (space, address) = ("blue".into(), address.into());
            let mut message = proto::LookupRequest { space, address, time, page_size: 1, ..Default::default() };
            let mut told = Vec::new();
            while told.is_empty() || !message.page_token.is_empty() {
                let mut request = tonic::Request::new(message.clone());
                request.metadata_mut().insert("authorization", format!("Bearer {}", token("team")).parse().unwrap());
                let page = server.raw().lookup(request).await.unwrap().into_inner();
                told.push(page.has_withheld);
                message.page_token = page.next_page_token;
            }
            assert_eq!(told, expected);
        }
    }
}

#[tokio::test]
async fn an_export_that_lacks_something_says_so_and_imports_only_on_request() {
    let files = Authority::new();
    let callers = SCOPES[1..].iter().chain(&["spaces: [blue, red]"]).zip('a'..);
    let server =
        server_for(callers.map(|(scope, name)| (format!("reader-{name}"), format!("role: reader, {scope}"))), &files)
            .await;
    let export =
        |name| server.ctl(&format!("export --token-file {}", files.write("token", &token(&format!("reader-{name}")))));
    let empty = Server::start("").await;
    for name in 'a'..='d' {
        let exported = export(name);
        assert_mentions(&exported.stderr, &["warning", "partial"]);
        assert_mentions(&exported.stdout, &["\"version\":2"]);
        empty.ctl_with("import -", &exported.stdout).fails(2, &["partial", "--allow-partial", "nothing was imported"]);
        empty.ctl_with("import -", exported.stdout.replace(",\"partial\":true", "")).fails(2, &["checksum"]);
        empty.ctl_with("import - --allow-partial --dry-run", &exported.stdout).ok();
    }
    let whole = export('e');
    assert_eq!(whole.stderr, "");
    empty.ctl_with("import - --dry-run", whole.stdout).ok();
    assert_mentions(empty.ctl_with("import - --allow-partial", export('c').stdout).stderr, &["warning", "partial"]);
    assert_eq!(Vec::from_iter(empty.held().await.into_keys()), ["ours/a", "ours/b", "ours/c"]);
}
