//! Those whose signed tokens the server trusts: clusters, and OpenID Connect providers.
//!
//! Default clusters all give themselves the same name, so an issuer is known by the key that signed a token.

mod key_set;
mod keys;
mod sign_in;
mod source;

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::{Context, bail, ensure};
use jsonwebtoken::{Header, Validation, errors::ErrorKind};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::watch;

pub use self::{
    key_set::KeySet,
    keys::Keys,
    sign_in::{Attempt, Provider},
    source::Source,
};
use self::{
    sign_in::DeclaredSignIn,
    source::{HttpCredentials, https_url},
};
use crate::ledger::limits;

/// How far the issuer's clock may be from the server's.
const CLOCK_SKEW: Duration = Duration::from_secs(60);

/// An entry of `issuers` in the access file.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DeclaredIssuer {
    name: String,
    audience: String,
    url: Option<String>,
    keys_url: Option<String>,
    keys_file: Option<PathBuf>,
    #[serde(default)]
    own_cluster: bool,
    ca_file: Option<PathBuf>,
    token_file: Option<PathBuf>,
    subject_claim: Option<String>,
    sign_in: Option<DeclaredSignIn>,
}

pub struct Issuer {
    pub name: String,
    audience: String,
    /// What its tokens have as `iss`.
    url: Option<String>,
    subject_claim: String,
    pub keys: Arc<Keys>,
    /// If people sign in to the web page through it.
    pub provider: Option<Provider>,
}

/// Why an issuer does not vouch for a token.
#[derive(Debug, thiserror::Error)]
pub enum BadToken {
    #[error(
        "no issuer in the access file has the key that signed the token; the server logs any whose keys it cannot read"
    )]
    UnknownKey,
    #[error("the issuers {0:?} and {1:?} both have the key that signed the token, so it proves neither")]
    Ambiguous(String, String),
    #[error("the token is of the type {0:?}, and so is no credential")]
    Type(String),
    #[error("the token has expired")]
    Expired,
    #[error("the token is not valid yet; compare the clocks of its issuer and the server")]
    Early,
    #[error("the token is not for the audience {0:?}")]
    Audience(String),
    #[error("the token's issuer is not {0:?}")]
    Issuer(String),
    #[error("the token has no usable claim {0:?}")]
    Claim(String),
    #[error("the token's issuer has not verified its email address")]
    UnverifiedEmail,
}

/// A token that its issuer vouches for.
pub struct Verified {
    pub subject: String,
    claims: Value,
    pub expires: Option<SystemTime>,
    /// Changes with the keys that it was checked against.
    pub keys: watch::Receiver<Arc<KeySet>>,
}

impl DeclaredIssuer {
    pub const FORM: &str = "each of `issuers` has name, audience, and url, keys_url, keys_file or own_cluster, and \
                            optionally ca_file, token_file, subject_claim and sign_in (with scopes and client_secret_file)";

    /// Paths start at `folder`. `keys_for` gives the keys of a name and a source.
    pub fn checked(self, folder: &Path, keys_for: impl Fn(&str, Source) -> Arc<Keys>) -> anyhow::Result<Issuer> {
        let Self { name, audience, url, keys_url, keys_file, own_cluster, ca_file, token_file, subject_claim, sign_in } =
            self;
        limits::name("its name", &name)?;
        ensure!(!audience.trim().is_empty(), "its audience is empty");
        let credentials = HttpCredentials {
            ca_file: ca_file.map(|path| folder.join(path)),
            token_file: token_file.map(|path| folder.join(path)),
        };
        let provider = |declared: DeclaredSignIn| declared.checked(folder, &audience, url.as_deref(), &credentials);
        let provider = sign_in.map(provider).transpose()?;
        let has_credentials = credentials != HttpCredentials::default();
        let source = match (keys_url, keys_file, own_cluster, &url) {
            (Some(keys), None, false, _) => Source::Url(https_url(&keys).context("its keys_url")?, credentials),
            (None, None, false, Some(url)) => {
                https_url(url).context("its url")?;
                Source::Discovery(url.clone(), credentials)
            }
            (None, None, false, None) => bail!("it needs one of url, keys_url, keys_file and own_cluster"),
            (None, ..) if has_credentials => bail!("ca_file and token_file are only for keys that come from a URL"),
            (None, Some(path), false, _) => Source::File(folder.join(path)),
            (None, None, true, _) => Source::OwnCluster,
            _ => bail!("it may have only one of keys_url, keys_file and own_cluster"),
        };
        source.check()?;
        let (keys, subject_claim) = (keys_for(&name, source), subject_claim.unwrap_or_else(|| "sub".into()));
        Ok(Issuer { name, audience, url, subject_claim, keys, provider })
    }
}

