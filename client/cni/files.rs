//! Small records and locks in `dataDir`. A record is replaced in one step, so a kill never leaves half of one.

use std::{
    fs::{self, File, TryLockError},
    io::{self, ErrorKind, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::{Serialize, de::DeserializeOwned};
use sha2::{Digest, Sha256};
use tokio::time::Instant;

use crate::error::{Code, Error};

#[derive(Clone, Copy, PartialEq)]
pub enum Survive {
    /// Enough for what a reboot makes void anyway.
    Kill,
    PowerCut,
}

/// A file name for any text.
pub fn digest(text: &str) -> String {
    Sha256::digest(text)[..16].iter().map(|byte| format!("{byte:02x}")).collect()
}

pub fn folder(path: PathBuf) -> Result<PathBuf, Error> {
    // Looking is cheaper than trying, which locks the parent.
    if !path.is_dir() {
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path).map_err(Error::io(&path))?;
    }
    Ok(path)
}

pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Option<T>, Error> {
    let Some(bytes) = if_there(fs::read(path)).map_err(Error::io(path))? else { return Ok(None) };
    serde_json::from_slice(&bytes).map_err(|error| Error::io(path)(error.into()))
}

/// The records of a folder that can be read.
pub fn read_all<T: DeserializeOwned>(folder: &Path) -> Result<Vec<T>, Error> {
    Ok(list(folder)?.iter().filter_map(|path| read(path).ok()?).collect())
}

/// The caller holds the record's lock.
pub fn write(path: &Path, record: &impl Serialize, survive: Survive) -> Result<(), Error> {
    let draft = path.with_extension("new");
    let attempt = || -> io::Result<()> {
        let mut file = File::create(&draft)?;
        file.write_all(&serde_json::to_vec(record)?)?;
        if survive == Survive::PowerCut {
            file.sync_all()?;
        }
        fs::rename(&draft, path)?;
        if survive == Survive::PowerCut {
            // The folders above may be new too.
            path.ancestors().skip(1).take(4).try_for_each(|folder| File::open(folder)?.sync_all())?;
        }
        Ok(())
    };
    attempt().map_err(Error::io(path))
}

/// Changes a small record in one write, which a kill cannot split. Renaming over a file costs a flush on ext4.
/// The caller holds the record's lock.
pub fn overwrite(path: &Path, record: &impl Serialize) -> Result<(), Error> {
    let attempt = || -> io::Result<()> {
        let mut file = File::options().write(true).open(path)?;
        let mut bytes = serde_json::to_vec(record)?;
        bytes.resize(bytes.len().max(file.metadata()?.len() as usize), b' ');
        file.write_all(&bytes)
    };
    attempt().map_err(Error::io(path))
}

pub fn remove(path: &Path) -> Result<(), Error> {
    if_there(fs::remove_file(path)).map(drop).map_err(Error::io(path))
}

/// What is in a folder, except drafts. A missing folder is empty.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>, Error> {
    let paths: io::Result<Vec<_>> =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    Ok(if_there(paths)
        .map_err(Error::io(folder))?
        .into_iter()
        .flatten()
        .filter(|path| path.extension().is_none_or(|it| it != "new"))
        .collect())
}

/// Removes the folders beside `keep`. Another call may be doing the same.
pub fn remove_siblings(keep: &Path) -> Result<(), Error> {
    let siblings = keep.parent().map(list).transpose()?.into_iter().flatten().filter(|path| path != keep);
    siblings.into_iter().try_for_each(|path| if_there(fs::remove_dir_all(&path)).map(drop).map_err(Error::io(&path)))
}

/// Whether a file was removed. A caller that cannot see its folder knows nothing of that.
pub fn is_gone(path: &Path) -> bool {
    path.parent().is_some_and(Path::exists) && matches!(path.try_exists(), Ok(false))
}

pub fn if_there<T>(outcome: io::Result<T>) -> io::Result<Option<T>> {
    match outcome {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Locks a file until the result is dropped or the process ends. `None` if another call has it.
pub fn try_lock(path: &Path) -> Result<Option<File>, Error> {
    let file = File::options().create(true).append(true).open(path).map_err(Error::io(path))?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(Error::io(path)(error)),
    }
}

pub async fn lock(path: &Path, deadline: Instant) -> Result<File, Error> {
    if let Some(file) = try_lock(path)? {
        return Ok(file);
    }
    let file = File::open(path).map_err(Error::io(path))?;
    let (sender, receiver) = tokio::sync::oneshot::channel();
    // A plain thread, which the process does not wait for if the deadline passes.
    std::thread::spawn(move || sender.send(file.lock().map(|()| file)));
    match tokio::time::timeout_at(deadline.max(Instant::now() + Duration::from_millis(100)), receiver).await {
        Ok(Ok(locked)) => locked.map_err(Error::io(path)),
        _ => Err(Error::new(Code::TryAgainLater, format!("another call holds {}", path.display()))),
    }
}
