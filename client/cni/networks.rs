//! The networks that this host serves. The daemon is given no configuration, so each ADD leaves it a copy.

use serde_json::{Value, json};

use crate::{
    config::{Config, json::at},
    error::Error,
    files::{self, Survive, digest},
    host::Host,
};

const FOLDER: &str = "networks";

/// From a configuration or a list of them, what the runtime would pass to this plugin for any pod.
pub fn our_plugin(file: &Value) -> Result<Value, Error> {
    let plugins = at(file, &["plugins"]).as_array().map_or(std::slice::from_ref(file), Vec::as_slice);
    let mut ours = plugins.iter().filter(|plugin| at(plugin, &["ipam", "type"]) == "cidrd-cni");
    match (ours.next(), ours.next()) {
        (Some(plugin), None) => Ok(essentials(file, plugin)),
        (None, _) => Err(Error::config("ipam.type", "no plugin in the file has \"cidrd-cni\"")),
        _ => Err(Error::config("ipam.type", "several plugins in the file have \"cidrd-cni\"; give a file with one")),
    }
}

fn essentials(file: &Value, plugin: &Value) -> Value {
    json!({
        "name": at(file, &["name"]),
        "cniVersion": at(file, &["cniVersion"]),
        "ipam": at(plugin, &["ipam"]),
        "type": at(plugin, &["type"]),
        "isGateway": at(plugin, &["isGateway"]),
        "isDefaultGateway": at(plugin, &["isDefaultGateway"]),
    })
}

/// Two configurations with one key share their records.
pub fn key(config: &Config) -> String {
    format!("{} {} {:?}", config.ipam.space, config.network, config.ipam.mode)
}

pub async fn remember(config: &Config, host: &Host) -> Result<(), Error> {
    let (folder, plugin) = (host.folder.join(FOLDER), essentials(&config.whole, &config.whole));
    let path = folder.join(digest(&key(config)));
    if config.node.is_none() || files::read::<Value>(&path).is_ok_and(|known| known.as_ref() == Some(&plugin)) {
        return Ok(());
    }
    let _lock = files::lock(&files::folder(folder)?.with_extension("lock"), config.deadline).await?;
    files::write(&path, &plugin, Survive::PowerCut)
}

pub fn remembered(host: &Host) -> Result<Vec<Value>, Error> {
    files::list(&host.folder.join(FOLDER))?.iter().filter_map(|path| files::read(path).transpose()).collect()
}
