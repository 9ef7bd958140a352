//! The keys of whereabouts' `ipam` section, read as version 0.9 reads them. Each is used or reported.

use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};
use cidrd::{Cidr, DEFAULT_SPACE, Family, Span, parse_address};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use super::{
    Settings,
    definition::{CIDRD, Definition, WHEREABOUTS, plugins_with},
};

#[derive(Debug, Clone, Default)]
pub struct Network {
    pub definition: Definition,
    /// As the plugin is told it.
    pub cni_name: String,
    /// Empty for none.
    pub network_name: String,
    pub space: String,
    /// IPv4 first.
    pub ranges: Vec<Range>,
    pub static_addresses: Vec<IpAddr>,
    pub has_node_slices: bool,
    /// The file on the hosts that has its defaults, if it names one.
    pub configuration_path: Option<String>,
    /// Whether whereabouts makes OverlappingRangeIPReservations for it.
    pub has_reservations: bool,
    /// `routes` and `dns`.
    kept: Map<String, Value>,
    /// The keys that are not translated, each with why.
    pub notes: Vec<String>,
    /// Why it cannot move.
    pub problems: Vec<String>,
}

#[derive(Debug, Clone)]
pub struct Range {
    pub subnet: Cidr,
    pub bounds: Span,
    pub exclusions: Vec<Cidr>,
    pub gateway: Option<IpAddr>,
}

/// An object whose keys have yet to be read. Go matches them in any case.
struct Keys {
    path: String,
    unread: Map<String, Value>,
}

impl Keys {
    fn new(path: impl Into<String>, keys: Map<String, Value>) -> Self {
        let given = keys.into_iter().filter(|(_, value)| !value.is_null() && value != "");
        Self { path: path.into(), unread: given.map(|(key, value)| (key.to_lowercase(), value)).collect() }
    }

    /// As whereabouts merges them: an empty list is no value, and an object is filled key by key.
    fn fill(&mut self, defaults: Map<String, Value>) {
        for (key, default) in Self::new("", defaults).unread {
            match (self.unread.entry(key).or_insert_with(|| default.clone()), default) {
                (Value::Array(own), Value::Array(default)) if own.is_empty() => *own = default,
                (Value::Object(own), Value::Object(default)) => {
                    let mut inner = Self::new("", std::mem::take(own));
                    inner.fill(default);
                    *own = inner.unread;
                }
                _ => {}
            }
        }
    }

    fn name(&self, key: &str) -> String {
        format!("{}{key}", self.path)
    }

    fn take<T: DeserializeOwned>(&mut self, key: &str) -> Result<Option<T>> {
        let value = self.unread.shift_remove(&key.to_lowercase());
        value.map(serde_json::from_value).transpose().with_context(|| self.name(key))
    }

    fn take_address(&mut self, key: &str) -> Result<Option<IpAddr>> {
        self.take::<String>(key)?.as_deref().map(parse_address).transpose().with_context(|| self.name(key))
    }

    fn take_each(&mut self, key: &str) -> Result<Vec<Self>> {
        let items: Vec<Map<_, _>> = self.take(key)?.unwrap_or_default();
        Ok(items.into_iter().enumerate().map(|(at, item)| Self::new(format!("{key}[{at}]."), item)).collect())
    }

    fn notes(self) -> impl Iterator<Item = String> {
        self.unread.into_iter().map(move |(key, _)| format!("{}{key}: {}", self.path, why_unused(&key)))
    }
}

fn why_unused(key: &str) -> &'static str {
    match key {
        "kubernetes" => "the plugin reaches its server through the host's daemon",
        "log_file" | "log_level" => "the plugin's errors go to the runtime",
        "leader_lease_duration" | "leader_renew_deadline" | "leader_retry_period" => "the plugin holds no election",
        "reconciler_cron_expression" => "the pods controller frees leaks, after --reclaim-after",
        "sleep_for_race" => "it is for whereabouts' own tests",
        "exclude" | "range_start" | "range_end" => "whereabouts ignores it without a range beside it",
        _ => "whereabouts ignores it too",
    }
}

pub fn first_host(subnet: Cidr) -> IpAddr {
    Cidr::from_bits(subnet.family(), subnet.first_bits().saturating_add(1), subnet.family().width()).address()
}

fn is_plain(name: &str) -> bool {
    name.starts_with(|c: char| c.is_ascii_alphanumeric())
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
}

impl Network {
    /// `None` if it has nothing to do with whereabouts.
    pub fn read(definition: Definition, settings: &Settings) -> Option<Self> {
        let config = definition.whereabouts_config()?.to_owned();
        let mut network = Self { definition, space: settings.space.clone(), ..Self::default() };
        if let Err(error) = network.read_config(&config, settings) {
            network.problems.push(format!("{error:#}"));
        }
        Some(network)
    }

