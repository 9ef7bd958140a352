//! The access file: the callers, and how each is recognised.

use std::{fs, path::Path, sync::Arc, time::SystemTime};

use anyhow::{Context, anyhow, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};
use subtle::ConstantTimeEq;
use x509_parser::{extensions::GeneralName, parse_x509_certificate};

use super::{
    scope::{Role, Scope},
    tls::{Presented, Tls},
};
use crate::ledger::limits;

const SHORTEST_TOKEN: usize = 16;
const FORM: &str = "each of `callers` has name, role (reader, allocator or admin), token or certificate, \
                    and optionally the lists spaces and pools, owner_prefix, and adopt_outside_pools (true or false)";

#[derive(Debug, thiserror::Error)]
pub enum Unauthenticated {
    #[error("this server needs a bearer token or a client certificate")]
    Anonymous,
    #[error("the bearer token is not known")]
    Token,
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
    callers: Vec<Declared>,
}

/// A bound that is there but empty is an error. Read as no bound, it would let the caller do everything.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Declared {
    name: String,
    role: Role,
    token: Option<String>,
    certificate: Option<String>,
    #[serde(default, deserialize_with = "present")]
    spaces: Option<Vec<String>>,
    #[serde(default, deserialize_with = "present")]
    pools: Option<Vec<String>>,
    #[serde(default, deserialize_with = "present")]
    owner_prefix: Option<String>,
    #[serde(default, deserialize_with = "present")]
    adopt_outside_pools: Option<bool>,
}

fn present<'de, D: serde::Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    Ok(Some(Option::deserialize(deserializer)?.unwrap_or_default()))
}

struct Caller {
    /// A digest, so that comparing takes the same time whatever the lengths.
    token: Option<[u8; 32]>,
    certificate: Option<String>,
    scope: Arc<Scope>,
}

pub struct Policy(Vec<Caller>);

impl Policy {
    pub fn read(path: &Path) -> anyhow::Result<Self> {
        let parse = || {
            // The parser's own message may quote the line, and so a token.
            let file: File = serde_saphyr::from_str(&fs::read_to_string(path)?).map_err(|error| {
                anyhow!(
                    "{}: {FORM}",
                    error.location().map_or("it is not valid".into(), |at| format!("line {} is not valid", at.line()))
                )
            })?;
            let mut callers = Vec::<Caller>::new();
            for (declared, number) in file.callers.into_iter().zip(1..) {
                let caller = declared.checked().with_context(|| format!("caller {number}"))?;
                let is_twin = |other: &Caller| {
                    (caller.token.is_some() && caller.token == other.token)
                        || (caller.certificate.is_some() && caller.certificate == other.certificate)
                };
                ensure!(!callers.iter().any(is_twin), "caller {number} has the token or certificate of an earlier one");
                callers.push(caller);
            }
            Ok(Self(callers))
        };
        parse().with_context(|| format!("cannot use the access file {}", path.display()))
    }

    /// What the file says that can have no effect.
    pub fn warnings(&self, trusts_client_certificates: bool) -> Vec<String> {
        let mut warnings = Vec::new();
        for Caller { certificate, scope, .. } in &self.0 {
            let name = &scope.name;
            if certificate.is_some() && !trusts_client_certificates {
                warnings.push(format!("the certificate of {name:?} has no effect without --tls-client-ca-file"));
            }
            for pattern in scope.spaces.iter().chain(&scope.pools).flatten().filter(|pattern| *pattern != "*") {
                if limits::name("", pattern.strip_suffix('*').unwrap_or(pattern)).is_err() {
                    warnings.push(format!("{pattern:?} of {name:?} matches nothing; only a final \"*\" is a wildcard"));
                }
            }
            if scope.owner_prefix.as_ref().is_some_and(|prefix| prefix.ends_with('*')) {
                warnings.push(format!("the \"*\" in the owner_prefix of {name:?} is no wildcard; leave it out"));
            }
        }
        warnings
    }

    /// The caller's scope and, if it was known by a certificate, when that expires.
    pub fn identify(
        &self,
        certificate: Option<(&Presented, &Tls)>,
        authorization: Option<&[u8]>,
    ) -> Result<(Arc<Scope>, Option<SystemTime>), Unauthenticated> {
        let mut expires = None;
        let caller = match (authorization, certificate) {
            (Some(header), _) => {
                let (_, token) = header
                    .split_at_checked(7)
                    .filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer "))
                    .ok_or(Unauthenticated::Token)?;
                let digest: [u8; 32] = Sha256::digest(token.trim_ascii()).into();
                // Every token is compared, so that the time does not tell which one matched.
                let matching =
                    self.0.iter().filter(|caller| caller.token.is_some_and(|token| token.ct_eq(&digest).into()));
                matching.fold(None, |found, caller| found.or(Some(caller))).ok_or(Unauthenticated::Token)?
            }
            (None, Some((presented, tls))) => {
                let names = names(presented.leaf())?;
                expires = Some(tls.verify(presented).map_err(|why| Unauthenticated::Untrusted(why.to_string()))?);
                self.0
                    .iter()
                    .find(|caller| caller.certificate.as_ref().is_some_and(|name| names.contains(name)))
                    .ok_or(Unauthenticated::Certificate)?
            }
            (None, None) => return Err(Unauthenticated::Anonymous),
        };
        Ok((caller.scope.clone(), expires))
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

impl Declared {
    fn checked(self) -> anyhow::Result<Caller> {
        let Self { name, role, token, certificate, spaces, pools, owner_prefix, adopt_outside_pools } = self;
        ensure!(
            (1..=limits::NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control),
            "its name must be one short line"
        );
        ensure!(token.is_some() || certificate.is_some(), "it needs a token or a certificate");
        let is_usable =
            |token: &String| token.len() >= SHORTEST_TOKEN && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            token.as_ref().is_none_or(is_usable),
            "its token must be one word of {SHORTEST_TOKEN} or more ASCII characters"
        );
        let has_empty_bound = spaces.iter().chain(&pools).any(Vec::is_empty) || owner_prefix.as_deref() == Some("");
        ensure!(!has_empty_bound, "its spaces, pools or owner_prefix is empty; leave the key out to set no bound");
        let token = token.map(|token| Sha256::digest(token).into());
        let adopts_only_in_pools = adopt_outside_pools == Some(false);
        let scope = Scope { name, role, spaces, pools, owner_prefix, adopts_only_in_pools }.into();
        Ok(Caller { token, certificate, scope })
    }
}
