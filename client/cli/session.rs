//! What every command works with.

use cidrd::{Allocation, Client, Operation, Pool, Reason};

use crate::{failure::Failure, output::Output, terminal::note};

/// Calls in flight at once, for the server to commit together.
pub const AT_ONCE: usize = 128;

pub struct Session {
    pub client: Client,
    pub space: String,
    pub out: Output,
    pub dry_run: bool,
}

impl Session {
    /// Says on stderr that a change was only tried.
    pub fn note_dry_run(&self) {
        if self.dry_run {
            note("dry run: nothing was changed");
        }
    }

    /// A server from before transactions drops a ttl or a description without a word, so it must not be sent one.
    pub async fn require_support(&self, setting: &'static str) -> Result<(), Failure> {
        match self.client.clone().validate_only(true).transact(Vec::<Operation>::new()).await {
            Err(error) if error.reason() == Reason::Unimplemented => Err(Failure::Unsupported(setting)),
            outcome => Ok(outcome.map(drop)?),
        }
    }

    pub async fn allocation(&self, owner: &str) -> Result<Allocation, Failure> {
        let missing = || Failure::NotFound(format!("{owner:?} holds nothing in space {:?}", self.space));
        self.client.get_allocation(&self.space, owner).await?.ok_or_else(missing)
    }

    pub async fn pool(&self, name: &str) -> Result<Pool, Failure> {
        let missing = || Failure::NotFound(format!("there is no pool {name:?} in space {:?}", self.space));
        self.client.get_pool(&self.space, name).await?.ok_or_else(missing)
    }
}
