//! `cidrctl update`.

use std::time::Duration;

use cidrd::UpdateAllocationRequest;

use crate::{
    allocate::{Precondition, warn_of_expiry_in_use},
    failure::Failure,
    input,
    session::Session,
    terminal::note,
};

#[derive(clap::Args)]
#[group(skip)]
#[command(group = clap::ArgGroup::new("change").required(true).multiple(true))]
#[command(after_help = "Examples:
  cidrctl update web-01 --label team=shop --remove-label trial
  cidrctl update web-01 --ttl 30d                        renew it
  cidrctl update web-01 --no-ttl                         keep it until it is released")]
pub struct Flags {
    owner: String,
    /// Set a label; the others stay
    #[arg(long, group = "change", value_name = "KEY=VALUE", value_parser = input::label)]
    label: Vec<(String, String)>,
    /// Remove a label
    #[arg(long, group = "change", value_name = "KEY")]
    remove_label: Vec<String>,
    /// Replace the description; '' removes it
    #[arg(long, group = "change", value_name = "TEXT")]
    description: Option<String>,
    /// Have the server release it this long from now
    #[arg(long, group = "change", value_name = "DURATION", value_parser = cidrd::text::parse_duration)]
    ttl: Option<Duration>,
    /// Have it never expire
    #[arg(long, group = "change", conflicts_with = "ttl")]
    no_ttl: bool,
    #[command(flatten)]
    precondition: Precondition,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let mut request = UpdateAllocationRequest::new(&flags.owner).space(&session.space);
    (request.revision, request.uid) = (flags.precondition.revision(), flags.precondition.uid);
    request.description = flags.description;
    request.ttl = (flags.no_ttl || flags.ttl.is_some()).then_some(flags.ttl);
    if !(flags.label.is_empty() && flags.remove_label.is_empty()) {
        let held = session.allocation(&flags.owner).await?;
        for missing in flags.remove_label.iter().filter(|key| held.labels.get(key).is_none()) {
            note(format_args!("warning: the allocation has no label {missing:?} to remove"));
        }
        let kept = held.labels.iter().filter(|(key, _)| !flags.remove_label.iter().any(|gone| gone == key));
        request.labels = Some(kept.chain(input::labels(flags.label).iter()).collect());
        // The server replaces all labels, so one that was set since the read would be lost.
        request.revision.get_or_insert(held.revision);
    }
    let allocation = session.client.update_allocation(request).await?;
    warn_of_expiry_in_use(&allocation);
    session.note_dry_run();
    session.out.allocation(&allocation)
}
