//! The access file: the callers, and how each is recognised.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use tokio::sync::watch;
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

use super::{
    caller::{self, Caller, DeclaredCaller},
    issuers::{BadToken, DeclaredIssuer, Issuer, KeySet, Keys, Source},
    scope::Scope,
    tls::{Presented, Tls},
};

#[derive(Debug, thiserror::Error)]
pub enum Unauthenticated {
    #[error("this server needs a bearer token or a client certificate")]
    Anonymous,
    #[error("the bearer token is not known")]
    Token,
    #[error(transparent)]
    Signed(#[from] BadToken),
    #[error("no caller in the access file is {subject:?} of issuer {issuer:?}")]
    Subject { issuer: String, subject: String },
    #[error("a host's token must be bound to a pod, and name its Node, which needs Kubernetes 1.30 or later")]
    NoNode,
    #[error("no caller in the access file has a name of this certificate")]
    Certificate,
    #[error("the client certificate has expired")]
    Expired,
    #[error("the server does not trust the client certificate: {0}")]
    Untrusted(String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    issuers: Vec<DeclaredIssuer>,
    callers: Vec<DeclaredCaller>,
}

#[derive(Default)]
pub struct Policy {
    pub issuers: Vec<Issuer>,
    callers: Vec<Caller>,
}

/// A caller that was recognised, and for how long that holds.
pub struct Recognised {
    pub scope: Arc<Scope>,
    pub expires: Option<SystemTime>,
    /// Changes with the keys that its token was checked against.
    pub keys: Option<watch::Receiver<Arc<KeySet>>>,
}

impl From<Arc<Scope>> for Recognised {
    fn from(scope: Arc<Scope>) -> Self {
        Self { scope, expires: None, keys: None }
    }
}

impl Policy {
    /// Reads files as one. `keys_for` gives the keys of an issuer's name and source.
    pub fn read(paths: &[PathBuf], keys_for: impl Fn(&str, Source) -> Arc<Keys>) -> anyhow::Result<Self> {
        let mut policy = Self::default();
        for path in paths {
            policy.add(path, &keys_for).with_context(|| format!("cannot use the access file {}", path.display()))?;
        }
        Ok(policy)
    }

    fn add(&mut self, path: &Path, keys_for: impl Fn(&str, Source) -> Arc<Keys>) -> anyhow::Result<()> {
        // The parser's own message may quote the line, and so a token.
        let file: File = serde_saphyr::from_str(&fs::read_to_string(path)?).map_err(|error| {
            let place =
                error.location().map_or("it is not valid".into(), |at| format!("line {} is not valid", at.line()));
            anyhow!("{place}: {}; {}", caller::FORM, DeclaredIssuer::FORM)
        })?;
        for (declared, number) in file.issuers.into_iter().zip(1..) {
            let folder = path.parent().unwrap_or(path);
            let issuer = declared.checked(folder, &keys_for).with_context(|| format!("issuer {number}"))?;
            ensure!(
                self.issuers.iter().all(|it| it.name != issuer.name),
                "issuer {number} has the name of an earlier one"
            );
            self.issuers.push(issuer);
        }
        for (declared, number) in file.callers.into_iter().zip(1..) {
            let caller = declared.checked().with_context(|| format!("caller {number}"))?;
            ensure!(
                !self.callers.iter().any(|other| caller.is_twin_of(other)),
                "caller {number} has the token or certificate of an earlier one, or its issuer and subject"
            );
            if let Some(issuer) = caller.issuer() {
                ensure!(self.issuers.iter().any(|it| it.name == issuer), "caller {number}: issuers has no {issuer:?}");
            }
            self.callers.push(caller);
        }
        self.check_cluster_names()
    }

    /// Every chart names its cluster `kubernetes` by default. Hosts of two that share a name would share their owners.
    fn check_cluster_names(&self) -> anyhow::Result<()> {
        let mut issuers = BTreeMap::new();
        for caller in self.callers.iter().filter(|caller| caller.is_host) {
            let (cluster, issuer) = (caller.scope.cluster.as_deref().unwrap_or_default(), caller.issuer());
            ensure!(
                *issuers.entry(cluster).or_insert(issuer) == issuer,
                "hosts of two issuers have the cluster {cluster:?}"
            );
        }
        Ok(())
    }

    /// What the file says that can have no effect.
    pub fn warnings(&self, trusts_client_certificates: bool) -> impl Iterator<Item = String> {
        let unused =
            self.issuers.iter().filter(|issuer| self.callers.iter().all(|it| it.issuer() != Some(&issuer.name)));
        let of_callers = self.callers.iter().flat_map(move |caller| caller.warnings(trusts_client_certificates));
        of_callers.chain(unused.map(|issuer| format!("no caller names the issuer {:?}", issuer.name)))
    }

    pub fn host_scopes(&self) -> impl Iterator<Item = &Scope> {
        self.callers.iter().filter(|caller| caller.is_host).map(|caller| &*caller.scope)
    }

    pub fn identify(
        &self,
        certificate: Option<(&Presented, &Tls)>,
        authorization: Option<&[u8]>,
    ) -> Result<Recognised, Unauthenticated> {
        match (authorization, certificate) {
            (Some(header), _) => {
                let (_, token) = header
                    .split_at_checked(7)
                    .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
                    .ok_or(Unauthenticated::Token)?;
                self.by_token(token.trim_ascii())
            }
            (None, Some((presented, tls))) => {
                let names = names(presented.leaf())?;
                let expires = Some(tls.verify(presented).map_err(|why| Unauthenticated::Untrusted(why.to_string()))?);
                let has_name = |caller: &&Caller| caller.certificate.as_ref().is_some_and(|name| names.contains(name));
                let caller = self.callers.iter().find(has_name).ok_or(Unauthenticated::Certificate)?;
                Ok(Recognised { expires, ..caller.scope.clone().into() })
            }
            (None, None) => Err(Unauthenticated::Anonymous),
        }
    }

    fn by_token(&self, token: &[u8]) -> Result<Recognised, Unauthenticated> {
        let digest: [u8; 32] = Sha256::digest(token).into();
        // Every token is compared, so that the time does not tell which one matched.
        let matching = self.callers.iter().filter(|it| it.token.is_some_and(|token| token.ct_eq(&digest).into()));
        if let Some(caller) = matching.fold(None, |found, caller| found.or(Some(caller))) {
            return Ok(caller.scope.clone().into());
        }
        let header = jsonwebtoken::decode_header(token).ok().filter(|_| !self.issuers.is_empty());
        let header = header.ok_or(Unauthenticated::Token)?;
        let mut outcomes = Vec::new();
        for issuer in &self.issuers {
            match issuer.verify(token, &header) {
                Err(BadToken::UnknownKey) => {}
                outcome => outcomes.push((issuer, outcome)),
            }
        }
        // One provider may stand in the file for two audiences. But if two issuers vouch, neither proves a cluster.
        outcomes.sort_by_key(|(_, outcome)| outcome.is_err());
        if let [(first, Ok(_)), (second, Ok(_)), ..] = &outcomes[..] {
            return Err(BadToken::Ambiguous(first.name.clone(), second.name.clone()).into());
        }
        let (issuer, verified) = outcomes.into_iter().next().ok_or(BadToken::UnknownKey)?;
        let verified = verified?;
        let Some(caller) = self.callers.iter().find(|caller| caller.accepts(&issuer.name, &verified)) else {
            return Err(Unauthenticated::Subject { issuer: issuer.name.clone(), subject: verified.subject });
        };
        let scope = caller.scope_for(&verified).ok_or(Unauthenticated::NoNode)?;
        Ok(Recognised { scope, expires: verified.expires, keys: Some(verified.keys) })
    }
}

/// A certificate's common name, DNS names and URIs.
fn names(der: &[u8]) -> Result<Vec<String>, Unauthenticated> {
    let (_, certificate) = parse_x509_certificate(der).map_err(|_| Unauthenticated::Certificate)?;
    if certificate.validity().not_after < x509_parser::time::ASN1Time::now() {
        return Err(Unauthenticated::Expired);
    }
    let alternative = certificate.subject_alternative_name().ok().flatten();
    let alternative = alternative.iter().flat_map(|names| &names.value.general_names).filter_map(|name| match name {
        GeneralName::DNSName(name) | GeneralName::URI(name) => Some(*name),
        _ => None,
    });
    Ok(certificate
        .subject()
        .iter_common_name()
        .filter_map(|name| name.as_str().ok())
        .chain(alternative)
        .map(str::to_owned)
        .collect())
}
