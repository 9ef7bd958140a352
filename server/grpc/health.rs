//! gRPC's health service, which follows the replica's role.

use futures::{StreamExt, stream::BoxStream};
use tokio_stream::wrappers::WatchStream;
use tonic::{Request, Response, Status};
use tonic_health::pb::{HealthCheckRequest, HealthCheckResponse, health_check_response::ServingStatus, health_server};

use crate::replica::{ReplicaRole, RoleChanges};

pub struct Health(pub RoleChanges);

fn check_name(request: &Request<HealthCheckRequest>) -> Result<(), Status> {
    match &*request.get_ref().service {
        "" | cidrd::proto::SERVICE => Ok(()),
        _ => Err(Status::not_found("service not registered")),
    }
}

fn report(role: &ReplicaRole) -> HealthCheckResponse {
    let status = if role.is_serving() { ServingStatus::Serving } else { ServingStatus::NotServing };
    HealthCheckResponse { status: status.into() }
}

#[tonic::async_trait]
impl health_server::Health for Health {
    type WatchStream = BoxStream<'static, Result<HealthCheckResponse, Status>>;

    async fn check(&self, request: Request<HealthCheckRequest>) -> Result<Response<HealthCheckResponse>, Status> {
        check_name(&request).map(|()| report(&self.0.borrow()).into())
    }

    async fn watch(&self, request: Request<HealthCheckRequest>) -> Result<Response<Self::WatchStream>, Status> {
        check_name(&request).map(|()| WatchStream::new(self.0.clone()).map(|role| Ok(report(&role))).boxed().into())
    }
}