    pub fn path(&self) -> String {
        self.definition.path()
    }

    pub fn is_rewritten(&self) -> bool {
        self.definition.whereabouts_config() != Some(&self.definition.config)
    }

    /// Whether a route would change if its addresses came with a gateway.
    pub fn has_route_without_gateway(&self) -> bool {
        self.kept.get("routes").and_then(Value::as_array).into_iter().flatten().any(|route| route["gw"].is_null())
    }

    pub fn new_section(&self, pool: &str) -> Value {
        let mut section = json!({"type": CIDRD, "pool": pool});
        if self.space != DEFAULT_SPACE {
            section["space"] = self.space.clone().into();
        }
        self.kept.iter().for_each(|(key, value)| section[key] = value.clone());
        section
    }

    /// Ranges come first, since a network that cannot move must still hold back the others on its subnet.
    fn read_config(&mut self, text: &str, settings: &Settings) -> Result<()> {
        let config: Value = serde_json::from_str(text).context("its configuration is not JSON")?;
        let plugins = plugins_with(&config, WHEREABOUTS);
        let plugin = *plugins.first().context("whereabouts is not the `ipam` of a plugin in its configuration")?;
        let mut keys = Keys::new("", Map::deserialize(&plugin["ipam"])?);
        // It is the one key that whereabouts does not take from its defaults.
        self.has_reservations = keys.unread.get("enable_overlapping_ranges").is_none_or(|value| value != false);
        self.configuration_path = keys.unread.get("configuration_path").and_then(Value::as_str).map(str::to_owned);
        keys.fill(settings.defaults.clone().unwrap_or_default());
        keys.take::<String>("type")?;
        if let Some(name) = keys.take::<String>("network_name")? {
            ensure!(is_plain(&name), "network_name: {name:?} cannot name a space");
            (self.network_name, self.space) = (name.clone(), name);
        }
        self.read_ranges(&mut keys)?;
        ensure!(plugins.len() == 1, "several of its plugins use whereabouts");
        let name = config["name"].as_str().filter(|name| !name.is_empty()).unwrap_or(&self.definition.name);
        ensure!(is_plain(name), "name: the plugin needs letters, digits, \"-\", \"_\" and \".\", not {name:?}");
        self.cni_name = name.to_owned();
        if let Some(path) = keys.take::<String>("configuration_path")?.filter(|_| settings.defaults.is_none()) {
            bail!("configuration_path: {path} is on the hosts and may set any key; give its text as --defaults");
        }
        let host_is_gateway =
            plugin["type"] == "ptp" || plugin["isGateway"] == true || plugin["isDefaultGateway"] == true;
        self.read_gateway(&mut keys, host_is_gateway)?;
        self.read_static_addresses(&mut keys)?;
        self.read_routes(&mut keys)?;
        self.read_dns(&mut keys)?;
        if keys.take("enable_overlapping_ranges")? == Some(false) {
            self.notes.push("enable_overlapping_ranges: an address always has one holder in its space".into());
        }
        self.notes.extend(keys.notes());
        Ok(())
    }

    fn read_ranges(&mut self, keys: &mut Keys) -> Result<()> {
        if keys.unread.contains_key("range") {
            self.read_range(keys)?;
        }
        for mut keys in keys.take_each("ipRanges")? {
            self.read_range(&mut keys)?;
            self.notes.extend(keys.notes());
        }
        ensure!(
            !self.ranges.is_empty(),
            "it has no range; if the hosts' whereabouts.conf has, give that as --defaults"
        );
        self.ranges.sort_by_key(|range| range.subnet);
        if let Some([a, b]) = self.ranges.windows(2).find(|pair| pair[0].subnet.family() == pair[1].subnet.family()) {
            let (a, b) = (a.subnet, b.subnet);
            bail!(
                "ipRanges: {a} and {b} each give an address, and the plugin gives one of each family; use two networks"
            );
        }
        self.has_node_slices = keys.take::<String>("node_slice_size")?.is_some();
        if self.has_node_slices {
            let why = "Nodes share the range, its bounds and `exclude` start to apply, and --back cannot move it";
            self.notes.push(format!("node_slice_size: {why}"));
        }
        Ok(())
    }

