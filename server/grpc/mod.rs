//! The gRPC transport: the API, health and reflection. It has no rules and no authorization.

mod api;
mod health;

use cidrd::proto::DESCRIPTORS;
use tonic::service::Routes;
use tonic_health::pb::health_server::HealthServer;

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
