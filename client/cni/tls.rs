//! TLS for a process that lives for one CNI call.
//!
//! Before its first random number, AWS-LC gathers CPU jitter for ten times as long as such a call takes, and only a
//! variable at build time turns that off. ring asks the kernel.

use std::sync::Arc;

use tokio_rustls::rustls::{
    Error,
    crypto::{CryptoProvider, KeyProvider, aws_lc_rs, ring},
    pki_types::PrivateKeyDer,
    sign::SigningKey,
};

/// Makes it the process's default. ring lacks the curve P-521, so AWS-LC still checks signatures, which needs no randomness.
#[expect(deprecated, reason = "ring has no post-quantum key exchange, as docs/cni-reference.md says")]
pub fn install() {
    let signature_verification_algorithms = aws_lc_rs::default_provider().signature_verification_algorithms;
    // Its own first choice, P-384, takes each side a millisecond.
    let kx_groups = vec![ring::kx_group::X25519, ring::kx_group::SECP256R1, ring::kx_group::SECP384R1];
    let defaults = ring::default_provider();
    CryptoProvider { signature_verification_algorithms, kx_groups, key_provider: &Keys, ..defaults }
        .install_default()
        .ok();
}

#[derive(Debug)]
struct Keys;

impl KeyProvider for Keys {
    fn load_private_key(&self, key: PrivateKeyDer<'static>) -> Result<Arc<dyn SigningKey>, Error> {
        ring::sign::any_supported_type(&key).or_else(|_| aws_lc_rs::sign::any_supported_type(&key))
    }
}