    fn read_range(&mut self, keys: &mut Keys) -> Result<()> {
        let name = keys.name("range");
        let text: String = keys.take("range")?.with_context(|| format!("{name} is missing"))?;
        let (first, rest) = text.split_once('-').map_or((None, &*text), |(first, rest)| (Some(first), rest));
        let (last, subnet) = Cidr::parse_interface(rest).context(name.clone())?;
        self.ranges.push(Range { subnet, bounds: subnet.into(), exclusions: Vec::new(), gateway: None });
        ensure!(subnet.prefix_length() + 1 < subnet.family().width(), "{name}: whereabouts grants nothing in {subnet}");
        let mut given = ["range_start", "range_end"].map(|key| (keys.name(key), None));
        (given[0].1, given[1].1) = (keys.take_address("range_start")?, keys.take_address("range_end")?);
        if let Some(first) = first {
            let overridden = given.iter().filter(|(_, address)| address.is_some());
            self.notes.extend(overridden.map(|(key, _)| format!("{key}: whereabouts takes it from {name}")));
            given = [(name.clone(), Some(parse_address(first).context(name.clone())?)), (name, Some(last))];
        }
        let mut ends = [subnet.address(), subnet.last_address()];
        for (at, (key, address)) in given.into_iter().enumerate() {
            match address {
                // Whereabouts takes an end at the subnet's own address for none.
                Some(address) if (ends[0]..=ends[1]).contains(&address) && (at == 0 || address != subnet.address()) => {
                    ends[at] = address;
                }
                Some(address) => {
                    self.notes.push(format!("{key}: whereabouts ignores {address}, which is out of range"))
                }
                None => {}
            }
        }
        let (name, mut exclusions) = (keys.name("exclude"), Vec::new());
        for text in keys.take::<Vec<String>>("exclude")?.unwrap_or_default() {
            let block =
                if text.contains('/') { Cidr::parse_interface(&text).map(|it| it.1) } else { Cidr::parse_block(&text) };
            match block.context(name.clone())? {
                block if block.overlaps(subnet) => exclusions.push(block),
                _ => self.notes.push(format!("{name}: {text} is outside {subnet}")),
            }
        }
        self.ranges.pop();
        self.ranges.push(Range { subnet, bounds: Span::new(ends[0], ends[1])?, exclusions, gateway: None });
        Ok(())
    }

    fn read_gateway(&mut self, keys: &mut Keys, host_is_gateway: bool) -> Result<()> {
        let gateway = keys.take_address("gateway")?;
        for range in &mut self.ranges {
            range.gateway = gateway.filter(|&gateway| Family::of(gateway) == range.subnet.family());
            if let Some(other) = gateway.filter(|_| range.gateway.is_none()) {
                self.notes.push(format!("gateway: {other} is not given with {}, of another family", range.subnet));
            }
            // Given none, the main plugin puts this address on the host.
            range.gateway = range.gateway.or(host_is_gateway.then(|| first_host(range.subnet)));
        }
        Ok(())
    }

    fn read_static_addresses(&mut self, keys: &mut Keys) -> Result<()> {
        for mut keys in keys.take_each("addresses")? {
            let text: String = keys.take("address")?.unwrap_or_default();
            let (address, _) = Cidr::parse_interface(&text).with_context(|| keys.name("address"))?;
            self.static_addresses.push(address);
            self.notes.push(format!("addresses: new pods do not get {text}, as the plugin gives no address twice"));
        }
        Ok(())
    }

    /// The plugin refuses the keys that whereabouts skips, so only known ones are passed on.
    fn read_routes(&mut self, keys: &mut Keys) -> Result<()> {
        let mut routes = Vec::new();
        for mut keys in keys.take_each("routes")? {
            let destination: String = keys.take("dst")?.unwrap_or_default();
            Cidr::parse_interface(&destination).with_context(|| keys.name("dst"))?;
            let mut route = json!({"dst": destination});
            keys.take_address("gw")?.into_iter().for_each(|gateway| route["gw"] = json!(gateway));
            for key in ["mtu", "advmss", "priority", "table"] {
                keys.take::<u32>(key)?.into_iter().for_each(|number| route[key] = number.into());
            }
            keys.take::<u8>("scope")?.into_iter().for_each(|scope| route["scope"] = scope.into());
            routes.push(route);
            self.notes.extend(keys.notes());
        }
        self.kept.extend((!routes.is_empty()).then(|| ("routes".into(), routes.into())));
        Ok(())
    }

    fn read_dns(&mut self, keys: &mut Keys) -> Result<()> {
        let (mut keys, mut dns) = (Keys::new("dns.", keys.take("dns")?.unwrap_or_default()), Map::new());
        dns.extend(keys.take::<Vec<IpAddr>>("nameservers")?.map(|servers| ("nameservers".into(), json!(servers))));
        dns.extend(keys.take::<String>("domain")?.map(|domain| ("domain".into(), domain.into())));
        for key in ["search", "options"] {
            dns.extend(keys.take::<Vec<String>>(key)?.map(|words| (key.into(), words.into())));
        }
        self.kept.extend((!dns.is_empty()).then(|| ("dns".into(), dns.into())));
        self.notes.extend(keys.notes());
        Ok(())
    }
}
