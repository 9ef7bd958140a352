//! What the subcommands print.

use std::io::{self, Write};

/// A reader such as `head` may close the pipe, which must not stop a move.
pub fn say(line: impl AsRef<str>) {
    writeln!(io::stdout(), "{}", line.as_ref()).ok();
}
