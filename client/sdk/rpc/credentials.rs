//! How a client proves who it is, and checks who the server is.

use std::{path::PathBuf, sync::Arc};

use tokio_rustls::rustls::{
    ClientConfig, Error, RootCertStore,
    crypto::{CryptoProvider, aws_lc_rs},
};
use tonic::{Request, Status, metadata::AsciiMetadataValue, service::Interceptor};

use super::pem::{read_authorities, read_certificates, read_key, read_text, unusable};
use crate::{CredentialsError, Endpoint};

/// The files of TLS and of a bearer token. Each is read anew when it is needed, so all can be rotated.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
#[cfg_attr(feature = "program", derive(clap::Args), command(about = None, long_about = None, next_help_heading = "Access"))]
#[non_exhaustive]
pub struct Credentials {
    /// The authorities that may sign an https server's certificate, in place of the system's
    #[cfg_attr(feature = "program", arg(long, env = "CIDRD_CA_FILE", value_name = "FILE", global = true))]
    pub ca_file: Option<PathBuf>,
    /// The name that an https server's certificate must have, in place of its host
    #[cfg_attr(feature = "program", arg(long, env = "CIDRD_SERVER_NAME", value_name = "NAME", global = true))]
    pub server_name: Option<String>,
    /// A client certificate
    #[cfg_attr(feature = "program", arg(long, env = "CIDRD_CERT_FILE", value_name = "FILE", global = true))]
    pub cert_file: Option<PathBuf>,
    /// That certificate's key
    #[cfg_attr(feature = "program", arg(long, env = "CIDRD_KEY_FILE", value_name = "FILE", global = true))]
    pub key_file: Option<PathBuf>,
    /// A file that holds a bearer token
    #[cfg_attr(feature = "program", arg(long, env = "CIDRD_TOKEN_FILE", value_name = "FILE", global = true))]
    pub token_file: Option<PathBuf>,
}

impl Credentials {
    /// Whether they can be used now, with these servers.
    pub fn check(&self, servers: &Endpoint) -> Result<(), CredentialsError> {
        self.authorization()?;
        if self.ca_file.is_none() && self.cert_file.is_none() && self.key_file.is_none() {
            return Ok(());
        }
        match servers.each().find(|server| !server.is_tls()) {
            Some(plain) => {
                Err(CredentialsError(format!("certificates are given, but {plain} is not an https:// address")))
            }
            None => self.tls().map(drop),
        }
    }

    /// What is given, and has no effect with these servers.
    pub fn warning(&self, servers: &Endpoint) -> Option<String> {
        let is_unused = self.server_name.is_some() && !servers.each().any(|server| server.is_tls());
        is_unused.then(|| format!("the server name has no effect, since {servers} is not an https:// address"))
    }

    pub(crate) fn tls(&self) -> Result<Arc<ClientConfig>, CredentialsError> {
        let system_roots = || {
            let mut roots = RootCertStore::empty();
            roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
            Ok(roots)
        };
        let roots = self.ca_file.as_deref().map_or_else(system_roots, read_authorities)?;
        let provider = CryptoProvider::get_default().cloned().unwrap_or_else(|| aws_lc_rs::default_provider().into());
        let builder = ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| CredentialsError(error.to_string()))?.with_root_certificates(roots);
        let mut config = match (&self.cert_file, &self.key_file) {
            (Some(certificate), Some(key)) => builder
                .with_client_auth_cert(read_certificates(certificate)?, read_key(key)?)
                .map_err(|error| match error {
                    Error::InvalidCertificate(why) => unusable("certificate", certificate)(format!(
                        "{why}; it must be of X.509 version 3, which openssl writes only when it is given an extension"
                    )),
                    other => unusable("key", key)(other.to_string()),
                })?,
            (None, None) => builder.with_no_client_auth(),
            _ => return Err(CredentialsError("a certificate file and its key file go together".into())),
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(config.into())
    }

    #[doc(hidden)]
    pub fn authorization(&self) -> Result<Option<AsciiMetadataValue>, CredentialsError> {
        let Some(path) = &self.token_file else { return Ok(None) };
        let token = read_text("token", path)?;
        let header = AsciiMetadataValue::try_from(format!("Bearer {token}")).ok();
        let header = header.filter(|_| !token.is_empty() && token.bytes().all(|byte| byte.is_ascii_graphic()));
        let mut header = header.ok_or_else(|| unusable("token", path)("it must hold one word of ASCII text"))?;
        header.set_sensitive(true);
        Ok(Some(header))
    }
}

/// Puts the token on every call.
#[derive(Debug, Clone)]
pub(crate) struct Bearer(pub(crate) Arc<Credentials>);

impl Interceptor for Bearer {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        if let Some(header) = self.0.authorization().map_err(|error| Status::unauthenticated(error.0))? {
            request.metadata_mut().insert("authorization", header);
        }
        Ok(request)
    }
}
