//! How a client proves who it is, and checks who the server is.

use std::{
    fmt, fs, io,
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio_rustls::rustls::{
    ClientConfig, RootCertStore,
    crypto::aws_lc_rs,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tonic::{Request, Status, metadata::AsciiMetadataValue, service::Interceptor};

use crate::Endpoint;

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

/// Why credentials cannot be used. It never shows a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CredentialsError(pub(crate) String);

fn unusable<E: fmt::Display>(what: &str, path: &Path) -> impl Fn(E) -> CredentialsError {
    move |error| CredentialsError(format!("cannot use the {what} file {}: {error}", path.display()))
}

/// Text without what an editor may put around it.
pub fn read_text(what: &str, path: &Path) -> Result<String, CredentialsError> {
    Ok(fs::read_to_string(path).map_err(unusable(what, path))?.trim_start_matches('\u{feff}').trim().to_owned())
}

/// The certificates of a PEM file: at least one.
pub fn read_certificates(path: &Path) -> Result<Vec<CertificateDer<'static>>, CredentialsError> {
    let text = read_text("certificate", path)?;
    let certificates: Vec<_> = CertificateDer::pem_slice_iter(text.as_bytes())
        .collect::<Result<_, _>>()
        .map_err(unusable("certificate", path))?;
    if certificates.is_empty() {
        Err(unusable("certificate", path)("it has no PEM certificate"))
    } else {
        Ok(certificates)
    }
}

/// The private key of a PEM file.
pub fn read_key(path: &Path) -> Result<PrivateKeyDer<'static>, CredentialsError> {
    PrivateKeyDer::from_pem_slice(read_text("key", path)?.as_bytes())
        .map_err(|_| unusable("key", path)("it has no unencrypted PEM private key"))
}

/// The certificates of a PEM file, as roots of trust.
pub fn read_authorities(path: &Path) -> Result<RootCertStore, CredentialsError> {
    let mut roots = RootCertStore::empty();
    read_certificates(path)?
        .into_iter()
        .try_for_each(|certificate| roots.add(certificate))
        .map_err(unusable("certificate", path))?;
    Ok(roots)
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
        let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions();
        let builder = builder.map_err(|error| CredentialsError(error.to_string()))?.with_root_certificates(roots);
        let mut config = match (&self.cert_file, &self.key_file) {
            (Some(certificate), Some(key)) => builder
                .with_client_auth_cert(read_certificates(certificate)?, read_key(key)?)
                .map_err(unusable("key", key))?,
            (None, None) => builder.with_no_client_auth(),
            _ => return Err(CredentialsError("a certificate file and its key file go together".into())),
        };
        config.alpn_protocols = vec![b"h2".to_vec()];
        Ok(config.into())
    }

    pub(crate) fn authorization(&self) -> Result<Option<AsciiMetadataValue>, CredentialsError> {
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

impl From<CredentialsError> for io::Error {
    fn from(error: CredentialsError) -> Self {
        Self::other(error)
    }
}
