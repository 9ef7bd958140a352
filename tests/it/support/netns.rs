//! Network namespaces of the test's own.

use std::{os::fd::AsRawFd, process::Command};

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

    /// Forwards a port of the namespace to a loopback address of the test's.
    #[allow(unsafe_code)]
    pub fn forward(&self, port: u16, to: String) {
        let handle = std::fs::File::open(format!("/run/netns/{}", self.0)).unwrap();
        let bind_inside = move || {
            // SAFETY: the descriptor is open, and only this thread moves.
            assert_eq!(unsafe { libc::setns(handle.as_raw_fd(), libc::CLONE_NEWNET) }, 0);
            std::net::TcpListener::bind(("0.0.0.0", port)).unwrap()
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

/// Hosts on one switch, which leads nowhere else.
pub struct Lan {
    pub hosts: Vec<Netns>,
    switch: Netns,
}

impl Lan {
    pub fn new(hosts: usize) -> Self {
        let lan = Self { hosts: (0..hosts).map(|_| Netns::new()).collect(), switch: Netns::new() };
        lan.switch.ip("link add switch type bridge; link set switch up");
        for (at, host) in lan.hosts.iter().enumerate() {
            host.link("eth0", &lan.switch, &format!("port{at}"));
            host.ip(&format!("address add {}/24 dev eth0", Self::address(at)));
            lan.connect(at);
        }
        lan
    }

    pub fn address(host: usize) -> String {
        format!("192.0.2.{}", host + 1)
    }

    /// Its link stays up, and its packets vanish.
    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    pub fn cut_off(&self, host: usize) {
        self.switch.ip(&format!("link set port{host} nomaster"));
    }

    pub fn connect(&self, host: usize) {
        self.switch.ip(&format!("link set port{host} master switch"));
    }
}
