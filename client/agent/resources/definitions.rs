//! The CustomResourceDefinitions. Their schemas come from the types, and the rules that no schema can state from here.

use cidrd::pool_document::PoolDocument;
use clap::{Args, ValueEnum};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde_json::{Map, Value, json};

use super::objects::{
    ADDRESS_CLAIM, ADDRESS_POOL, AddressClaimSpec, AddressClaimStatus, AddressPoolSpec, AddressPoolStatus, camel_case,
};
use crate::kube::custom::Kind;

#[derive(Debug, Args)]
#[command(after_help = "Example:\n  cidrd-agent crds | kubectl apply -f -")]
pub struct DefinitionFlags {
    /// Print only this one
    only: Option<Definition>,
}

#[derive(Debug, Clone, Copy, ValueEnum)]
#[value(rename_all = "lower")]
enum Definition {
    AddressPools,
    AddressClaims,
}

pub fn print(flags: &DefinitionFlags) -> anyhow::Result<()> {
    for definition in flags.only.as_ref().map_or(Definition::value_variants(), std::slice::from_ref) {
        std::io::Write::write_all(&mut std::io::stdout(), yaml(*definition)?.as_bytes())?;
    }
    Ok(())
}

fn yaml(definition: Definition) -> anyhow::Result<String> {
    let object = match definition {
        Definition::AddressPools => address_pools(),
        Definition::AddressClaims => address_claims(),
    };
    Ok(format!("---\n# Written by `cidrd-agent crds`.\n{}", serde_saphyr::to_string(&object)?))
}

const IS_BLOCK: &str = "isCIDR(self) && cidr(self) == cidr(self).masked()";
const IS_SPAN: &str = "self.matches('^[^-]+-[^-]+$') && isIP(self.split('-')[0]) && isIP(self.split('-')[1])";
const NAME: &str = "^[A-Za-z0-9][A-Za-z0-9._-]*$";
const DURATION: &str = "^([0-9]+ ?[A-Za-z]+ ?)+$";

