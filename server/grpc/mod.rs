//! The gRPC transport: sockets, framing, health and reflection. It has no rules and no authorization.

mod api;
mod authority;
mod budget;
mod connection;
mod connection_limit;
mod health;
mod listen;
mod metered;

use cidrd::proto::DESCRIPTORS;
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;

pub use self::{budget::Budget, listen::Listener};
use crate::{replica::RoleChanges, service::Service};

/// For health and reflection, which anyone may call. Their requests are a name.
const OPEN_MESSAGE_BYTES: usize = 4096;

pub fn routes(service: Service, roles: RoleChanges) -> anyhow::Result<Routes> {
    let reflection = || {
        tonic_reflection::server::Builder::configure()
            .register_encoded_file_descriptor_set(DESCRIPTORS)
            .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
            .register_encoded_file_descriptor_set(tonic_types::pb::FILE_DESCRIPTOR_SET)
    };
    Ok(Routes::new(api::Api(service))
        .add_service(HealthServer::new(health::Health(roles)).max_decoding_message_size(OPEN_MESSAGE_BYTES))
        .add_service(reflection().build_v1()?.max_decoding_message_size(OPEN_MESSAGE_BYTES))
        .add_service(reflection().build_v1alpha()?.max_decoding_message_size(OPEN_MESSAGE_BYTES)))
}
