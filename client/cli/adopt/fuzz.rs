use clap::{Args, FromArgMatches};

use super::{Export, Sheet, Source, report::Report};
use crate::spreadsheet::Layout;

const SAMPLES: [&[u8]; 9] = [
    b"owner,cidr,space,note\na,10.0.0.0/24,lab,\"two\nlines\"\na,fd00::1,lab,'=1\n",
    b"\xef\xbb\xbfTitle\r\nOwner;CIDR;Subnet mask;end\r\nb;10.1.0.0;255.255.255.0;\r\nc;10.2.0.1;;10.2.0.9\r\n",
    b"Prefix,Status,VRF,Marked Utilized,Description\n10.0.0.0/16,Container,a (1:2),False,x\n",
    b"IP Address\tVRF\tDNS name\tInterface\n10.0.0.7/24\tGlobal\tdb\teth0\n",
    b"Start address,End address,Size\n10.0.0.1/24,10.0.0.9/24,9\n",
    include_bytes!("../../../tests/fixtures/hosts.xlsx"),
    include_bytes!("../../../tests/fixtures/merged.xlsx"),
    include_bytes!("../../../tests/fixtures/merged.xls"),
    include_bytes!("../../../tests/fixtures/phpipam-subnets.xls"),
];

#[test]
fn fuzz_spreadsheet() {
    crate::fuzzer::run(&SAMPLES, |input| {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, input).unwrap();
        let others = ["file", "owner"].map(|name| clap::Arg::new(name).long(name));
        let flags = Layout::augment_args(clap::Command::new("adopt").args(others)).get_matches_from(["adopt"]);
        let (path, layout) = (file.path(), &Layout::from_arg_matches(&flags).unwrap());

        let entries = Sheet { path, layout, has_single_addresses: false }.read("default", &mut Report::new(path));
        assert!(entries.iter().flatten().all(|entry| !entry.owner.is_empty() && !entry.blocks.is_empty()));
        for source in [Source::Netbox, Source::Phpipam] {
            let export = Export { path, layout, source, vrfs: &[], allows_second_space: false };
            export.read("default", &Default::default(), &mut Report::new(path)).ok();
        }
    });
}
