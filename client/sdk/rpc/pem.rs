//! Reads certificates, keys and tokens from their files.

use std::{fmt, fs, io, path::Path};

use tokio_rustls::rustls::{
    RootCertStore,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};

/// Why credentials cannot be used. It never shows a secret.
#[derive(Debug, Clone, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CredentialsError(pub(crate) String);

pub(crate) fn unusable<E: fmt::Display>(what: &str, path: &Path) -> impl Fn(E) -> CredentialsError {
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

impl From<CredentialsError> for io::Error {
    fn from(error: CredentialsError) -> Self {
        Self::other(error)
    }
}
