//! What the columns of NetBox and phpIPAM mean.

use std::{net::IpAddr, rc::Rc};

use cidrd::{AddressError, Cidr, Labels, Span, wire::excerpt};

use super::{
    names::{IMPORTED_LABEL, SECTION_LABEL, Source, VRF_LABEL},
    spaces::Spaces,
};
use crate::{
    adopt::{entry::Notes, report::Report},
    spreadsheet::{Header, Record, mask},
};

// The server's limits. A long comment should not stop a whole export, so it is cut.
pub const LABEL_BYTES: usize = cidrd::limits::LABEL_VALUE_BYTES;
const DESCRIPTION_BYTES: usize = cidrd::limits::DESCRIPTION_BYTES;

/// These follow from other rows or from the clock. As labels they would soon be wrong.
const DERIVED_COLUMNS: [&str; 9] =
    ["assigned", "children", "created", "depth", "last-seen", "last-updated", "master-subnet", "subnet", "utilization"];

const NETBOX_STATUSES: [&str; 4] = ["container", "active", "reserved", "deprecated"];

/// NetBox exports a VRF's name as it stands in its web page.
const HTML_ESCAPES: [(&str, &str); 5] =
    [("&lt;", "<"), ("&gt;", ">"), ("&quot;", "\""), ("&#x27;", "'"), ("&amp;", "&")];

#[derive(Clone, Copy, PartialEq, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Contents {
    Prefixes,
    Addresses,
    Ranges,
}

pub struct Prefix {
    pub row: usize,
    pub space: Rc<str>,
    pub cidr: Cidr,
    /// `None` if the file does not say.
    pub is_container: Option<bool>,
    /// It is deprecated, or its addresses are all in use though they are not recorded.
    pub is_closed: bool,
    pub notes: Notes,
}

pub struct Address {
    pub row: usize,
    pub space: Rc<str>,
    pub address: IpAddr,
    /// The DNS name, or else the device.
    pub host: Option<Box<str>>,
    pub interface: Option<Box<str>>,
    pub is_gateway: bool,
    pub notes: Notes,
}

pub struct Range {
    pub span: Span,
    /// The pool to make for it, if none contains it.
    pub subnet: Prefix,
}

/// The rows of one file, which are all of one kind.
#[derive(Default)]
pub struct Rows {
    pub prefixes: Vec<Prefix>,
    pub addresses: Vec<Address>,
    pub ranges: Vec<Range>,
    /// phpIPAM's folders, which have no addresses.
    pub folders: usize,
}

pub struct Reader<'a> {
    source: Source,
    /// As the header tells, once the first row has come.
    contents: Option<Result<Contents, String>>,
    pub spaces: Spaces<'a>,
    pub rows: Rows,
}