fn address_pools() -> Value {
    let mut spec = schema::<AddressPoolSpec>();
    let mut declared = schema::<PoolDocument>();
    let mut settings = Vec::new();
    for (key, property) in declared["properties"].as_object_mut().into_iter().flatten() {
        let key = camel_case(key);
        if spec["properties"].get(&key).is_none() {
            let description = property["description"].as_str().unwrap_or_default();
            property["description"] = description.replace("auto_select", "autoSelect").into();
            spec["properties"][&key] = property.take();
            settings.push(format!("has(self.{key})"));
        }
    }
    let list = |most: u32, rule: String, message: &str| json!({"maxItems": most, "items": {"maxLength": 91, "x-kubernetes-validations": rules([(&*rule, message)])}});
    let ranges = list(512, format!("{IS_BLOCK} || {IS_SPAN}"), "must be a CIDR with no host bits, or FIRST-LAST");
    let exclusion = "must be an address, a CIDR with no host bits, or FIRST-LAST";
    let name = json!({"maxLength": 253, "pattern": NAME});
    let requirement = rules([(
        "(self.operator in ['In', 'NotIn']) == (has(self.values) && self.values.size() > 0)",
        "In and NotIn need values, and the other operators take none",
    )]);
    let limits = json!({
        "name": name, "space": name, "parent": name, "ranges": ranges,
        "drainingRanges": ranges,
        "carve": {"maxItems": 2},
        "exclusions": list(4096, format!("isIP(self) || {IS_BLOCK} || {IS_SPAN}"), exclusion),
        "gateways": list(512, "isIP(self)".into(), "must be an address"),
        "cooldown": {"maxLength": 64, "pattern": DURATION},
        "selector": {"maxLength": 4096},
        "priority": {"minimum": i32::MIN, "maximum": i32::MAX},
        "labels": {"maxProperties": 64, "additionalProperties": {"type": "string", "maxLength": 512}},
        "description": {"maxLength": 1024},
        "namespaceSelector": {"properties": {"matchExpressions": {"items": {"x-kubernetes-validations": requirement}}}},
    });
    merge(&mut spec["properties"], limits);
    spec["properties"]["drainingRanges"]["description"] = "Those of the ranges that make no new grants.".into();
    spec["properties"]["paused"]["description"] =
        "With true, the pool makes no new grants. Only `cidrctl pool resume` ends a pause, and never this key.".into();

    let declares = |side: &str| {
        format!("(has({side}.ranges) && {side}.ranges.size() > 0 || has({side}.carve) && {side}.carve.size() > 0)")
    };
    let grants_addresses = |side: &str| format!("(has({side}.kind) && {side}.kind == 'addresses')");
    let (now, before) = (grants_addresses("self"), grants_addresses("oldSelf"));
    spec["x-kubernetes-validations"] = rules([
        (&*unchanged("name"), "name cannot change"),
        (&unchanged("space"), "space cannot change"),
        (&format!("!{} || !{} || {now} == {before}", declares("self"), declares("oldSelf")), "kind cannot change"),
        (
            &format!("{} || !({})", declares("self"), settings.join(" || ")),
            "with no ranges and no carve this refers to an existing pool, and cannot have its settings",
        ),
        ("!has(self.carve) || has(self.parent)", "carve needs a parent"),
        (&format!("!has(self.gateways) || self.gateways.size() == 0 || {now}"), "gateways need `kind: addresses`"),
        (
            &format!("!has(self.ranges) || has(self.parent) && {now} || self.ranges.all(it, !it.contains('-'))"),
            "FIRST-LAST is for a child of an address pool, with `kind: addresses`; write CIDRs",
        ),
        ("!has(self.namespaceQuota) || has(self.namespaceSelector)", "namespaceQuota needs a namespaceSelector"),
    ]);
    let columns = [
        ("Ranges", ".status.ranges", 0),
        ("Held", ".status.usage[0].held", 0),
        ("Free", ".status.usage[0].free", 0),
        ("Held-IPv6", ".status.usage[?(@.family==\"IPv6\")].held", 1),
        ("Free-IPv6", ".status.usage[?(@.family==\"IPv6\")].free", 1),
    ];
    let about = "A pool on the cidrd server, and the namespaces that may claim from it.";
    let mut pools = definition(ADDRESS_POOL, "Cluster", about, spec, schema::<AddressPoolStatus>(), &columns);
    // `clusterctl move` copies only the kinds that have these.
    pools["metadata"]["labels"] = json!({"clusterctl.cluster.x-k8s.io": "", "clusterctl.cluster.x-k8s.io/move": ""});
    // The name is part of the pool's `manager`, which has 256 bytes.
    let root = &mut pools["spec"]["versions"][0]["schema"]["openAPIV3Schema"];
    root["properties"]["metadata"]["properties"] = json!({"name": {"type": "string", "maxLength": 200}});
    pools
}

fn address_claims() -> Value {
    let mut spec = schema::<AddressClaimSpec>();
    let is_ipv6 = |block: &str| {
        format!(
            "(has({block}.cidr) ? {block}.cidr.contains(':') : has({block}.family) && {block}.family.endsWith('6'))"
        )
    };
    let one_each = format!(
        "self.size() < 2 || self.all(it, has(it.cidr) || has(it.family)) && {} != {}",
        is_ipv6("self[0]"),
        is_ipv6("self[1]")
    );
    let of_block = rules([
        (
            "!has(self.cidr) || !has(self.family) || self.cidr.contains(':') == self.family.endsWith('6')",
            "cidr is not of this family",
        ),
        (
            "!has(self.cidr) || !has(self.prefixLength) || !isCIDR(self.cidr) || cidr(self.cidr).prefixLength() == self.prefixLength",
            "cidr does not have this prefixLength",
        ),
        (
            "!has(self.family) || !has(self.prefixLength) || self.family.endsWith('6') || self.prefixLength <= 32",
            "an IPv4 prefixLength is at most 32",
        ),
    ]);
    let of_cidr = rules([(&*format!("isIP(self) || {IS_BLOCK}"), "must be an address, or a CIDR with no host bits")]);
    let limits = json!({
        "blocks": {
            "x-kubernetes-validations": rules([(&*one_each, "two blocks must be one IPv4 and one IPv6")]),
            "items": {"x-kubernetes-validations": of_block, "properties": {"cidr": {"x-kubernetes-validations": of_cidr}}},
        },
        "reclaimPolicy": {"default": "Release"},
    });
    merge(&mut spec["properties"], limits);
    spec["x-kubernetes-validations"] = rules([
        ("self.pool == oldSelf.pool", "pool cannot change; make a new claim"),
        (&unchanged("blocks"), "blocks cannot change; make a new claim"),
    ]);
    let columns = [
        ("Pool", ".spec.pool", 0),
        ("Block", ".status.blocks[0].cidr", 0),
        ("Second-Block", ".status.blocks[1].cidr", 1),
        ("Reclaim", ".spec.reclaimPolicy", 1),
    ];
    let about = "Asks an AddressPool for an address or a block, of one family or both.";
    definition(ADDRESS_CLAIM, "Namespaced", about, spec, schema::<AddressClaimStatus>(), &columns)
}

