//! Who leads. A server on sled always does; replicas on etcd elect one of their number.

#[cfg(feature = "etcd")]
mod election;
pub mod first_pools;
mod flags;
mod leader;
#[cfg(feature = "etcd")]
mod on_etcd;
mod role;

#[cfg(feature = "etcd")]
pub use self::on_etcd::Replica;
pub use self::{
    flags::EtcdFlags,
    leader::Leader,
    role::{Leadership, RemoteLeader, ReplicaRole, RoleChanges, STREAM_WINDOW},
};
