//! `cidrd-cni`, a delegated CNI IPAM plugin. Only this file writes to stdout.

mod attachment;
mod cluster_wide;
mod commands;
mod config;
mod error;
mod files;
mod host;
mod ipam;
mod migrate;
mod node_block;
mod result;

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

const USAGE: &str = "cidrd-cni is a CNI IPAM plugin, which a container runtime runs.
To record the addresses of running pods: cidrd-cni adopt NETWORK_CONFIG [RESULTS_DIR]
To copy this program into a folder: cidrd-cni install DIR [--and-wait]";
const CONFIG_BYTES: u64 = 16 << 20;

#[tokio::main(flavor = "current_thread")]
async fn main() -> ExitCode {
    let Ok(command) = env::var("CNI_COMMAND") else { return by_hand().await };
    let mut version = Value::from(VERSIONS[VERSIONS.len() - 1]);
    let outcome = async {
        let input = read_input(&command)?;
        version = input.get("cniVersion").filter(|given| given.is_string()).unwrap_or(&version).clone();
        if command == "VERSION" {
            Ok(Some(json!({"supportedVersions": VERSIONS})))
        } else {
            commands::run(&command, &input).await
        }
    };
    let (reply, code) = match outcome.await {
        Ok(reply) => (reply, ExitCode::SUCCESS),
        Err(error) => (Some(json!({"code": error.code as u16, "msg": error.message})), ExitCode::FAILURE),
    };
    let Some(mut reply) = reply else { return code };
    reply["cniVersion"] = version;
    io::stdout().write_all(format!("{reply}\n").as_bytes()).map_or(ExitCode::FAILURE, |()| code)
}

async fn by_hand() -> ExitCode {
    let arguments: Vec<_> = env::args_os().skip(1).collect();
    let (text, code) = match arguments.split_first() {
        Some((verb, [config, results @ ..])) if verb == "adopt" && results.len() <= 1 => {
            match migrate::run(config.as_ref(), results.first().map(AsRef::as_ref)).await {
                Ok((count, problems)) => {
                    let errors: String = problems.iter().map(|problem| format!("error: {problem}\n")).collect();
                    let hint = if count == 0 { "; if pods are running, give the folder of their results" } else { "" };
                    (
                        format!("{errors}adopted {count} attachment(s){hint}"),
                        ExitCode::from(u8::from(!problems.is_empty())),
                    )
                }
                Err(error) => (format!("error: {}", error.message), ExitCode::FAILURE),
            }
        }
        Some((verb, [folder, wait @ ..])) if verb == "install" && wait.iter().all(|flag| flag == "--and-wait") => {
            match files::install_self(folder.as_ref()) {
                Err(error) => (format!("error: {}", error.message), ExitCode::FAILURE),
                Ok(()) if wait.is_empty() => ("installed".into(), ExitCode::SUCCESS),
                // A DaemonSet's container must not end.
                Ok(()) => std::future::pending().await,
            }
        }
        Some((flag, [])) if flag == "--version" || flag == "--help" => {
            (format!("cidrd-cni {}\n{USAGE}", env!("CARGO_PKG_VERSION")), ExitCode::SUCCESS)
        }
        _ => {
            writeln!(io::stdout(), "{}", json!({"code": Code::Environment as u16, "msg": "CNI_COMMAND is not set"}))
                .ok();
            (USAGE.to_owned(), ExitCode::FAILURE)
        }
    };
    writeln!(io::stderr(), "{text}").ok();
    code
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
    config::parse_json(&bytes)
}
