//! The files that people write for cidrctl.

use cidrd::{AdoptRequest, Filter};

use crate::support::{Server, assert_mentions, cidr};

const POOLS: &str = "\
pools:
  - name: team
    parent: pods
    carve: [ipv4/20]
  - name: pods
    ranges: [10.0.0.0/16, 'fd00::/48']
    cooldown: 10m
    labels: {tier: 1}
";

const SHEET: &str = "owner,cidr,Cost Centre\nweb,10.0.0.0/24,\"a, b\"\ndb,10.0.1.7,\nweb,fd00::/64,\n";
const ADOPTED: &str = "\"owner\",\"cidr\",\"cost-centre\"\n\"db\",\"10.0.1.7/32\",\"\"\n\"web\",\"10.0.0.0/24\",\"a, b\"\n\"web\",\"fd00::/64\",\"a, b\"\n";

#[tokio::test]
async fn apply_shows_its_changes_and_makes_none_the_second_time() {
    let server = Server::start("").await;
    assert_mentions(server.ctl_with("apply -f - --dry-run", POOLS).ok(), &["pool pods created", "pool team created"]);
    assert_eq!(server.ctl("pool list -o json").json()["revision"], "0");
    assert_mentions(
        server.ctl_with("apply -f -", POOLS).ok(),
        &["pool team created\n  ranges: 10.0.0.0/20\n", "labels: tier=1"],
    );
    let from_windows = format!("\u{feff}{}", POOLS.replace('\n', "\r\n"));
    assert_eq!(server.ctl_with("apply -f -", from_windows).ok(), "pool pods unchanged\npool team unchanged\n");
    let changed = POOLS.replace("cooldown: 10m", "strategy: pack");
    assert_eq!(
        server.ctl_with("apply -f -", changed).ok(),
        "pool pods updated\n  strategy: rotate -> pack\n  cooldown: 10m -> 0s\npool team unchanged\n"
    );
}

#[tokio::test]
async fn a_mistake_anywhere_in_the_file_is_named_and_nothing_is_applied() {
    let server = Server::start("").await;
    for (file, parts) in [
        (POOLS.replace("cooldown", "cooldwn"), &["cooldwn", "line 7"][..]),
        (POOLS.replace("10.0.0.0/16", "10.0.0.1/16"), &["did you mean 10.0.0.0/16?", "line 6"]),
        (POOLS.replace("10m", "soon"), &["cooldown"]),
        (format!("{POOLS}  - name: late\n    ranges: [10.9.0.0/25]\n"), &["does not fit"]),
        (format!("{POOLS}  - name: twin\n    ranges: [10.0.9.0/24]\n"), &["overlaps pool pods"]),
        (format!("{POOLS}  - name: pods\n"), &["stands twice"]),
        (String::new(), &["no pools"]),
    ] {
        server.ctl_with("apply -f -", file).fails(2, parts);
    }
    assert_eq!(server.ctl("pool list -o json").json()["revision"], "0");
}

#[tokio::test]
async fn a_spreadsheet_gives_the_same_result_however_it_was_saved() {
    let utf16 = |text: &str| text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>();
    let with = |delimiter| SHEET.replace(',', delimiter).replace(&format!("a{delimiter} b"), "a, b");
    for sheet in [
        SHEET.into(),
        with(";").into_bytes(),
        utf16(&format!("\u{feff}{}", with("\t"))),
        format!("\u{feff}{}", SHEET.replace('\n', "\r\n")).into(),
        SHEET.replace("owner,cidr", " Owner ,CIDR").into(),
        format!("Addresses; as of March,,\n\n{},,\n", SHEET.replace("\ndb", "\n\n,,\ndb")).into(),
        ADOPTED.into(),
    ] {
        let server = Server::start("").await;
        server.ctl_with("adopt -f -", &sheet).ok();
        server.ctl_with("adopt -f -", &sheet).ok();
        assert_eq!(server.ctl("list -o csv").ok(), ADOPTED);
        assert_eq!(server.ctl("list -o json").json()["revision"], "2");
    }
}

