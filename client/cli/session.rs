//! What every command works with.

use cidrd::{Client, Pool};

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

    pub async fn pool(&self, name: &str) -> Result<Pool, Failure> {
        let missing = || Failure::NotFound(format!("there is no pool {name:?} in space {:?}", self.space));
        self.client.get_pool(&self.space, name).await?.ok_or_else(missing)
    }
}