impl Source {
    pub fn name(self) -> &'static str {
        match self {
            Self::Netbox => "netbox",
            Self::Phpipam => "phpipam",
        }
    }

    pub fn expected_header(self) -> &'static str {
        match self {
            Self::Netbox => {
                "an export of NetBox, in English, has the column Prefix, or IP Address, or Start address and End address"
            }
            Self::Phpipam => "an export of phpIPAM, in English, has the column Subnet or IP Address",
        }
    }

    /// Each column has one name in an export, and may have another in the form that the program itself imports.
    pub fn possible_contents(self, header: &Header) -> Vec<Contents> {
        let has = |names: &[&str]| names.iter().any(|name| header.has(name));
        let fits = match self {
            Self::Netbox => [
                has(&["prefix", "prefix-flat"]),
                has(&["ip-address", "address"]),
                has(&["start-address"]) && has(&["end-address"]),
            ],
            Self::Phpipam => [has(&["subnet"]), has(&["ip-address", "ip-addr"]), false],
        };
        let all = [Contents::Prefixes, Contents::Addresses, Contents::Ranges];
        all.into_iter().zip(fits).filter_map(|(contents, fits)| fits.then_some(contents)).collect()
    }

    /// A custom field can have the name of another export's main column. The other columns then decide.
    pub fn contents(self, header: &Header) -> Result<Contents, String> {
        let mut possible = self.possible_contents(header);
        if possible.len() > 1 {
            possible.retain(|&contents| {
                let has = |names: &[&str]| names.iter().any(|name| header.has(name));
                match (self, contents) {
                    (Self::Netbox, Contents::Prefixes) => has(&["children", "depth", "prefix-flat", "is-pool"]),
                    (Self::Netbox, Contents::Addresses) => has(&["assigned", "dns-name", "nat-inside"]),
                    (Self::Netbox, Contents::Ranges) => has(&["size", "marked-populated", "mark-populated"]),
                    // Its addresses have the column Subnet too.
                    (Self::Phpipam, _) => has(&["master-subnet"]) == (contents == Contents::Prefixes),
                }
            });
        }
        match possible[..] {
            [contents] => Ok(contents),
            _ => Err("the header fits more than one of prefixes, addresses and ranges; \
                rename the custom field with --column, or use --ignore-column"
                .into()),
        }
    }

    /// How it writes that a row has no VRF.
    fn no_vrf(self) -> &'static str {
        match self {
            Self::Netbox => "Global",
            Self::Phpipam => "default",
        }
    }
}

impl<'a> Reader<'a> {
    pub fn new(source: Source, spaces: Spaces<'a>) -> Self {
        Self { source, contents: None, spaces, rows: Rows::default() }
    }

    pub fn read(&mut self, mut record: Record, report: &mut Report) -> Result<(), String> {
        if let Some(vrf) = record.take(VRF_LABEL).filter(|vrf| !vrf.eq_ignore_ascii_case(self.source.no_vrf())) {
            record.put(VRF_LABEL, HTML_ESCAPES.iter().fold(vrf, |vrf, (escape, text)| vrf.replace(escape, text)));
        }
        let contents = self.contents.get_or_insert_with(|| self.source.contents(record.header)).clone()?;
        let space = self.spaces.of(record.get(VRF_LABEL), record.get(SECTION_LABEL))?;
        match contents {
            Contents::Prefixes => self.prefix(record, space, report),
            Contents::Addresses => self.address(record, space, report),
            Contents::Ranges => self.range(record, space),
        }
    }

    fn prefix(&mut self, mut record: Record, space: Rc<str>, report: &mut Report) -> Result<(), String> {
        let row = record.row;
        let (cidr, is_container, is_closed);
        if self.source == Source::Netbox {
            let cell = record.take("prefix").or(record.take("prefix-flat")).ok_or("the prefix is empty")?;
            cidr = cell.parse().map_err(|error: AddressError| error.to_string())?;
            let status = record.get("status").map(str::to_lowercase);
            if let Some(other) = status.as_deref().filter(|status| !NETBOX_STATUSES.contains(status)) {
                let fix = "if it is a translation, export in English";
                report.warn(row, format!("the status {:?} counts as active; {fix}", excerpt(other)));
            }
            is_container = record.header.has("status").then(|| status.as_deref() == Some("container"));
            let seems_marked =
                !record.header.has("marked-utilized") && record.get("utilization").is_some_and(may_be_mark);
            if seems_marked {
                report.warn(row, "100% counts as marked as utilized, since the file has no column Marked Utilized");
            }
            is_closed = is_set(&record, &["marked-utilized", "mark-utilized"])?
                || seems_marked
                || status.as_deref() == Some("deprecated");
        } else {
            let cell = record.take("subnet").ok_or("the subnet is empty")?;
            if cell.ends_with("(folder)") {
                report.warn(row, "left out, since a folder has no addresses");
                self.rows.folders += 1;
                return Ok(());
            }
            let mask = record.take("mask").filter(|_| !cell.contains('/'));
            cidr = mask::network_of(&cell, mask.as_deref())?;
            (is_container, is_closed) = (None, false);
        }
        let notes = self.notes(record, report)?;
        self.rows.prefixes.push(Prefix { row, space, cidr, is_container, is_closed, notes });
        Ok(())
    }