#[tokio::test]
async fn every_bad_row_is_named_by_its_number_and_no_row_is_written() {
    let server = Server::start("").await;
    server.ctl("adopt held 10.9.0.0/24 fd09::/64").ok();
    let sheet = format!(
        "Title\r\n\r\nowner;cidr;note\r\ngood;10.0.0.0/24;\"two\r\nlines\"\r\ngood;10.0.1.0/24\r\n\r\nbad;10.0.2.1/24\r\n\
         held;10.9.0.0/24\r\n;10.0.3.0/24\r\nlong;10.0.4.0/24;{}\r\nwide;10.0.5.0/24;;extra\r\nopen;10.0.6.0/24;\"oops\r\nlast;10.0.7.0/24\r\n",
        "x".repeat(600)
    );
    server.ctl_with("adopt -f -", sheet).fails(
        2,
        &[
            "row 5: 10.0.1.0/24 is a second IPv4 block",
            "row 7: \"10.0.2.1/24\" has host bits set",
            "row 8: \"held\" holds fd09::/64, which this would drop",
            "row 9: the owner is empty",
            "row 10: labels: 600 bytes",
            "row 11: column 4",
            "row 12: a quotation mark is never closed",
        ],
    );
    server.ctl_with("adopt -f -", "name,subnet\na,10.0.0.0/24\n").fails(2, &["owner and cidr"]);
    server.ctl_with("adopt -f -", b"owner,cidr\nM\xfcller,10.0.0.0/24\n").fails(2, &["not UTF-8"]);
    assert_eq!(server.held().await.len(), 1);
}

#[tokio::test]
async fn rows_past_those_that_are_explained_are_named_by_number() {
    let server = Server::start("").await;
    let rows = String::from_iter((2..=90).map(|row| if row == 70 { "a,10.0.0.1\n" } else { "b,nonsense\n" }));
    server
        .ctl_with("adopt -f -", format!("owner,cidr\n{rows}"))
        .fails(2, &["row 50: ", "39 more, in rows 51-69, 71-90"]);
}

#[tokio::test]
async fn a_byte_that_is_not_text_stops_the_file_however_late_it_comes() {
    let server = Server::start("").await;
    let start = format!("owner,cidr\n{}", format!("a,10.0.0.1{}\n", " ".repeat(1000)).repeat(1100));
    for end in [&b"M\xfcller,10.0.0.2\n"[..], b"b,10.0.0.2\0\0\0"] {
        server.ctl_with("adopt -f -", [start.as_bytes(), end].concat()).fails(2, &["not UTF-8"]);
    }
    assert_eq!(server.held().await.len(), 0);
}

#[tokio::test]
async fn flags_name_the_columns_of_any_sheet() {
    let (server, sheet) = (Server::start("").await, "Host,IP,Owner,Größe,Notes,PIN\ndb,10.0.1.7/24,Ann,L,old,1234\n");
    let line = "adopt -f - --column owner=host --column cidr=IP --column description=Notes --ignore-column PIN";
    server.ctl_with(line, sheet).fails(2, &["\"Größe\" cannot name a label"]);
    server.ctl_with(&format!("{line} --column size=Grösse"), sheet).fails(2, &["no column \"Grösse\""]);
    let line = format!("{line} --column size=Größe");
    server.ctl_with(&line, sheet).fails(2, &["row 2", "write 10.0.1.7/32 for that one address"]);
    server.ctl_with(&format!("{line} --single-addresses"), sheet).ok();
    assert_eq!(
        server.ctl("list -o csv").ok().replace('"', ""),
        "owner,cidr,cidrd:description,label:owner,size\ndb,10.0.1.7/32,old,Ann,L\n"
    );
}

#[tokio::test]
async fn a_workbook_is_read_one_sheet_at_a_time() {
    let (server, book) = (Server::start("").await, include_bytes!("../fixtures/hosts.xlsx"));
    let line = "adopt -f - --column owner=Host --column 'cidr=IP address'";
    server.ctl_with(line, book).fails(2, &["\"Berlin\", \"Paris\" each have a header"]);
    server.ctl_with(&format!("{line} --sheet Rome"), book).fails(2, &["no sheet \"Rome\""]);
    server.ctl_with(&format!("{line} --sheet Paris"), book).fails(2, &["row 5: \"10.0.9.300\""]);
    server.ctl_with(line, &book[..3000]).fails(2, &["save it as .xlsx"]);
    server.ctl_with(&format!("{line} --sheet berlin"), book).ok();
    assert_eq!(
        server.ctl("list -o csv").ok().replace('"', ""),
        "owner,cidr,bits,since,vlan\ndb-01,10.0.1.7/32,,2026-03-01,30\noffice,10.0.2.0/23,23,,40\n"
    );
}

