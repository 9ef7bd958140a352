//! The server's side of TLS.

use std::{path::Path, sync::Arc};

use anyhow::Context;
use cidrd::pem::{read_authorities, read_certificates, read_key};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{ServerConfig, crypto::aws_lc_rs, server::WebPkiClientVerifier},
};

pub fn acceptor(certificate: &Path, key: &Path, client_authorities: Option<&Path>) -> anyhow::Result<TlsAcceptor> {
    let provider = Arc::new(aws_lc_rs::default_provider());
    let clients = match client_authorities {
        // A certificate is optional here, since health checks and callers with tokens have none.
        Some(path) => WebPkiClientVerifier::builder_with_provider(read_authorities(path)?.into(), provider.clone())
            .allow_unauthenticated()
            .build()?,
        None => WebPkiClientVerifier::no_client_auth(),
    };
    let builder = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()?
        .with_client_cert_verifier(clients);
    let mismatch = || format!("{} is not the key of {}", key.display(), certificate.display());
    let mut config =
        builder.with_single_cert(read_certificates(certificate)?, read_key(key)?).with_context(mismatch)?;
    config.alpn_protocols = vec![b"h2".to_vec()];
    Ok(Arc::new(config).into())
}
