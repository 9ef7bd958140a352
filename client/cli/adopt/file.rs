//! `cidrctl adopt -f` on the sheets that teams keep: owner, CIDR and space columns, and any others as labels.

use std::{collections::BTreeSet, path::Path, rc::Rc};

use cidrd::{AdoptRequest, DEFAULT_SPACE, wire::Encode};
use serde_json::json;

use super::{
    entry::{Entries, Entry, Names, Notes},
    held::{self, Question},
    record::{Recording, check_late_overlap},
    report::Report,
};
use crate::{
    failure::Failure,
    output::json,
    session::Session,
    spreadsheet::{Header, Layout, Record, mask},
};

const EXPECTED: &str = "it needs the columns owner and cidr, between commas, semicolons or tabs. \
    Name others for them with --column, or give --from netbox or --from phpipam for an export";

pub struct Sheet<'a> {
    pub path: &'a Path,
    pub layout: &'a Layout,
    /// Each row is one address, whatever mask it has.
    pub has_single_addresses: bool,
}

/// `common` has what the flags say of every row.
pub async fn run(session: &Session, sheet: Sheet<'_>, common: &AdoptRequest) -> Result<(), Failure> {
    let mut report = Report::new(sheet.path);
    let mut entries = sheet.read(&session.space, &mut report)?;
    drop_misplaced(session, &mut entries, &mut report).await?;
    let owners = entries.iter().map(|entry| (entry.space.clone(), Question::Owner(entry.owner.clone())));
    let held = held::read(session, owners).await?;
    let mut allocations = Vec::new();
    let keep = |_: &Entry, allocation| {
        allocations.push(allocation);
        Ok(())
    };
    let late_overlap = Recording { session, common, held: &held }.run(entries, &mut report, keep).await?;
    session.note_dry_run();
    session.out.allocations(
        &allocations,
        || json!({"allocations": Vec::from_iter(allocations.iter().map(|it| json(&it.encode())))}),
    )?;
    check_late_overlap(late_overlap)
}

impl Sheet<'_> {
    /// Rows that name no space are in `default_space`.
    pub fn read(&self, default_space: &str, report: &mut Report) -> Result<Vec<Entry>, Failure> {
        let is_header = |header: &Header| header.has("owner") && header.has("cidr");
        let (mut entries, mut spaces) = (Entries::default(), Names::default());
        let read = self.layout.read(self.path, is_header, EXPECTED, |mut record| {
            let space = spaces.get(record.take("space").as_deref().unwrap_or(default_space));
            entries.add(self.entry(&mut record, space, report)?)
        });
        report.add(read)?;
        Ok(entries.into_vec())
    }

    fn entry(&self, record: &mut Record, space: Rc<str>, report: &mut Report) -> Result<Entry, String> {
        let owner = record.take("owner").ok_or("the owner is empty")?;
        let cell = record.take("cidr").ok_or_else(|| format!("the CIDR of {owner:?} is empty"))?;
        let labels = record.labels()?;
        report.saw_labels(&labels);
        let block =
            if self.has_single_addresses { mask::address_of(&cell)?.into() } else { mask::block_of(&cell, &labels)? };
        if !self.has_single_addresses && mask::may_be_missing(&cell, block) {
            let fix = "so it is one address; write its length after a /";
            report.warn(record.row, format!("{} looks like a network, but has no mask, {fix}", block.address()));
        }
        let notes = Notes::new(&record.description, &labels);
        Ok(Entry { row: record.row, space, owner: owner.into(), blocks: vec![block], notes })
    }
}

/// A block that lands in the wrong space is granted again in the right one. So a row's space must be a known one.
async fn drop_misplaced(session: &Session, entries: &mut Vec<Entry>, report: &mut Report<'_>) -> Result<(), Failure> {
    if entries.iter().all(|entry| *entry.space == session.space) {
        return Ok(());
    }
    let spaces: BTreeSet<_> =
        session.client.list_pools(None).await?.items.into_iter().map(|it| it.spec.space).collect();
    entries.retain(|Entry { row, space, .. }| {
        let problem = if **space == session.space {
            return true;
        } else if session.space != DEFAULT_SPACE {
            format!("its space is {space:?}, but --space is {:?}; leave --space out, or split the file", session.space)
        } else if !spaces.contains(&**space) {
            format!("the space {space:?} has no pool; create one first, or rename the column if it is a label")
        } else {
            return true;
        };
        report.problems.push((*row, problem));
        false
    });
    Ok(())
}
