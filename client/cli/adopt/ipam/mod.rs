//! `cidrctl adopt -f --from`: the exports of another IPAM.
//!
//! A file has prefixes, which become pools; addresses, which become allocations; or ranges, which become exclusions.
//! Each run compares its file with the server, so files may come in any order, and again.

mod containers;
mod earlier;
mod names;
mod owners;
mod placeholder;
mod plan;
mod save;
mod source;
mod spaces;
mod summary;

use std::{collections::BTreeSet, path::Path};

use cidrd::{AdoptRequest, Allocation, wire::listed};

use self::{
    earlier::Placement,
    names::VRF_LABEL,
    plan::{Draft, Plan},
    source::{Address, Contents, Reader, Rows},
    spaces::Spaces,
    summary::{Effect, Summary},
};
pub use self::{names::Source, spaces::choice};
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
    spreadsheet::{Header, Layout},
    tables,
    terminal::{escaped, note, write},
};

pub struct Export<'a> {
    pub path: &'a Path,
    pub layout: &'a Layout,
    pub source: Source,
    /// VRFs, each with the space that was chosen for it.
    pub vrfs: &'a [(String, String)],
    pub allows_second_space: bool,
}

/// `common` has what the flags say of every row.
pub async fn run(session: &Session, export: Export<'_>, common: &AdoptRequest) -> Result<(), Failure> {
    export.check_columns()?;
    let mut report = Report::new(export.path);
    let pools = session.client.list_pools(None).await?.items;
    let earlier = earlier::placements(session, &pools).await?;
    let (contents, Rows { prefixes, mut addresses, ranges, folders }) =
        export.read(&session.space, &earlier, &mut report)?;
    let (mut plan, mut summary) = (Plan::new(pools, common), Summary::new(contents, folders));
    plan.add_prefixes(prefixes, &mut report, &mut summary);
    containers::exclude_vrf_prefixes(&mut plan, &mut report);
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
    /// These names mean something only in a plain sheet. Here they would quietly become labels.
    fn check_columns(&self) -> Result<(), Failure> {
        let (host, network) = match self.source {
            Source::Netbox => ("dns-name", "prefix or ip-address"),
            Source::Phpipam => ("hostname", "subnet or ip-address"),
        };
        let names = [("owner", host), ("space", VRF_LABEL), ("cidr", network)];
        let mut names = names.into_iter().chain((self.source == Source::Netbox).then_some(("mask", "")));
        match names.find(|(name, _)| self.layout.gives_name(name)) {
            Some((name, "")) => Err(Failure::input(format!(
                "with --from netbox, no column is read as {name}; write each length after a /"
            ))),
            Some((name, instead)) => {
                Err(Failure::input(format!("with --from, no column is read as {name}; name it {instead} in --column")))
            }
            None => Ok(()),
        }
    }

    pub fn read(
        &self,
        space: &str,
        earlier: &BTreeSet<Placement>,
        report: &mut Report,
    ) -> Result<(Contents, Rows), Failure> {
        let Self { path, layout, source, .. } = *self;
        let mut reader = Reader::new(source, Spaces::new(space, self, earlier));
        let is_header = |header: &Header| !source.possible_contents(header).is_empty();
        let read = layout.read(path, is_header, source.expected_header(), |it| reader.read(it, report));
        let header = report.add(read)?;
        let contents = source.contents(&header).map_err(|problem| {
            note("nothing was adopted");
            Failure::input(format!("{}: {problem}", report.place(Some(header.row))))
        })?;
        if source == Source::Netbox && contents == Contents::Prefixes && !header.has("status") {
            note("warning: the file has no column Status, so each prefix that has others inside counts as a container");
        }
        if !header.has(VRF_LABEL) {
            note(format_args!("warning: the file has no column VRF, so every row goes to the space {space}"));
        }
        for vrf in reader.spaces.unused_choices() {
            note(format_args!("warning: --vrf names {vrf:?}, which no row has"));
        }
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
        if effect == Effect::Unchanged {
            recording.warn_of_expiry(entry, report);
        }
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
    let replaced = listed(replaces.iter().map(|placeholder| &placeholder.spec.name));
    let replaced = if replaces.is_empty() { String::new() } else { format!(", in place of {replaced}") };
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
