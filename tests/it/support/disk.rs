//! File systems that can fill up, or lose power.

use std::{
    fs::File,
    os::{fd::AsRawFd, unix::fs::MetadataExt},
    path::PathBuf,
};

use tempfile::TempDir;

use super::{run, words};

pub struct Disk {
    pub path: PathBuf,
    folder: TempDir,
}

impl Disk {
    fn unmounted() -> Self {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("mount");
        std::fs::create_dir(&path).unwrap();
        // So that an unmount reaches the mount namespaces that other tests make meanwhile.
        run(words("mount", "--bind --make-shared").args([folder.path(); 2]), "").ok();
        Self { path, folder }
    }

    pub fn tmpfs(size: &str) -> Self {
        let disk = Self::unmounted();
        run(words("mount", &format!("-t tmpfs -o size={size} tmpfs")).arg(&disk.path), "").ok();
        disk
    }

    pub fn remount(&self, options: &str) {
        run(words("mount", &format!("-o remount,{options}")).arg(&self.path), "").ok();
    }

    pub fn ext4() -> Self {
        let disk = Self::unmounted();
        File::create(disk.image()).unwrap().set_len(4 << 30).unwrap();
        run(words("mkfs.ext4", "-q").arg(disk.image()), "").ok();
        disk.mount();
        disk
    }

    /// Drops every write that was not synced, and fails all further ones.
    #[allow(unsafe_code)]
    pub fn cut_power(&self) {
        const EXT4_IOC_SHUTDOWN: libc::Ioctl = 0x8004_587d;
        const NO_LOG_FLUSH: u32 = 2;
        let mount = File::open(&self.path).unwrap();
        let host = self.image().metadata().unwrap().dev();
        assert_ne!(mount.metadata().unwrap().dev(), host, "the disk is not mounted, so this would stop the host's");
        // SAFETY: the descriptor is open, and this request reads one u32 through the pointer.
        assert_eq!(unsafe { libc::ioctl(mount.as_raw_fd(), EXT4_IOC_SHUTDOWN, &NO_LOG_FLUSH) }, 0);
    }

    /// Whatever used the disk must have ended.
    pub fn restore_power(&self) {
        // A process that another test is just starting holds copies of this one's descriptors and mounts for a moment.
        let is_released = (0..3000).any(|_| {
            std::thread::sleep(std::time::Duration::from_millis(10));
            run(words("umount", "").arg(&self.path), "");
            run(words("losetup", "--associated").arg(self.image()), "").ok().is_empty()
        });
        assert!(is_released);
        self.mount();
    }

    fn image(&self) -> PathBuf {
        self.folder.path().join("image")
    }

    fn mount(&self) {
        run(words("mount", "-o loop").arg(self.image()).arg(&self.path), "").ok();
    }
}

impl Drop for Disk {
    fn drop(&mut self) {
        run(words("umount", "--lazy").args([&self.path, self.folder.path()]), "");
    }
}
