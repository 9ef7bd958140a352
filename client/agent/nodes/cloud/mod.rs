//! The clients of the clouds' APIs. They only read.

#[cfg(feature = "aws")]
mod aws;
#[cfg(feature = "aws")]
mod aws_endpoint;
#[cfg(feature = "aws")]
mod aws_instance;
#[cfg(feature = "gcp")]
mod gce;
#[cfg(feature = "cloud")]
mod http;
pub mod lookups;
