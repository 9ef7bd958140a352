//! The connection to one server.

use std::sync::{Arc, Mutex, PoisonError};

use tonic::{Code, Status, service::interceptor::InterceptedService, transport::Channel};

use crate::{Credentials, Endpoint, proto::ipam_service_client::IpamServiceClient, rpc::credentials::Bearer};

pub(crate) type Stub = IpamServiceClient<InterceptedService<Channel, Bearer>>;

/// The largest reply is a transaction's, which the server keeps under this.
const REPLY_BYTES: usize = 64 << 20;

#[derive(Debug)]
pub(crate) struct Connection {
    pub(crate) endpoint: Endpoint,
    credentials: Arc<Credentials>,
    stub: Mutex<Stub>,
}

impl Connection {
    pub(crate) fn new(endpoint: Endpoint, credentials: Arc<Credentials>) -> Self {
        Self { stub: Self::connect(&endpoint, &credentials).into(), endpoint, credentials }
    }

    fn connect(endpoint: &Endpoint, credentials: &Arc<Credentials>) -> Stub {
        IpamServiceClient::with_interceptor(endpoint.channel(credentials.clone()), Bearer(credentials.clone()))
            .max_decoding_message_size(REPLY_BYTES)
    }

    pub(crate) fn stub(&self) -> Stub {
        self.stub.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    /// A connection keeps the certificate that it began with, so a refused one is replaced, with the files read anew.
    pub(crate) async fn call<T, F: Future<Output = Result<T, Status>>>(
        &self,
        attempt: impl Fn(Stub) -> F,
    ) -> Result<T, Status> {
        match attempt(self.stub()).await {
            Err(status) if status.code() == Code::Unauthenticated && self.credentials.cert_file.is_some() => {}
            outcome => return outcome,
        }
        *self.stub.lock().unwrap_or_else(PoisonError::into_inner) = Self::connect(&self.endpoint, &self.credentials);
        attempt(self.stub()).await
    }
}
