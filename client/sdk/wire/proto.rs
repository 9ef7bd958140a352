//! The generated gRPC API. The wire format is stable; these Rust types follow prost and tonic, and are not.
#![allow(missing_docs, clippy::doc_overindented_list_items, clippy::doc_lazy_continuation)]

tonic::include_proto!("cidrd.v1");

/// The service's full name.
pub const SERVICE: &str = "cidrd.v1.IpamService";

/// The names of the RPCs.
pub fn methods() -> impl Iterator<Item = &'static str> {
    include_str!(concat!(env!("OUT_DIR"), "/methods.txt")).lines()
}

/// The API's encoded `FileDescriptorSet`.
pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
