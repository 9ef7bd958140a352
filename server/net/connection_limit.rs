//! How many connections one listener keeps open, in all and from one host.

use std::{
    collections::HashMap,
    net::IpAddr,
    sync::{Arc, Weak},
};

/// Each takes memory for its buffers, however idle it is.
const CONNECTIONS: usize = 8192;
/// So that one other host cannot use them all.
const CONNECTIONS_PER_HOST: usize = 512;

/// Counts references: each open connection holds one to the listener's counter, and one to its host's.
#[derive(Default)]
pub struct ConnectionLimit {
    all: Arc<()>,
    hosts: HashMap<IpAddr, Weak<()>>,
}

/// One open connection's place within the limits.
pub struct Slot {
    _counters: [Arc<()>; 2],
}

impl ConnectionLimit {
    /// `host` is `None` on a Unix socket.
    pub fn admit(&mut self, host: Option<IpAddr>) -> Option<Slot> {
        if self.hosts.len() == self.hosts.capacity() {
            self.hosts.retain(|_, counter| counter.strong_count() > 0);
        }
        let host = host.filter(|host| !host.is_loopback());
        let of_host = host.and_then(|host| self.hosts.get(&host)?.upgrade()).unwrap_or_default();
        self.hosts.extend(host.map(|host| (host, Arc::downgrade(&of_host))));
        let has_room =
            Arc::strong_count(&self.all) <= CONNECTIONS && Arc::strong_count(&of_host) <= CONNECTIONS_PER_HOST;
        has_room.then(|| Slot { _counters: [self.all.clone(), of_host] })
    }
}

#[test]
fn a_host_with_too_many_connections_waits_for_one_to_close_and_holds_no_other_up() {
    let (mut limit, host) = (ConnectionLimit::default(), Some(IpAddr::from([192, 0, 2, 1])));
    let mut open: Vec<_> = (0..1000).map_while(|_| limit.admit(host)).collect();
    assert_eq!(open.len(), CONNECTIONS_PER_HOST);
    assert!(limit.admit(Some([192, 0, 2, 2].into())).is_some());
    open.pop();
    assert!(limit.admit(host).is_some());
    open.extend((0..10_000).map_while(|_| limit.admit(Some([127, 0, 0, 1].into()))));
    assert_eq!(open.len(), CONNECTIONS);
}
