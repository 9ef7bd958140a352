//! `cidrctl transfer`.

use std::time::Duration;

use cidrd::TransferRequest;

use crate::{
    allocate::{Precondition, warn_of_expiry_in_use},
    failure::Failure,
    input,
    session::Session,
    terminal::note,
};

#[derive(clap::Args)]
#[command(after_help = "Example:\n  cidrctl transfer team-a/db team-b/db")]
pub struct Flags {
    owner: String,
    /// It must hold nothing
    new_owner: String,
    /// Have the server release it this long from now [default: it never expires]
    #[arg(long, value_name = "DURATION", value_parser = cidrd::text::parse_duration)]
    ttl: Option<Duration>,
    /// The new owner's incarnation
    #[arg(long, value_name = "UID", value_parser = input::name)]
    new_uid: Option<String>,
    #[command(flatten)]
    precondition: Precondition,
}

pub async fn run(session: &Session, flags: Flags) -> Result<(), Failure> {
    let mut request = TransferRequest::new(flags.owner, &flags.new_owner).space(&session.space);
    (request.revision, request.uid) = (flags.precondition.revision(), flags.precondition.uid);
    (request.ttl, request.new_uid) = (flags.ttl, flags.new_uid);
    let allocation = session.client.transfer(request).await.inspect_err(|error| {
        if error.is_unavailable() {
            note(format_args!("to see whether the blocks have moved, get {:?}", flags.new_owner));
        }
    })?;
    warn_of_expiry_in_use(&allocation);
    session.note_dry_run();
    session.out.allocation(&allocation)
}
