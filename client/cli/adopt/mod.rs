//! `cidrctl adopt`.

mod entry;
mod file;
#[cfg(test)]
mod fuzz;
mod held;
mod ipam;
mod record;
mod report;

use std::{
    io::{self, IsTerminal},
    path::PathBuf,
};

use cidrd::{AdoptRequest, Allocation, Cidr, wire::listed};

use self::{
    file::Sheet,
    ipam::{Export, Source},
    record::{check_late_overlap, overlap, warn_of_conflicts},
};
use crate::{
    allocate::{Details, Precondition, warn_of_expiry_in_use},
    failure::Failure,
    input,
    session::Session,
    spreadsheet::Layout,
    terminal::{escaped, note},
};

#[derive(clap::Args)]
#[command(after_help = "Examples:
  cidrctl adopt router-1 10.32.0.0/24 fd00:10::/64
  cidrctl adopt router-1 fd00:10::/64 --keep-held
  cidrctl adopt -f addresses.csv --dry-run
  cidrctl adopt -f hosts.xlsx --column owner=Hostname --column 'cidr=IP address'
  cidrctl adopt -f netbox_prefixes.csv --from netbox

Without --from, the file has the columns owner and cidr, and may have space. Any others become labels.")]
pub struct Flags {
    #[arg(required_unless_present = "file", requires = "blocks")]
    owner: Option<String>,
    /// These replace what the owner held, which is freed
    #[arg(value_name = "CIDR", value_parser = Cidr::parse_block, value_delimiter = ',')]
    blocks: Vec<Cidr>,
    /// A CSV, .xlsx or .xls file, or - for stdin. It never frees a block
    #[arg(short, long, conflicts_with_all = ["owner", "uid", "revision", "epoch"])]
    file: Option<PathBuf>,
    /// The file is this program's export of prefixes, addresses or IP ranges
    #[arg(long, value_name = "PROGRAM", ignore_case = true, requires = "file")]
    #[arg(conflicts_with_all = ["owner", "ttl", "single_addresses"])]
    from: Option<Source>,
    /// Put this VRF's rows in this space, in place of the space of the VRF's name
    #[arg(long, value_name = "VRF=SPACE", requires = "from", conflicts_with = "owner", value_parser = ipam::choice)]
    vrf: Vec<(String, String)>,
    /// Let rows go to another space than earlier imports of their VRF did
    #[arg(long, requires = "from", conflicts_with = "owner")]
    second_space: bool,
    #[command(flatten)]
    layout: Layout,
    /// Read each row as one address, so 10.0.0.7/24 is 10.0.0.7
    #[arg(long, requires = "file", conflicts_with = "owner")]
    single_addresses: bool,
    /// A label to store; these replace the owner's labels
    #[arg(long, value_name = "KEY=VALUE", value_parser = input::label)]
    label: Vec<(String, String)>,
    /// Add to the owner's blocks and labels, and fail if a block would have to be freed
    #[arg(long)]
    keep_held: bool,
    /// Fail if a block overlaps another owner's, in place of recording a conflict
    #[arg(long)]
    refuse_overlap: bool,
    /// Do not ask before freeing a block
    #[arg(short, long)]
    yes: bool,
    #[command(flatten)]
    details: Details,
    #[command(flatten)]
    precondition: Precondition,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let mut request = AdoptRequest::new(flags.owner.unwrap_or_default(), flags.blocks).space(&session.space);
    (request.labels, request.refuse_overlap) = (input::labels(flags.label), flags.refuse_overlap);
    (request.ttl, request.description) = flags.details.checked(session).await?;
    if let (Some(path), Some(source)) = (&flags.file, flags.from) {
        let export =
            Export { path, layout: &flags.layout, source, vrfs: &flags.vrf, allows_second_space: flags.second_space };
        return ipam::run(session, export, &request).await;
    }
    if let Some(path) = &flags.file {
        let sheet = Sheet { path, layout: &flags.layout, has_single_addresses: flags.single_addresses };
        return file::run(session, sheet, &request).await;
    }
    (request.revision, request.uid) = (flags.precondition.revision(), flags.precondition.uid);
    // Unless a loss is announced below, none may happen, even if the owner is granted a block meanwhile.
    request.keep_held = true;
    let mut losses = Vec::new();
    match session.client.get_allocation(&session.space, &request.owner).await? {
        Some(held) if flags.keep_held => add_held(&mut request, &held),
        Some(held) => losses = allow_losses(&mut request, &held, flags.yes || session.dry_run)?,
        None => {}
    }
    // An older server ignores `refuse_overlap`, but its dry run shows the conflict.
    if flags.refuse_overlap
        && let Some(overlap) = overlap(&session.client.clone().validate_only(true).adopt(request.clone()).await?)
    {
        return Err(Failure::Conflict(format!("{overlap}; nothing was adopted")));
    }
    let adopted = session.client.adopt(request).await?;
    losses.iter().for_each(|loss| note(format_args!("warning: this {loss}; --keep-held prevents that")));
    warn_of_conflicts(&adopted);
    warn_of_expiry_in_use(&adopted.allocation);
    session.note_dry_run();
    session.out.allocation(&adopted.allocation)?;
    check_late_overlap(overlap(&adopted).filter(|_| flags.refuse_overlap))
}

fn add_held(request: &mut AdoptRequest, held: &Allocation) {
    let given = std::mem::take(&mut request.blocks);
    let of_family = |cidr: Cidr| given.iter().copied().find(|it| it.family() == cidr.family()).unwrap_or(cidr);
    request.blocks = held.cidrs().map(of_family).collect();
    let added: Vec<_> = given.iter().filter(|cidr| !request.blocks.contains(cidr)).collect();
    request.blocks.extend(added);
    request.labels = held.labels.iter().chain(request.labels.iter()).collect();
}

/// Lets the request replace what is held, and returns what that loses. On a terminal it asks before freeing a block.
fn allow_losses(request: &mut AdoptRequest, held: &Allocation, is_confirmed: bool) -> Result<Vec<String>, Failure> {
    let mut losses = Vec::new();
    let freed: Vec<_> = held.cidrs().filter(|&cidr| !request.blocks.iter().any(|new| new.contains(cidr))).collect();
    if !freed.is_empty() {
        if !is_confirmed && io::stdin().is_terminal() && io::stderr().is_terminal() {
            input::confirm(&escaped(&format!("This frees {}, which {:?} holds. Go on?", listed(&freed), held.owner)))?;
        }
        losses.push(format!("frees {}, which {:?} held", listed(freed), held.owner));
    }
    let dropped: Vec<_> =
        held.labels.iter().map(|(key, _)| key).filter(|key| request.labels.get(key).is_none()).collect();
    if !request.labels.is_empty() && !dropped.is_empty() {
        losses.push(format!("removes the label(s) {}", listed(dropped)));
    }
    if held.cidrs().any(|cidr| !request.blocks.contains(&cidr)) {
        request.keep_held = false;
        // The revision sees to it that only these blocks are freed. With another uid it would also take the owner over.
        if request.uid.is_none() || held.uid.is_none() || request.uid == held.uid {
            request.revision.get_or_insert(held.revision.clone());
        }
    }
    Ok(losses)
}
