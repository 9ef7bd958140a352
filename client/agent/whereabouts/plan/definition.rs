//! A NetworkAttachmentDefinition, and the `ipam` section in its configuration.

use serde_json::Value;

pub const WHEREABOUTS: &str = "whereabouts";
pub const CIDRD: &str = "cidrd-cni";

#[derive(Debug, Clone, Default)]
pub struct Definition {
    pub namespace: String,
    pub name: String,
    pub resource_version: String,
    pub config: String,
    /// As it was before the move.
    pub old_config: Option<String>,
}

/// The plugins of a configuration, or of a list of them, that get their addresses from one IPAM plugin.
pub fn plugins_with<'a>(config: &'a Value, ipam: &str) -> Vec<&'a Value> {
    let plugins = config["plugins"].as_array().map_or(std::slice::from_ref(config), Vec::as_slice);
    plugins.iter().filter(|plugin| plugin["ipam"]["type"] == ipam).collect()
}

fn section(config: &str, ipam: &str) -> Option<Value> {
    Some(plugins_with(&serde_json::from_str(config).ok()?, ipam).first()?["ipam"].clone())
}

fn replace_section(config: &str, ipam: &str, new: Value) -> Option<Value> {
    let mut config: Value = serde_json::from_str(config).ok()?;
    let plugin = match config.get_mut("plugins").and_then(Value::as_array_mut) {
        Some(plugins) => plugins.iter_mut().find(|plugin| plugin["ipam"]["type"] == ipam)?,
        None => Some(&mut config).filter(|plugin| plugin["ipam"]["type"] == ipam)?,
    };
    plugin["ipam"] = new;
    Some(config)
}

impl Definition {
    pub fn path(&self) -> String {
        format!("{}/{}", self.namespace, self.name)
    }

    /// The pool that it names since it was rewritten.
    pub fn pool(&self) -> Option<String> {
        Some(section(&self.config, CIDRD)?["pool"].as_str().unwrap_or_default().to_owned())
    }

    /// What it has or had for whereabouts. Text that only seems so counts too, and is reported.
    pub fn whereabouts_config(&self) -> Option<&str> {
        fn names_it(value: &Value) -> bool {
            match value {
                Value::Array(items) => items.iter().any(names_it),
                Value::Object(keys) => keys
                    .iter()
                    .any(|(key, value)| (key.eq_ignore_ascii_case("type") && value == WHEREABOUTS) || names_it(value)),
                _ => false,
            }
        }
        let uses_it = serde_json::from_str(&self.config).map_or(self.config.contains(WHEREABOUTS), |it| names_it(&it));
        if uses_it { Some(&self.config) } else { self.pool().and(self.old_config.as_deref()) }
    }

    /// Its configuration with this section in place of whereabouts'. `None` if it has none.
    pub fn rewritten(&self, ipam: Value) -> Option<String> {
        replace_section(&self.config, WHEREABOUTS, ipam).map(|config| config.to_string())
    }

    /// Its configuration with the old section, and whatever else has changed since. `None` if it was not rewritten.
    pub fn restored(&self) -> Option<String> {
        let old = self.old_config.as_ref()?;
        let config = replace_section(&self.config, CIDRD, section(old, WHEREABOUTS)?)?;
        let is_as_before = serde_json::from_str::<Value>(old).is_ok_and(|old| old == config);
        Some(if is_as_before { old.clone() } else { config.to_string() })
    }
}
