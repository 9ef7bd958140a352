//! The data folder: who may use it, and in which format it is.
//!
//! Opening sled rewrites its files, so the format version stands in a plain file beside them.

use std::{
    fs::{self, File, TryLockError},
    io::{ErrorKind, Write},
    os::unix::fs::{DirBuilderExt, PermissionsExt},
    path::{Path, PathBuf},
};

use super::{FORMAT_VERSION, StoreError, commit_count, wal};

/// A data folder that no other process uses.
pub struct DataDir {
    path: PathBuf,
    _lock: File,
}

impl DataDir {
    /// Locks the folder, creating it if need be, and checks its format.
    pub fn claim(path: &Path) -> Result<Self, StoreError> {
        let path = std::path::absolute(path).map_err(StoreError::io(path))?;
        let new_folders = path.ancestors().take_while(|folder| !folder.exists()).count();
        fs::DirBuilder::new().recursive(true).mode(0o700).create(&path).map_err(StoreError::io(&path))?;
        path.ancestors().skip(1).take(new_folders).try_for_each(sync)?;

        let lock = File::open(&path).map_err(StoreError::io(&path))?;
        lock.try_lock().map_err(|error| match error {
            TryLockError::WouldBlock => StoreError::InUse(path.clone()),
            TryLockError::Error(cause) => StoreError::Io { path: path.clone(), cause },
        })?;
        let folder = Self { path, _lock: lock };
        folder.check_format()?;
        Ok(folder)
    }

    /// Lets a group use a folder. Its owner needs no capability for that, if it is in the group.
    pub fn share(path: &Path, group: u32) -> Result<(), StoreError> {
        std::os::unix::fs::chown(path, None, Some(group))
            .and_then(|()| fs::set_permissions(path, fs::Permissions::from_mode(0o770)))
            .map_err(StoreError::io(path))
    }

    pub fn sled_path(&self) -> PathBuf {
        self.path.join("sled")
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Writes a file so that a power cut leaves all of it or none.
    pub(super) fn create_file(&self, name: &str, contents: &[u8]) -> Result<(), StoreError> {
        let (path, draft) = (self.path.join(name), self.path.join(format!("{name}.new")));
        let write = || {
            let mut file = File::create(&draft)?;
            // Page by page, or the kernel caches it in units so large that each later sync of one page is slower.
            contents.chunks(4096).try_for_each(|page| file.write_all(page))?;
            file.sync_all()?;
            fs::rename(&draft, &path)
        };
        write().map_err(StoreError::io(&self.path))?;
        sync(&self.path)
    }

    /// Before sled is opened, so that an earlier cidrd never opens a folder that this one has changed.
    fn upgrade(&self) -> Result<(), StoreError> {
        if !self.path.join(wal::FILE).exists() {
            self.create_file(wal::FILE, &wal::empty())?;
        }
        self.create_file("format", format!("{FORMAT_VERSION}\n").as_bytes())
    }

    fn check_format(&self) -> Result<(), StoreError> {
        let path = self.path.join("format");
        let text = match fs::read(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                if !self.sled_path().exists() && !self.path.join(commit_count::FILE).exists() {
                    self.create_file(commit_count::FILE, &commit_count::encode(0))?;
                }
                return self.upgrade();
            }
            read => read.map_err(StoreError::io(&path))?,
        };
        match String::from_utf8_lossy(&text).trim().parse() {
            Ok(FORMAT_VERSION) => Ok(()),
            Ok(1..FORMAT_VERSION) => self.upgrade(),
            Ok(newer @ 1..) => Err(StoreError::NewerFormat(newer)),
            _ => Err(StoreError::Damaged(format!("{} does not hold a version number", path.display()))),
        }
    }
}

pub fn sync(path: &Path) -> Result<(), StoreError> {
    File::open(path).and_then(|file| file.sync_all()).map_err(StoreError::io(path))
}
