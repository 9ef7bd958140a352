//! An issuer's public keys, in the JSON Web Key Set format.

use anyhow::{Context, ensure};
use jsonwebtoken::{
    AlgorithmFamily, DecodingKey, Header,
    jwk::{AlgorithmParameters, EllipticCurve, Jwk, KeyOperations, PublicKeyUse},
};
use serde::Deserialize;

/// A token that names no key is tried against each.
const MOST_KEYS: usize = 256;

#[derive(Default)]
pub struct KeySet {
    /// As the issuer wrote it.
    pub text: String,
    keys: Vec<(Jwk, DecodingKey)>,
}

impl KeySet {
    /// Leaves out the keys that are not for checking signatures, and those of an unknown kind, as RFC 7517 asks.
    pub fn parse(text: &str) -> anyhow::Result<Self> {
        #[derive(Deserialize)]
        struct Document {
            keys: Vec<serde_json::Value>,
        }
        let text = text.trim_start_matches('\u{feff}').trim();
        // The parser's own message could quote a secret, if this is the wrong file.
        let document: Document =
            serde_json::from_str(text).ok().context(r#"it is not a JSON Web Key Set, which is {"keys": [...]}"#)?;
        ensure!(document.keys.len() <= MOST_KEYS, "it has more than {MOST_KEYS} keys");
        let usable = |value| {
            let jwk: Jwk = serde_json::from_value(value).ok()?;
            let key = DecodingKey::from_jwk(&jwk).ok()?;
            let is_for_signatures = jwk.common.public_key_use.as_ref().is_none_or(|it| *it == PublicKeyUse::Signature)
                && jwk.common.key_operations.as_ref().is_none_or(|it| it.contains(&KeyOperations::Verify));
            // The library reads such a key, but has no algorithm for it.
            let is_p521 =
                matches!(&jwk.algorithm, AlgorithmParameters::EllipticCurve(it) if it.curve == EllipticCurve::P521);
            // Whoever can read an HMAC key can sign with it.
            (is_for_signatures && !is_p521 && key.family() != AlgorithmFamily::Hmac).then_some((jwk, key))
        };
        Ok(Self { text: text.to_owned(), keys: document.keys.into_iter().filter_map(usable).collect() })
    }

    /// A set with no key is valid, since that is how an issuer withdraws its last. But it may be a mistake.
    pub fn check_has_keys(&self) -> anyhow::Result<()> {
        ensure!(!self.keys.is_empty(), "it has no public RSA, P-256, P-384 or Ed25519 key for signatures");
        Ok(())
    }

    pub fn count(&self) -> usize {
        self.keys.len()
    }

    /// The keys that may have signed a token with this header.
    pub fn candidates<'a>(&'a self, header: &'a Header) -> impl Iterator<Item = &'a DecodingKey> {
        let fits = |(Jwk { common, .. }, key): &&(Jwk, DecodingKey)| {
            key.family() == header.alg.family()
                && common.key_algorithm.is_none_or(|algorithm| algorithm == header.alg.into())
                && common.key_id.as_ref().zip(header.kid.as_ref()).is_none_or(|(ours, named)| ours == named)
        };
        self.keys.iter().filter(fits).map(|(_, key)| key)
    }
}
