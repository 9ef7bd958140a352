//! The server under test, with a clock that can be set.

use std::{env, fs, path::PathBuf, process::Command};

use tempfile::TempDir;

use super::load::SERVER_FLAGS;
use crate::support::CIDRD;

pub struct Program {
    pub path: String,
    bug: &'static str,
    pub folder: TempDir,
}

impl Program {
    pub fn sound() -> Self {
        Self {
            path: env::var("CIDRD_FAULT_PROGRAMS").map_or(CIDRD.into(), |folder| folder + "/cidrd"),
            bug: "",
            folder: tempfile::tempdir().unwrap(),
        }
    }

    pub fn with_bug(bug: &'static str) -> Self {
        Self {
            path: env::var("CIDRD_PLANTED_PROGRAMS").expect("tests/run builds programs with planted bugs") + "/cidrd",
            bug,
            ..Self::sound()
        }
    }

    pub fn socket(&self, server: usize) -> String {
        format!("unix:{}/{server}.sock", self.folder.path().display())
    }

    /// Makes a command that runs [`Self::path`] into one of the servers.
    pub fn complete<'a>(&self, command: &'a mut Command, server: usize) -> &'a mut Command {
        if !self.clock(server).exists() {
            self.set_clock(server, 0);
        }
        command.args(SERVER_FLAGS.split(' ')).args(["--listen", &self.socket(server)]).envs([
            ("CIDRD_PLANTED_BUG", self.bug),
            ("LD_PRELOAD", "/usr/$LIB/faketime/libfaketimeMT.so.1"),
            ("FAKETIME_TIMESTAMP_FILE", self.clock(server).to_str().unwrap()),
            ("FAKETIME_CACHE_DURATION", "1"),
            ("FAKETIME_DONT_FAKE_MONOTONIC", "1"),
            ("FAKETIME_FORCE_MONOTONIC_FIX", "0"),
            ("FAKETIME_DISABLE_SHM", "1"),
        ])
    }

    /// By less than the age at which history is trimmed.
    pub fn jump_clock(&self, server: usize, random: &mut fastrand::Rng) {
        self.set_clock(server, random.i32(1..30) * if random.bool() { 1 } else { -1 });
    }

    fn set_clock(&self, server: usize, days: i32) {
        let draft = self.clock(server).with_extension("new");
        fs::write(&draft, format!("{days:+}d\n")).unwrap();
        fs::rename(draft, self.clock(server)).unwrap();
    }

    fn clock(&self, server: usize) -> PathBuf {
        self.folder.path().join(format!("{server}.clock"))
    }
}