    fn address(&mut self, mut record: Record, space: Rc<str>, report: &mut Report) -> Result<(), String> {
        let column = ["ip-address", "ip-addr"].into_iter().find(|name| record.header.has(name)).unwrap_or("address");
        let address = mask::address_of(&record.take(column).ok_or("the address is empty")?)?;
        let first = |names: &[&str]| names.iter().find_map(|name| record.get(name)).map(Box::from);
        let (host, interface, is_gateway) = match self.source {
            Source::Netbox => {
                (first(&["dns-name", "parent", "device", "virtual-machine"]), first(&["interface"]), false)
            }
            Source::Phpipam => {
                (first(&["hostname", "device"]), first(&["port"]), is_set(&record, &["gateway", "is-gateway"])?)
            }
        };
        let (row, notes) = (record.row, self.notes(record, report)?);
        self.rows.addresses.push(Address { row, space, address, host, interface, is_gateway, notes });
        Ok(())
    }

    fn range(&mut self, record: Record, space: Rc<str>) -> Result<(), String> {
        let start = record.get("start-address").ok_or("the start address is empty")?;
        let end = record.get("end-address").ok_or("the end address is empty")?;
        let span = Span::new(mask::address_of(start)?, mask::address_of(end)?).map_err(|error| error.to_string())?;
        let length = Cidr::parse_interface(start).map_or(128, |(_, subnet)| subnet.prefix_length());
        let mut around = (0..=length).rev().filter_map(|length| Cidr::around(span.first(), length));
        let cidr = around.find(|cidr| cidr.contains(span.last().into())).expect("a /0 contains its whole family");
        let vrf = record.get(VRF_LABEL).map(|vrf| (VRF_LABEL, vrf));
        let notes = Notes::new("", &vrf.into_iter().chain([(IMPORTED_LABEL, self.source.name())]).collect());
        let subnet = Prefix { row: record.row, space, cidr, is_container: Some(true), is_closed: true, notes };
        self.rows.ranges.push(Range { span, subnet });
        Ok(())
    }

    fn notes(&self, mut record: Record, report: &mut Report) -> Result<Notes, String> {
        let description = record.take("description").unwrap_or(std::mem::take(&mut record.description));
        for column in DERIVED_COLUMNS {
            record.take(column);
        }
        let cells = record.labels()?;
        report.saw_labels(&cells);
        let mut cut = |name: &str, text: &str, most: usize| {
            if text.len() > most {
                report.warn(record.row, format!("only the first {most} bytes of the column {name} are kept"));
            }
            text[..text.floor_char_boundary(most)].to_owned()
        };
        let mut labels = Labels::from_iter(cells.iter().map(|(key, cell)| (key, cut(key, cell, LABEL_BYTES))));
        labels.insert(IMPORTED_LABEL, self.source.name());
        Ok(Notes::new(&cut("description", &description, DESCRIPTION_BYTES), &labels))
    }
}

/// The usual columns show the mark only as `100%`, and a prefix that is just full as `100.0%`. A spreadsheet turns both
/// into `1` or `100.00%`.
fn may_be_mark(utilization: &str) -> bool {
    let number = |text: &str| text.trim().replace(',', ".").parse::<f64>().ok();
    match utilization.strip_suffix('%') {
        Some(percent) => percent != "100.0" && number(percent) == Some(100.0),
        None => [Some(1.0), Some(100.0)].contains(&number(utilization)),
    }
}

/// A tick in a column of one of these names.
fn is_set(record: &Record, names: &[&str]) -> Result<bool, String> {
    let Some((name, cell)) = names.iter().find_map(|name| Some((name, record.get(name)?))) else { return Ok(false) };
    match &*cell.to_lowercase() {
        "true" | "yes" | "1" => Ok(true),
        "false" | "no" | "0" => Ok(false),
        _ => Err(format!("the column {name} is {:?}; write true or false", excerpt(cell))),
    }
}
