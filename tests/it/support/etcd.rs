//! A real etcd of one member, on loopback.

use tempfile::TempDir;

use super::{Process, Ran, own_loopback, run, words};

pub struct Etcd {
    pub url: String,
    _process: Process,
    _folder: TempDir,
}

impl Etcd {
    /// It does not wait: etcd's callers do.
    pub fn start(flags: &str) -> Self {
        Self::start_at(&own_loopback().to_string(), flags)
    }

    pub fn start_at(host: &str, flags: &str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let scheme = if flags.contains("--cert-file") { "https" } else { "http" };
        let (url, peer) = (format!("{scheme}://{host}:12379"), format!("http://{host}:12380"));
        let flags = member_flags("one", &url, &peer) + &format!(" --initial-cluster one={peer} {flags}");
        let _process = Process::spawn(words("etcd", &flags).arg("--data-dir").arg(folder.path()));
        Self { url, _process, _folder: folder }
    }

    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    pub fn ctl(&self, line: &str) -> Ran {
        run(
            &mut words("etcdctl", &format!("--endpoints {} --dial-timeout 60s --command-timeout 60s {line}", self.url)),
            "",
        )
    }
}

pub fn member_flags(name: &str, clients: &str, peer: &str) -> String {
    format!(
        "--name {name} --listen-client-urls {clients} --advertise-client-urls {clients} \
         --listen-peer-urls {peer} --initial-advertise-peer-urls {peer}"
    )
}
