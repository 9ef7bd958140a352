//! What people type and save.

use std::{
    fmt::Display,
    fs::File,
    io::{self, Read, Write},
    path::Path,
    time::SystemTime,
};

use cidrd::Labels;
use jiff::{Timestamp, Zoned, civil::DateTime, tz::TimeZone};

use crate::{failure::Failure, terminal::note};

const TEXT_FILE_BYTES: u64 = 256 << 20;
pub const NOT_TEXT: &str = "it is not UTF-8 text; save it as UTF-8 (in Excel, as \"CSV UTF-8\")";

/// A file, or stdin for "-".
pub fn open(path: &Path) -> Result<Box<dyn Read + Send>, Failure> {
    if path == Path::new("-") {
        return Ok(Box::new(io::stdin()));
    }
    Ok(Box::new(File::open(path).map_err(|error| unreadable(path, error))?))
}

pub fn unreadable(path: &Path, problem: impl Display) -> Failure {
    Failure::input(format!("cannot read {}: {problem}", path.display()))
}

/// Turns UTF-16 with a byte order mark into UTF-8. Anything else passes unchecked.
pub fn decoded(file: impl Read) -> impl Read {
    encoding_rs_io::DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(file)
}

/// UTF-8, or UTF-16 with a byte order mark.
pub fn read_text(path: &Path) -> Result<String, Failure> {
    let mut text = String::new();
    let problem = match decoded(open(path)?).take(TEXT_FILE_BYTES + 1).read_to_string(&mut text) {
        Ok(bytes) if bytes as u64 > TEXT_FILE_BYTES => {
            format!("it is larger than {} MiB; split it", TEXT_FILE_BYTES >> 20)
        }
        Ok(_) if !text.contains('\0') => return Ok(text),
        Err(error) if error.kind() != io::ErrorKind::InvalidData => error.to_string(),
        _ => NOT_TEXT.into(),
    };
    Err(unreadable(path, problem))
}

/// To the server an empty value is none, so a shell variable that was never set would lift a filter or a guard.
pub fn name(text: &str) -> Result<String, &'static str> {
    cidrd::wire::given(text).ok_or("it is empty")
}

pub fn label(text: &str) -> Result<(String, String), &'static str> {
    let (key, value) = text.split_once('=').ok_or("write KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

/// The labels of a repeated flag. The last value of a key wins.
pub fn labels(pairs: Vec<(String, String)>) -> Labels {
    let mut labels = Labels::default();
    for (key, value) in pairs {
        if let Some(earlier) = labels.get(&key).filter(|&earlier| earlier != value) {
            note(format_args!("warning: the label {key} is given twice; {value:?} replaces {earlier:?}"));
        }
        labels.insert(key, value);
    }
    labels
}

/// Asks on stderr, and reads the answer from stdin.
pub fn confirm(question: &str) -> Result<(), Failure> {
    io::stderr().write_all(format!("{question} [y/N] ").as_bytes()).map_err(|_| Failure::Declined)?;
    let mut answer = String::new();
    io::stdin().read_line(&mut answer).map_err(Failure::io("read the answer"))?;
    if matches!(&*answer.trim().to_lowercase(), "y" | "yes") { Ok(()) } else { Err(Failure::Declined) }
}

/// RFC 3339, a local date and time, or a time ago.
pub fn time(text: &str) -> Result<SystemTime, &'static str> {
    let text = text.trim();
    let local = || text.parse::<DateTime>().ok()?.to_zoned(TimeZone::system()).ok();
    // As a span, "14:00:00" would be 14 hours ago.
    let span = text.parse::<jiff::Span>().ok().filter(|_| !text.contains(':'));
    let ago = || Zoned::now().checked_sub(span?.abs()).ok();
    let time = text.parse::<Timestamp>().ok().or_else(|| local().or_else(ago).map(|zoned| zoned.timestamp()));
    time.map(Into::into).ok_or("write 2026-03-10T14:00:00Z, a local time such as '2026-03-10 14:00', or '2h ago'")
}