#[tokio::test]
async fn a_merged_cell_counts_for_each_of_its_rows() {
    for book in [&include_bytes!("../fixtures/merged.xlsx")[..], include_bytes!("../fixtures/merged.xls")] {
        let server = Server::start("").await;
        server.ctl("pool create lab 10.0.0.0/16 --space lab").ok();
        server.ctl_with("adopt -f -", book).ok();
        let list = server.client().list_allocations(&Filter::all_spaces()).await.unwrap().items;
        assert_eq!(
            Vec::from_iter(list.iter().map(|it| format!("{} {}", it.space, it.owner))),
            ["default c", "lab a", "lab b"]
        );
    }
}

#[tokio::test]
async fn no_row_and_no_length_is_lost_without_a_word() {
    let server = Server::start("").await;
    for (file, problem) in [
        ("owner,cidr,note\na,10.0.0.1,\"\nb,10.0.0.2,\"\n", "row 2: a quotation mark takes the next row"),
        (
            "owner;cidr;note\r\na;10.0.0.1;\"old\r\nb;10.0.0.2;19\" rack\r\n",
            "row 2: a quotation mark takes the next row",
        ),
        ("owner,cidr,prefix length\nb,10.0.0.128,#REF!\n", "row 2: the prefix-length \"#REF!\" is not a mask"),
        ("owner,cidr,prefix length\nb,10.0.0.128,26 bits\n", "row 2: the prefix-length \"26 bits\" is not a mask"),
    ] {
        server.ctl_with("adopt -f -", file).fails(2, &[problem]);
    }
    for (file, warning) in [
        (
            "owner,cidr,note\n\"a\",\"10.0.0.1\",\"see\nb,10.0.0.2,\"\n",
            "row 2: a quoted cell has a line that looks like a row",
        ),
        ("Hosts\nb,10.0.0.2\nowner,cidr\na,10.0.0.1\n", "warning: row 2: left out, since it stands above the header"),
    ] {
        let ran = server.ctl_with("adopt -f -", file);
        assert_mentions(&ran.stderr, &[warning]);
        ran.ok();
    }
}

#[tokio::test]
async fn an_empty_list_comes_back_as_no_rows() {
    let server = Server::start("").await;
    let ran = server.ctl_with("adopt -f -", server.ctl("list -o csv").ok());
    assert_mentions(&ran.stderr, &["0 rows"]);
    ran.ok();
}

#[tokio::test]
async fn a_list_comes_back_unchanged_on_its_own_server_and_on_another() {
    let (server, other) = tokio::join!(Server::start(""), Server::start(""));
    let texts = ["x\ty", " padded ", "", "=1+1", "'=1", "a\r\nb", "\\u{9}", "x\u{202e}y", "\"a\";b", "255.255.255.0"];
    let keys = ["Team", "team", "owner", "cidr", "space", "description", "mask", "example.com/Rack", "a_b", "a-b"];
    for (at, text) in texts.iter().enumerate() {
        let blocks = [cidr(&format!("10.0.{at}.0/32")), cidr(&format!("fd00:{at}::/64"))];
        let mut request = AdoptRequest::new(format!("-\u{202e}{at}"), blocks);
        request.labels =
            keys.iter().zip(texts.iter().cycle().skip(at)).skip(at % 3).map(|(key, text)| (*key, *text)).collect();
        request.description = text.trim().into();
        server.client().adopt(request).await.unwrap();
    }
    let (before, csv) = (server.ctl("list -o json").ok(), server.ctl("list -o csv").ok());
    server.ctl_with("adopt -f -", &csv).ok();
    assert_eq!(server.ctl("list -o json").ok(), before);

    other.ctl_with("adopt -f -", &csv).ok();
    let contents = async |server: &Server| {
        let list = server.client().list_allocations(&Filter::default()).await.unwrap().items;
        Vec::from_iter(list.into_iter().map(|it| (it.owner, it.blocks, it.labels, it.description)))
    };
    assert_eq!(contents(&other).await, contents(&server).await);
}
