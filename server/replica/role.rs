//! This server's role among its replicas, which decides what it does with a call.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use cidrd::Endpoint;
use tokio::sync::watch;
use tonic::transport::Channel;

use crate::engine::Engine;

/// What the leader may send on one forwarded stream before its caller reads it.
pub const STREAM_WINDOW: u32 = 16 << 10;

#[derive(Clone)]
pub enum ReplicaRole {
    /// Refuses calls, for this reason.
    Unavailable(Arc<str>),
    /// Answers calls. Other replicas prove themselves with the secret.
    Leader(Engine, Option<TermSecret>),
    /// Forwards calls.
    #[cfg_attr(not(feature = "etcd"), expect(dead_code))]
    Follower(Arc<RemoteLeader>),
}

pub type RoleChanges = watch::Receiver<ReplicaRole>;

#[derive(Clone, PartialEq)]
pub struct TermSecret(pub Arc<str>);

/// A follower's connections to the leader. Streams have their own, so that unread ones hold up no other call.
pub struct RemoteLeader {
    pub address: Endpoint,
    pub secret: TermSecret,
    calls: Channel,
    streams: Vec<Channel>,
    next_stream: AtomicUsize,
}

impl RemoteLeader {
    #[cfg(feature = "etcd")]
    pub fn new(address: Endpoint, secret: TermSecret, credentials: &Arc<cidrd::Credentials>) -> Self {
        // A connection carries 1,024 streams, and a follower forwards 4,096. Each connects when it is first used.
        const CONNECTIONS: usize = 8;
        let for_streams = |_| address.channel_with_stream_window(credentials.clone(), Some(STREAM_WINDOW));
        let (calls, streams) = (address.channel(credentials.clone()), (0..CONNECTIONS).map(for_streams).collect());
        Self { address, secret, calls, streams, next_stream: AtomicUsize::new(0) }
    }

    pub fn channel(&self) -> Channel {
        self.calls.clone()
    }

    pub fn stream_channel(&self) -> Channel {
        self.streams[self.next_stream.fetch_add(1, Ordering::Relaxed) % self.streams.len()].clone()
    }
}

impl ReplicaRole {
    pub fn engine(&self) -> Option<Engine> {
        if let Self::Leader(engine, _) = self { Some(engine.clone()) } else { None }
    }

    pub fn is_serving(&self) -> bool {
        !matches!(self, Self::Unavailable(_))
    }
}

/// Announces the role to the service, to health checks and to metrics.
pub struct Leadership(watch::Sender<ReplicaRole>);

impl Default for Leadership {
    fn default() -> Self {
        Self(watch::Sender::new(ReplicaRole::Unavailable("the server is starting".into())))
    }
}

impl Leadership {
    pub fn changes(&self) -> RoleChanges {
        self.0.subscribe()
    }

    pub fn set(&self, role: ReplicaRole) {
        self.0.send_replace(role);
    }

    /// Takes no more calls, and gives those that are queued a moment to commit.
    pub async fn stop(&self) {
        let engine = self.0.send_replace(ReplicaRole::Unavailable("the server is stopping".into())).engine();
        if let Some(engine) = engine {
            tokio::time::timeout(Duration::from_millis(500), engine.run(|_, _| ())).await.ok();
        }
    }
}
