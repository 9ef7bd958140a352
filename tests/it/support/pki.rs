//! Certificate authorities of the test's own.

use std::fs;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair, date_time_ymd};
use tempfile::TempDir;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    folder: TempDir,
}

impl Authority {
    pub fn new() -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { issuer, folder: tempfile::tempdir().unwrap() };
        authority.write("ca.crt", &authority.issuer.pem());
        authority
    }

    pub fn path(&self, file: &str) -> String {
        self.folder.path().join(file).display().to_string()
    }

    /// Replaces a file beside the certificates in one step, and returns its path.
    pub fn write(&self, file: &str, text: &str) -> String {
        fs::write(self.path("draft"), text).unwrap();
        fs::rename(self.path("draft"), self.path(file)).unwrap();
        self.path(file)
    }

    /// The paths of a new certificate and its key.
    pub fn issue(&self, name: &str) -> (String, String) {
        self.issue_until(name, 2999)
    }

    pub fn issue_until(&self, name: &str, year: i32) -> (String, String) {
        self.issue_with(name, |params| params.not_after = date_time_ymd(year, 1, 1))
    }

    pub fn issue_with(&self, name: &str, change: impl FnOnce(&mut CertificateParams)) -> (String, String) {
        let (mut params, key) = (CertificateParams::new([name.to_owned()]).unwrap(), KeyPair::generate().unwrap());
        params.distinguished_name.push(DnType::CommonName, name);
        change(&mut params);
        let certificate = params.signed_by(&key, &self.issuer).unwrap();
        (
            self.write(&format!("{name}.crt"), &certificate.pem()),
            self.write(&format!("{name}.key"), &key.serialize_pem()),
        )
    }

    /// `--PREFIXcert-file` and `--PREFIXkey-file`, for a new certificate.
    pub fn flags(&self, prefix: &str, name: &str) -> String {
        let (certificate, key) = self.issue(name);
        format!("--{prefix}cert-file {certificate} --{prefix}key-file {key}")
    }
}
