//! `cidrctl adopt -f --from`: the exports of another IPAM.
//!
//! A file has prefixes, which become pools; addresses, which become allocations; or ranges, which become exclusions.
//! Each run compares its file with the server, so files may come in any order, and again.

mod owners;
mod plan;
mod save;
mod source;
mod spaces;
mod summary;

use std::path::Path;

use cidrd::{
    AdoptRequest, Allocation, Pool,
    wire::{listed, string},
};

use self::{
    plan::{Draft, Plan},
    source::{Address, Contents, IMPORTED_LABEL, Reader, Rows},
    spaces::{Spaces, VRF_LABEL},
    summary::{Effect, Summary},
};
pub use self::{source::Source, spaces::choice};
use super::{
    entry::Entry,
    held,
    record::{Recording, check_late_overlap},
    report::Report,
};
use crate::{
    failure::Failure,
    output::Format,
    session::Session,
    spreadsheet::Layout,
    tables,
    terminal::{escaped, note, write},
};

pub struct Export<'a> {
    pub path: &'a Path,
    pub layout: &'a Layout,
    pub source: Source,
    /// VRFs, each with the space that was chosen for it.
    pub vrfs: &'a [(String, String)],
}

/// `common` has what the flags say of every row.
pub async fn run(session: &Session, export: Export<'_>, common: &AdoptRequest) -> Result<(), Failure> {
    let mut report = Report::new(export.path);
    let pools = session.client.list_pools(None).await?.items;
    let (contents, Rows { prefixes, mut addresses, ranges, folders }) = export.read(session, &pools, &mut report)?;
    let (mut plan, mut summary) = (Plan::new(pools, common), Summary::new(contents, folders));
    plan.add_prefixes(prefixes, &mut report, &mut summary);
    plan.add_ranges(ranges, &mut report, &mut summary);
    owners::drop_repeats(&mut addresses, &mut report, &mut summary);
    addresses.iter().for_each(|address| place(address, &mut plan, &mut report));
    if addresses.is_empty() {
        report.stop_at_problems()?;
    }
    let checked = save::check(session, &plan, &mut report).await?;
    let late_overlap = record(session, addresses, common, &mut report, &mut summary).await?;
    checked.save(session, &report).await?;

    plan.changes().try_for_each(|draft| preview(session, || describe(draft)))?;
    let created = plan.changes().filter(|draft| draft.current.is_none()).count();
    if created > 0 {
        note(format_args!(
            "{created} new pool(s) are paused; once all prefixes, addresses and ranges are in, run `cidrctl pool resume --all --all-spaces`"
        ));
    }
    session.note_dry_run();
    session.out.show(|| escaped(&summary.text()) + "\n", || serde_json::json!(summary))?;
    check_late_overlap(late_overlap)
}

impl Export<'_> {
    fn read(&self, session: &Session, pools: &[Pool], report: &mut Report) -> Result<(Contents, Rows), Failure> {
        let Self { path, layout, source, vrfs } = *self;
        let imported = pools.iter().filter(|pool| pool.spec.labels.get(IMPORTED_LABEL).is_some());
        let mut reader = Reader { source, spaces: Spaces::new(&session.space, vrfs, imported), rows: Rows::default() };
        let read = layout.read(
            path,
            |it| source.contents(it).is_some(),
            source.expected_header(),
            |it| reader.read(it, report),
        );
        let (header, problems) = read.inspect_err(|_| note("nothing was adopted"))?;
        report.problems = problems;
        if !header.has(VRF_LABEL) {
            note(format_args!("warning: the file has no column VRF, so every row goes to the space {}", session.space));
        }
        for vrf in reader.spaces.unused_choices() {
            note(format_args!("warning: --vrf names {vrf:?}, which no row has"));
        }
        let contents = source.contents(&header).expect("that made it the header");
        if contents == Contents::Ranges {
            note("an exclusion is only its addresses, so the other columns are not kept");
        }
        Ok((contents, reader.rows))
    }
}

fn place(Address { row, space, address, is_gateway, .. }: &Address, plan: &mut Plan, report: &mut Report) {
    if !plan.has_pool_around(space, (*address).into()) {
        report.warn(*row, "in no pool, until one is made around it");
    }
    if *is_gateway && let Err(why) = plan.add_gateway(*row, space, *address) {
        report.warn(*row, format!("held, but not made a gateway, since {why}"));
    }
}

/// Sends only what differs from the server. The result is for [`check_late_overlap`].
async fn record(
    session: &Session,
    addresses: Vec<Address>,
    common: &AdoptRequest,
    report: &mut Report<'_>,
    summary: &mut Summary,
) -> Result<Option<String>, Failure> {
    let held = held::read(session, owners::questions(&addresses)).await?;
    let recording = Recording { session, common, held: &held };
    let mut entries = owners::entries(addresses, &held, report);
    entries.retain_mut(|entry| {
        let rows = entry.blocks.len();
        owners::keep_other_family(entry, &held);
        let effect = match held.contains_key(&entry.key()) {
            false => Effect::Added,
            true if recording.is_recorded(entry) => Effect::Unchanged,
            true => Effect::Changed,
        };
        (0..rows).for_each(|_| summary.count(&entry.space, effect));
        effect != Effect::Unchanged
    });
    let recorded = |Entry { row, space, owner, blocks, .. }: &Entry, _: Allocation| {
        preview(session, || format!("row {row}: {owner} holds {} in space {space}", listed(blocks)))
    };
    recording.run(entries, report, recorded).await
}

fn describe(Draft { spec, current, replaces, row }: &Draft) -> String {
    let what = match (current, &spec.parent) {
        (Some(current), _) => tables::differences(&current.spec, spec).join("; "),
        (None, Some(parent)) => format!("new, of {}, inside {parent}", spec.kind),
        (None, None) => format!("new, of {}", spec.kind),
    };
    let replaced = string(replaces.as_ref().map(|placeholder| format!(", in place of {}", placeholder.spec.name)));
    format!("row {}: pool {} in space {}: {what}{replaced}", row.unwrap_or_default(), spec.name, spec.space)
}

/// A dry run lists each change, since there is nothing to look at afterwards.
fn preview(session: &Session, line: impl FnOnce() -> String) -> Result<(), Failure> {
    if session.dry_run && session.out.format == Format::Table {
        write((escaped(&line()) + "\n").as_bytes())
    } else {
        Ok(())
    }
}
