//! The ConfigMap in which `cidrd-agent advertise` says where the server is. The kubelet keeps it current, so the host
//! needs neither DNS nor a Service.

use std::path::{Path, PathBuf};

use anyhow::Context;
use cidrd::{Endpoint, pem::read_text};

use crate::files;

const API_SERVER: &str = "api-server";

#[derive(PartialEq)]
pub struct ClusterDir {
    pub id: String,
    pub server: Endpoint,
    /// `None` for a server that the system's authorities vouch for.
    pub ca_file: Option<PathBuf>,
}

impl ClusterDir {
    pub fn read(folder: &Path) -> anyhow::Result<Self> {
        // Each replica writes a key of its own.
        let mut paths = files::list(folder)?;
        paths.retain(|path| path.file_name().is_some_and(|name| name.to_string_lossy().starts_with("server")));
        paths.sort();
        let servers: Vec<_> = paths.iter().map(|path| read_text("server", path)).collect::<Result<_, _>>()?;
        Ok(Self {
            id: read_text("cluster's ID", &folder.join("cluster-id"))?,
            server: servers.join(",").parse().with_context(|| format!("cannot use {}/server*", folder.display()))?,
            ca_file: Some(folder.join("ca.crt")).filter(|path| path.exists()),
        })
    }

    pub fn has_api_server(folder: &Path) -> bool {
        folder.join(API_SERVER).exists()
    }

    pub fn api_server(folder: &Path) -> anyhow::Result<String> {
        Ok(read_text("API server", &folder.join(API_SERVER))?)
    }
}
