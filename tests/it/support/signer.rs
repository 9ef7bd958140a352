//! An issuer of tokens, with a key of the test's own.

use std::time::SystemTime;

use jsonwebtoken::{Algorithm, EncodingKey, Header, jwk::Jwk};
use serde_json::{Value, json};

pub const DAEMON: &str = "system:serviceaccount:kube-system:cidrd-cni";

pub struct Signer(EncodingKey);

pub fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap().as_secs()
}

impl Signer {
    pub fn new() -> Self {
        Self(EncodingKey::from_ec_der(
            &rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256).unwrap().serialize_der(),
        ))
    }

    /// As a JSON Web Key Set.
    pub fn keys(signers: &[&Self]) -> String {
        let keys = signers.iter().map(|signer| Jwk::from_encoding_key(&signer.0, Algorithm::ES256).unwrap());
        json!({"keys": Vec::from_iter(keys)}).to_string()
    }

    /// The token that a kubelet would give the daemon on node1, with some claims changed.
    pub fn token(&self, changes: Value) -> String {
        self.token_of_type("JWT", changes)
    }

    pub fn token_of_type(&self, kind: &str, changes: Value) -> String {
        let mut claims = json!({
            "iss": "https://kubernetes.default.svc", "aud": ["cidrd"], "sub": DAEMON, "exp": now() + 3600,
            "kubernetes.io": {"node": {"name": "node1"}},
        });
        claims.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
        claims.as_object_mut().unwrap().retain(|_, value| !value.is_null());
        jsonwebtoken::encode(&Header { typ: Some(kind.into()), ..Header::new(Algorithm::ES256) }, &claims, &self.0)
            .unwrap()
    }

    pub fn token_of(&self, node: &str) -> String {
        self.token(json!({"kubernetes.io": {"node": {"name": node}}}))
    }
}
