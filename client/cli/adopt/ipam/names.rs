//! The names by which an import knows what earlier ones made.

use cidrd::Cidr;

/// Marks what an import made, and so what a later one may change.
pub const IMPORTED_LABEL: &str = "cidrd.io/imported-from";
/// The column, and the label by which a pool or an allocation remembers its VRF.
pub const VRF_LABEL: &str = "vrf";
/// phpIPAM's sections may use the same addresses, so each can have a space of its own.
pub const SECTION_LABEL: &str = "section";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Source {
    Netbox,
    Phpipam,
}

/// `10.1.0.0-16` or `2001-db8-1-48`. A name can have no `/` or `:`, and cannot start with `-`.
pub fn pool_name(cidr: Cidr) -> String {
    let address = cidr.address().to_string();
    let zero = if address.starts_with(':') { "0" } else { "" };
    format!("{zero}{}-{}", address.trim_end_matches(':').replace(':', "-"), cidr.prefix_length())
}

#[test]
fn each_prefix_has_a_name_of_its_own() {
    for (cidr, name) in [
        ("10.1.0.0/16", "10.1.0.0-16"),
        ("2001:db8:1::/48", "2001-db8-1-48"),
        ("2001:db8::1/128", "2001-db8--1-128"),
        ("::/0", "0-0"),
        ("::1/128", "0--1-128"),
    ] {
        assert_eq!(pool_name(cidr.parse().unwrap()), name);
    }
}
