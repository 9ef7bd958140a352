//! What runs on each host: the publisher of its IPv6 prefixes.

pub mod annotation;
mod interfaces;
pub mod publish;
