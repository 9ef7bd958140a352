// A real server for the client's doc example. Cargo tells a doc test of no binary, so it is run through Cargo.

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
    let features = [("aws", cfg!(feature = "aws")), ("gcp", cfg!(feature = "gcp")), ("etcd", cfg!(feature = "etcd"))];
    let mut process = Command::new(env!("CARGO"))
        .args(["run", "--quiet", "--manifest-path", concat!(env!("CARGO_MANIFEST_DIR"), "/Cargo.toml")])
        .args(features.iter().filter(|(_, is_on)| *is_on).map(|(name, _)| format!("--features={name}")))
        .args(["--", "--listen", &url, "--data-dir"])
        .arg(folder.path())
        .stderr(Stdio::piped())
        .spawn()?;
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
