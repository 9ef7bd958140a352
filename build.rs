//! Compiles the API's proto files, and etcd's, with protox, so that building needs no `protoc`. Sets how the plugin links.

use std::{env, error::Error, fs, path::PathBuf};

use prost::Message;

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto");
    let descriptors = protox::compile(["cidrd/v1/ipam.proto"], ["proto"])?;
    let out_dir = PathBuf::from(env::var("OUT_DIR")?);
    fs::write(out_dir.join("descriptors.bin"), descriptors.encode_to_vec())?;
    let methods = descriptors.file.iter().flat_map(|file| &file.service).flat_map(|service| &service.method);
    fs::write(out_dir.join("methods.txt"), methods.map(|method| format!("{}\n", method.name())).collect::<String>())?;
    let mut messages = tonic_prost_build::Config::new();
    messages.enable_type_names();
    for oneof in [".cidrd.v1.Operation.request", ".cidrd.v1.OperationResult.response"] {
        messages.enum_attribute(oneof, "#[allow(clippy::large_enum_variant)]");
    }
    tonic_prost_build::configure()
        .build_server(false)
        .build_transport(false)
        .btree_map(".")
        .compile_fds_with_config(descriptors, messages)?;

    println!("cargo::rerun-if-changed=server/store/etcd/etcd.proto");
    tonic_prost_build::Config::new().compile_fds(protox::compile(["etcd.proto"], ["server/store/etcd"])?)?;

    // The plugin starts anew for each call, and at a fixed address it has nothing to relocate.
    let is_static = env::var("CARGO_CFG_TARGET_FEATURE").is_ok_and(|features| features.contains("crt-static"));
    if env::var("TARGET")?.ends_with("-linux-gnu") && !is_static {
        println!("cargo::rustc-link-arg-bin=cidrd-cni=-no-pie");
    }
    Ok(())
}