impl Issuer {
    pub fn verify(&self, token: &[u8], header: &Header) -> Result<Verified, BadToken> {
        let mut keys = self.keys.current.subscribe();
        let set = keys.borrow_and_update().clone();
        let mut outcomes = set.candidates(header).map(|key| self.decode(token, header, key));
        let claims = outcomes.find(|it| !matches!(it, Err(BadToken::UnknownKey))).ok_or(BadToken::UnknownKey)??;

        // An issuer signs other things with the same key, such as notices of a logout (RFC 8725, section 3.11).
        let kind = header.typ.as_deref().unwrap_or_default().to_ascii_lowercase();
        if kind.ends_with("+jwt") && kind.trim_start_matches("application/") != "at+jwt" {
            return Err(BadToken::Type(kind));
        }
        // It goes into history.
        let subject = claims[&self.subject_claim].as_str().filter(|subject| is_short_line(subject));
        let subject = subject.ok_or_else(|| BadToken::Claim(self.subject_claim.clone()))?.to_owned();
        if self.subject_claim == "email" && claims.get("email_verified").is_some_and(|it| *it != true && it != "true") {
            return Err(BadToken::UnverifiedEmail);
        }
        let since_1970 = claims["exp"].as_f64().and_then(|seconds| Duration::try_from_secs_f64(seconds + 1.0).ok());
        let expires = since_1970.and_then(|it| SystemTime::UNIX_EPOCH.checked_add(it)?.checked_add(CLOCK_SKEW));
        Ok(Verified { subject, claims, expires, keys })
    }

    fn decode(&self, token: &[u8], header: &Header, key: &jsonwebtoken::DecodingKey) -> Result<Value, BadToken> {
        let mut rules = Validation::new(header.alg);
        (rules.leeway, rules.validate_nbf) = (CLOCK_SKEW.as_secs(), true);
        rules.set_required_spec_claims(&["exp", "aud", "iss"]);
        rules.set_audience(&[&self.audience]);
        rules.iss = self.url.clone().map(|url| [url].into());
        let decoded = jsonwebtoken::decode(token, key, &rules).map_err(|error| match error.into_kind() {
            ErrorKind::ExpiredSignature => BadToken::Expired,
            ErrorKind::ImmatureSignature => BadToken::Early,
            ErrorKind::InvalidAudience => BadToken::Audience(self.audience.clone()),
            ErrorKind::InvalidIssuer => BadToken::Issuer(self.url.clone().unwrap_or_default()),
            ErrorKind::MissingRequiredClaim(claim) | ErrorKind::InvalidClaimFormat(claim) => BadToken::Claim(claim),
            _ => BadToken::UnknownKey,
        });
        Ok(decoded?.claims)
    }
}

impl Verified {
    pub fn is_in_group(&self, wanted: &str) -> bool {
        match &self.claims["groups"] {
            Value::Array(values) => values.iter().any(|value| value == wanted),
            value => value == wanted,
        }
    }

    /// The Node of the pod that Kubernetes made the token for.
    pub fn node(&self) -> Option<&str> {
        // It becomes part of owners' names, where a slash would reach into another's.
        self.claims["kubernetes.io"]["node"]["name"].as_str().filter(|name| is_short_line(name) && !name.contains('/'))
    }
}

pub fn is_short_line(text: &str) -> bool {
    (1..=limits::NAME_BYTES).contains(&text.len()) && !text.contains(char::is_control)
}
