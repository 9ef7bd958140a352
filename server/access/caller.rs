//! One entry of `callers` in the access file.

use std::sync::Arc;

use anyhow::{bail, ensure};
use serde::Deserialize;
use sha2::{Digest, Sha256};

use super::{
    issuers::{Verified, is_short_line},
    scope::{Role, Scope},
};
use crate::ledger::limits;

const SHORTEST_TOKEN: usize = 16;
pub const FORM: &str = "each of `callers` has name, role (reader, allocator, admin or host), token or certificate or \
                        issuer with subject or group, and optionally the lists spaces and pools, owner_prefix, cluster, \
                        and adopt_outside_pools (true or false)";

/// A bound that is there but empty is an error. Read as no bound, it would let the caller do everything.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeclaredCaller {
    name: String,
    role: DeclaredRole,
    token: Option<String>,
    certificate: Option<String>,
    issuer: Option<String>,
    subject: Option<String>,
    group: Option<String>,
    #[serde(default, deserialize_with = "present")]
    spaces: Option<Vec<String>>,
    #[serde(default, deserialize_with = "present")]
    pools: Option<Vec<String>>,
    #[serde(default, deserialize_with = "present")]
    owner_prefix: Option<String>,
    #[serde(default, deserialize_with = "present")]
    cluster: Option<String>,
    #[serde(default, deserialize_with = "present")]
    adopt_outside_pools: Option<bool>,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum DeclaredRole {
    Reader,
    Allocator,
    Admin,
    /// An allocator that is confined to the Node which its token names.
    Host,
}

fn present<'de, D: serde::Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    Ok(Some(Option::deserialize(deserializer)?.unwrap_or_default()))
}

pub struct Caller {
    /// A digest, so that comparing takes the same time whatever the lengths.
    pub token: Option<[u8; 32]>,
    pub certificate: Option<String>,
    /// An issuer's name, and what its tokens must say.
    signed: Option<(String, Claim)>,
    pub is_host: bool,
    pub scope: Arc<Scope>,
}

#[derive(PartialEq)]
enum Claim {
    Subject(String),
    Group(String),
}

impl DeclaredCaller {
    pub fn checked(self) -> anyhow::Result<Caller> {
        let Self {
            name,
            role,
            token,
            certificate,
            issuer,
            subject,
            group,
            spaces,
            pools,
            owner_prefix,
            cluster,
            adopt_outside_pools,
        } = self;
        ensure!(is_short_line(&name), "its name must be one short line");
        let signed = match (issuer, subject, group) {
            (None, None, None) => None,
            (Some(issuer), Some(subject), None) => Some((issuer, Claim::Subject(subject))),
            (Some(issuer), None, Some(group)) => Some((issuer, Claim::Group(group))),
            _ => bail!("issuer goes with one of subject and group"),
        };
        let has_secret = token.is_some() || certificate.is_some();
        ensure!(has_secret || signed.is_some(), "it needs a token or a certificate, or an issuer");
        let is_usable =
            |token: &String| token.len() >= SHORTEST_TOKEN && token.bytes().all(|byte| byte.is_ascii_graphic());
        ensure!(
            token.as_ref().is_none_or(is_usable),
            "its token must be one word of {SHORTEST_TOKEN} or more ASCII characters"
        );
        let is_host = role == DeclaredRole::Host;
        // A host with no pools still reads its Node's block.
        let mut lists = spaces.iter().chain(pools.iter().filter(|_| !is_host));
        let has_empty_bound = lists.any(Vec::is_empty) || owner_prefix.as_deref() == Some("");
        ensure!(!has_empty_bound, "its spaces, pools or owner_prefix is empty; leave the key out to set no bound");
        cluster.iter().try_for_each(|cluster| limits::name("its cluster", cluster))?;
        ensure!(cluster.is_none() || owner_prefix.is_none(), "it may have only one of cluster and owner_prefix");
        if is_host {
            // Any pod can get a token that names its Node, so only one ServiceAccount may count.
            let has_subject = matches!(signed, Some((_, Claim::Subject(_))));
            ensure!(has_subject && !has_secret, "a host is known only by an issuer and a subject");
            ensure!(cluster.is_some() && pools.is_some(), "a host needs cluster and pools");
            ensure!(adopt_outside_pools != Some(true), "a host never adopts outside its pools");
        }
        let role = match role {
            DeclaredRole::Reader => Role::Reader,
            DeclaredRole::Allocator | DeclaredRole::Host => Role::Allocator,
            DeclaredRole::Admin => Role::Admin,
        };
        let adopts_only_in_pools = is_host || adopt_outside_pools == Some(false);
        let scope = Scope { name, role, spaces, pools, owner_prefix, cluster, node: None, adopts_only_in_pools }.into();
        Ok(Caller { token: token.map(|token| Sha256::digest(token).into()), certificate, signed, is_host, scope })
    }
}

impl Caller {
    pub fn issuer(&self) -> Option<&str> {
        self.signed.as_ref().map(|(issuer, _)| issuer.as_str())
    }

    pub fn is_twin_of(&self, other: &Self) -> bool {
        (self.token.is_some() && self.token == other.token)
            || (self.certificate.is_some() && self.certificate == other.certificate)
            || (self.signed.is_some() && self.signed == other.signed)
    }

    pub fn accepts(&self, issuer: &str, token: &Verified) -> bool {
        match self.signed.as_ref().filter(|(own, _)| own == issuer) {
            Some((_, Claim::Subject(subject))) => *subject == token.subject,
            Some((_, Claim::Group(group))) => token.is_in_group(group),
            None => false,
        }
    }

    /// Where many share an entry, history gets the name of the one. `None` for a host whose token names no Node.
    pub fn scope_for(&self, token: &Verified) -> Option<Arc<Scope>> {
        let named = |own: &str| Scope { name: format!("{}/{own}", self.scope.name), ..Scope::clone(&self.scope) };
        match self.signed {
            _ if self.is_host => token.node().map(|node| Scope { node: Some(node.into()), ..named(node) }.into()),
            Some((_, Claim::Group(_))) => Some(named(&token.subject).into()),
            _ => Some(self.scope.clone()),
        }
    }

    /// What the entry says that can have no effect.
    pub fn warnings(&self, trusts_client_certificates: bool) -> Vec<String> {
        let Scope { name, spaces, pools, owner_prefix, .. } = &*self.scope;
        let mut warnings = Vec::new();
        if self.certificate.is_some() && !trusts_client_certificates {
            warnings.push(format!("the certificate of {name:?} has no effect without --tls-client-ca-file"));
        }
        for pattern in spaces.iter().chain(pools).flatten().filter(|pattern| *pattern != "*") {
            if limits::name("", pattern.strip_suffix('*').unwrap_or(pattern)).is_err() {
                warnings.push(format!("{pattern:?} of {name:?} matches nothing; only a final \"*\" is a wildcard"));
            }
        }
        if owner_prefix.as_ref().is_some_and(|prefix| prefix.ends_with('*')) {
            warnings.push(format!("the \"*\" in the owner_prefix of {name:?} is no wildcard; leave it out"));
        }
        warnings
    }
}
