//! What the daemon tells the plugin about the Node. With it, a configuration needs no server and no credentials.

use std::path::{Path, PathBuf};

use cidrd::Endpoint;
use serde::{Deserialize, Serialize};

use crate::{
    error::Error,
    files::{self, Survive},
};

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub cluster: String,
    pub cluster_id: String,
    pub name: String,
    /// The pool from which the agent gives Nodes their blocks.
    pub pool: Option<String>,
}

pub fn folder(data_dir: &Path) -> PathBuf {
    data_dir.join("node")
}

/// The daemon passes calls on this socket to the server.
pub fn server_socket(data_dir: &Path) -> PathBuf {
    folder(data_dir).join("server.sock")
}

pub fn server(data_dir: &Path) -> Result<Endpoint, Error> {
    format!("unix:{}", server_socket(data_dir).display()).parse().map_err(|error| Error::config("ipam.dataDir", error))
}

/// The daemon says on this socket what the API server has for a pod or the Node.
pub fn api_socket(data_dir: &Path) -> PathBuf {
    folder(data_dir).join("api.sock")
}

impl Node {
    pub fn read(data_dir: &Path) -> Result<Option<Self>, Error> {
        files::read(&folder(data_dir).join("settings"))
    }

    pub fn write(&self, data_dir: &Path) -> Result<(), Error> {
        if Self::read(data_dir).is_ok_and(|known| known.as_ref() == Some(self)) {
            return Ok(());
        }
        files::write(&files::folder(folder(data_dir))?.join("settings"), self, Survive::PowerCut)
    }

    /// The owner of the blocks that the agent gave it.
    pub fn owner(&self) -> String {
        format!("node/{}/{}", self.cluster, self.name)
    }
}
