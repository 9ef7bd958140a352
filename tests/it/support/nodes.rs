//! A cluster of real kubelets, from `tests/cluster`.

use std::{env, os::unix::fs::symlink, path::Path, process::Command};

use tempfile::TempDir;

use super::{CIDRD, manual::Shell, run, words};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");
/// Where the cluster is under the working folder. The tutorial starts its own there.
pub const CLUSTER: &str = "target/practice";

/// A working folder that looks like the checkout. Its cluster ends with it.
pub struct Nodes(TempDir);

impl Nodes {
    pub fn not_started() -> Self {
        let folder = tempfile::tempdir().unwrap();
        for name in ["deploy", "tests"] {
            symlink(Path::new(ROOT).join(name), folder.path().join(name)).unwrap();
        }
        Self(folder)
    }

    /// node1 and node2, with the image localhost/cidrd:0.2.0. `settings` are variables for `tests/cluster up`.
    pub fn start(settings: &str) -> Self {
        Self::start_many(2, settings)
    }

    pub fn start_many(count: usize, settings: &str) -> Self {
        let (nodes, image) = (Self::not_started(), format!("{ROOT}/target/image.tar"));
        assert!(Path::new(&image).exists(), "tests/image builds {image}");
        run(&mut nodes.command(&format!("{settings} tests/cluster up {CLUSTER} {count}")), "").ok();
        run(&mut nodes.command(&format!("tests/cluster load {CLUSTER} {image}")), "").ok();
        nodes
    }

    /// A command in the working folder, with the programs just built on its path.
    pub fn command(&self, line: &str) -> Command {
        let programs = Path::new(CIDRD).parent().unwrap().display();
        let mut command = words("env", line);
        command.current_dir(&self.0).env("PATH", format!("{programs}:{}", env::var("PATH").unwrap()));
        command.env("KUBECACHEDIR", self.0.path().join("cache"));
        command
    }

    pub fn shell(&self, node: &str) -> Shell {
        Shell::start(&mut self.command(&format!("IMAGE=localhost/cidrd tests/cluster run {CLUSTER} {node} bash")))
    }
}

impl Drop for Nodes {
    fn drop(&mut self) {
        if !self.0.path().join(CLUSTER).exists() {
            return;
        }
        if std::thread::panicking() {
            for line in ["get pods -A -o wide", "events -A --types Warning", "-n kube-system logs cidrd-0 --tail 20"] {
                let ran = run(&mut self.command(&format!("tests/cluster run {CLUSTER} node1 kubectl {line}")), "");
                eprintln!("--- kubectl {line}\n{}{}", ran.stdout, ran.stderr);
            }
        }
        let down = run(&mut self.command(&format!("tests/cluster down {CLUSTER}")), "");
        assert!(down.code == Some(0) || std::thread::panicking(), "{down:?}");
    }
}
