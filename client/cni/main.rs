//! `cidrd-cni`, a delegated CNI IPAM plugin. This file reads a runtime's call and writes the reply.
//!
//! `commands` runs each call in one of two modes, `cluster_wide` or `node_block`. `cli` is for people, and `daemon`
//! runs beside the plugin on a Node.

mod address;
mod adopt;
mod adopted;
mod api_server;
mod attachment;
mod check;
mod cli;
mod cluster_wide;
mod commands;
mod config;
mod daemon;
mod decide;
mod error;
mod files;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
#[path = "../../tests/fuzz/driver.rs"]
mod fuzzer;
mod host;
mod ipam;
mod networks;
mod node_block;
mod request;
mod result;
mod result_cache;
mod tls;
mod workload;

use std::{
    env,
    io::{self, Read, Write},
    process::ExitCode,
};

use serde_json::{Value, json};

use crate::{
    config::VERSIONS,
    error::{Code, Error},
};

const CONFIG_BYTES: u64 = 16 << 20;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let command = env::var("CNI_COMMAND");
    if command.is_err() && env::args_os().len() > 1 {
        return cli::run().await;
    }
    tls::install();
    let mut version = VERSIONS[VERSIONS.len() - 1].to_owned();
    let outcome = async {
        let unset = "CNI_COMMAND is not set; for the commands that you can run yourself, see cidrd-cni --help";
        let command = command.map_err(|_| Error::new(Code::Environment, unset))?;
        let input = read_input(&command)?;
        if !input.is_null() {
            version = config::version_of(&input).to_owned();
        }
        match command.as_str() {
            "VERSION" => Ok(Some(json!({"supportedVersions": VERSIONS}))),
            command => commands::run(command, &input).await,
        }
    };
    let (reply, code) = match outcome.await {
        Ok(reply) => (reply, ExitCode::SUCCESS),
        Err(error) => (Some(json!({"code": error.code as u16, "msg": error.message})), ExitCode::FAILURE),
    };
    let Some(mut reply) = reply else { return code };
    reply["cniVersion"] = version.into();
    io::stdout().write_all(format!("{reply}\n").as_bytes()).map_or(ExitCode::FAILURE, |()| code)
}

fn read_input(command: &str) -> Result<Value, Error> {
    let mut bytes = Vec::new();
    io::stdin().take(CONFIG_BYTES + 1).read_to_end(&mut bytes).map_err(Error::io("stdin"))?;
    if bytes.len() as u64 > CONFIG_BYTES {
        return Err(Error::new(Code::Decoding, format!("the configuration is over the limit of {CONFIG_BYTES} bytes")));
    }
    if command == "VERSION" && bytes.trim_ascii().is_empty() {
        return Ok(Value::Null);
    }
    config::json::parse(&bytes)
}
