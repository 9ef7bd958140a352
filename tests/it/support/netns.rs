//! Network namespaces of the test's own.

use std::process::Command;

use super::{run, words};

pub struct Netns(pub String);

impl Netns {
    pub fn new() -> Self {
        let name = format!("cidrd-test-{:08x}", fastrand::u32(..));
        run(&mut words("ip", &format!("netns add {name}")), "").ok();
        let netns = Self(name);
        netns.ip("link set lo up");
        netns.run("sysctl -qw net.ipv6.conf.default.accept_dad=0 net.ipv6.conf.all.accept_dad=0");
        netns
    }

    pub fn command(&self, line: &str) -> Command {
        words("ip", &format!("netns exec {} {line}", self.0))
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> String {
        run(&mut self.command(line), "").ok()
    }

    /// Runs `ip` commands, separated by semicolons.
    #[track_caller]
    pub fn ip(&self, commands: &str) {
        run(&mut words("ip", &format!("-n {} -batch -", self.0)), commands.replace(';', "\n") + "\n").ok();
    }

    /// Joins two namespaces with a veth pair.
    pub fn link(&self, name: &str, other: &Self, other_name: &str) {
        self.ip(&format!("link add {name} type veth peer name {other_name} netns {}; link set {name} up", other.0));
        other.ip(&format!("link set {other_name} up"));
    }

    /// Forwards a port of the namespace's loopback to a loopback address of the test's.
    pub fn forward(&self, port: u16, to: String) {
        let handle = std::fs::File::open(format!("/run/netns/{}", self.0)).unwrap();
        let bind_inside = move || {
            rustix::thread::move_into_link_name_space(std::os::fd::AsFd::as_fd(&handle), None).unwrap();
            std::net::TcpListener::bind(("127.0.0.1", port)).unwrap()
        };
        let listener = std::thread::spawn(bind_inside).join().unwrap();
        listener.set_nonblocking(true).unwrap();
        let listener = tokio::net::TcpListener::from_std(listener).unwrap();
        tokio::spawn(async move {
            while let Ok((mut inside, _)) = listener.accept().await {
                let Ok(mut outside) = tokio::net::TcpStream::connect(&to).await else { continue };
                tokio::spawn(async move { tokio::io::copy_bidirectional(&mut inside, &mut outside).await });
            }
        });
    }
}

impl Drop for Netns {
    fn drop(&mut self) {
        run(&mut words("ip", &format!("netns delete {}", self.0)), "");
    }
}
