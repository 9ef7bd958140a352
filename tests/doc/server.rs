// A real server for the client's doc example. Cargo tells a doc test of no binary, but `cargo test` has
// built it by now, three folders above OUT_DIR.

use std::{
    io::{self, BufRead, BufReader},
    process::{Child, Command, Stdio},
};

pub struct Server {
    pub url: String,
    process: Child,
    _folder: tempfile::TempDir,
}

pub fn start() -> io::Result<Server> {
    let folder = tempfile::tempdir()?;
    let url = format!("unix:{}/cidrd.sock", folder.path().display());
    let mut process = Command::new(concat!(env!("OUT_DIR"), "/../../../cidrd"))
        .args(["--listen", &url, "--data-dir"])
        .arg(folder.path())
        .stderr(Stdio::piped())
        .spawn()
        .expect("the server is not built; run cargo build first");
    let mut log = BufReader::new(process.stderr.as_mut().unwrap()).lines();
    assert!(log.any(|line| line.unwrap().contains("serving")), "the server did not start");
    Ok(Server { url, process, _folder: folder })
}

impl Drop for Server {
    fn drop(&mut self) {
        self.process.kill().ok();
        self.process.wait().ok();
    }
}