/// A column has a name, a path, and 1 if only `-o wide` shows it.
fn definition(kind: Kind, scope: &str, about: &str, spec: Value, mut status: Value, own: &[(&str, &str, u8)]) -> Value {
    // kstatus takes an object with no status to be healthy.
    status["default"] = json!({"observedGeneration": -1});
    let keyed = json!({"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]});
    merge(&mut status["properties"]["conditions"], keyed);
    let [ready, reason, message] =
        ["status", "reason", "message"].map(|field| format!(".status.conditions[?(@.type==\"Ready\")].{field}"));
    let shared = [("Ready", &*ready, 0), ("Reason", &reason, 0), ("Message", &message, 1)];
    let column = |&(name, path, priority): &(&str, &str, u8)| json!({"name": name, "type": "string", "jsonPath": path, "priority": priority});
    let age = json!({"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"});
    let properties = json!({
        "apiVersion": {"type": "string"}, "kind": {"type": "string"}, "metadata": {"type": "object"},
        "spec": spec, "status": status,
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {
            "name": format!("{}.{}", kind.plural, kind.group()),
            // Deleting a definition deletes its objects, and so frees their addresses.
            "annotations": {"helm.sh/resource-policy": "keep", "argocd.argoproj.io/sync-options": "Delete=false,Prune=false"},
        },
        "spec": {
            "group": kind.group(),
            "scope": scope,
            "names": {"kind": kind.name, "plural": kind.plural, "singular": kind.name.to_lowercase(), "categories": ["cidrd"]},
            "versions": [{
                "name": kind.version(), "served": true, "storage": true,
                "subresources": {"status": {}},
                "additionalPrinterColumns": Vec::from_iter(own.iter().chain(&shared).map(column).chain([age])),
                "schema": {"openAPIV3Schema": {
                    "type": "object", "description": about, "required": ["spec"], "properties": properties,
                }},
            }],
        },
    })
}

fn unchanged(key: &str) -> String {
    format!("has(self.{key}) == has(oldSelf.{key}) && (!has(self.{key}) || self.{key} == oldSelf.{key})")
}

fn rules<const N: usize>(rules: [(&str, &str); N]) -> Value {
    rules.into_iter().map(|(rule, message)| json!({"rule": rule, "message": message})).collect()
}

fn merge(into: &mut Value, more: Value) {
    match more {
        Value::Object(more) if into.is_object() => more.into_iter().for_each(|(key, it)| merge(&mut into[key], it)),
        more => *into = more,
    }
}

fn schema<T: JsonSchema>() -> Value {
    let settings = SchemaSettings::draft07().with(|it| (it.inline_subschemas, it.meta_schema) = (true, None));
    let mut schema = settings.into_generator().into_root_schema_for::<T>().into();
    make_structural(&mut schema);
    schema
}

/// Leaves out what Kubernetes does not take. It drops a key that is null, so no type needs to allow that.
fn make_structural(schema: &mut Value) {
    let Some(keywords): Option<&mut Map<_, _>> = schema.as_object_mut() else { return };
    keywords.retain(|keyword, value| match &**keyword {
        "title" | "default" => false,
        "additionalProperties" => value.is_object(),
        "format" => value == "date-time",
        _ => true,
    });
    for (keyword, value) in keywords {
        match (&**keyword, value) {
            ("type", types @ Value::Array(_)) => *types = types[0].take(),
            ("properties", Value::Object(properties)) => properties.values_mut().for_each(make_structural),
            ("items" | "additionalProperties", inner) => make_structural(inner),
            _ => {}
        }
    }
}
