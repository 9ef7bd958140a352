//! The keys of the file. Editors show the comments on them, from the JSON Schema.

use std::collections::BTreeMap;

use cidrd::{
    Cidr,
    pool_document::{PoolDocument, values},
};
use schemars::{JsonSchema, generate::SchemaSettings};
use serde::{Deserialize, Serialize, de::IgnoredAny};
use serde_saphyr::Spanned;

/// An address plan, for `cidrctl apply`.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "cidrd plan")]
pub struct Document {
    /// Tells what this file made from what others made, for --prune. No two files on one server may share it.
    #[schemars(with = "Option<String>", pattern(r"^[A-Za-z0-9._-]{1,63}$"))]
    pub name: Option<Spanned<String>>,
    /// A place to define YAML anchors. It has no other effect.
    #[serde(rename = "anchors")]
    #[schemars(with = "Option<serde_json::Value>")]
    _anchors: Option<IgnoredAny>,
    /// The pools, in any order.
    #[schemars(with = "Option<Vec<PoolDocument>>")]
    pub pools: Option<Vec<Spanned<PoolDocument>>>,
    /// Blocks that are held at fixed addresses.
    #[schemars(with = "Option<Vec<Reservation>>")]
    pub reservations: Option<Vec<Spanned<Reservation>>>,
}

/// An owner's blocks, at fixed addresses.
#[derive(Deserialize, Serialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct Reservation {
    /// Who holds the blocks. Unique in its space.
    pub owner: String,
    /// The routing domain. The default is that of --space.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub space: Option<String>,
    /// Addresses or CIDRs, at most one of each family.
    #[serde(with = "values::blocks")]
    #[schemars(with = "Vec<String>", length(min = 1, max = 2))]
    pub blocks: Vec<Cidr>,
    /// The allocation's labels.
    #[serde(default, deserialize_with = "values::or_default", skip_serializing_if = "BTreeMap::is_empty")]
    #[schemars(schema_with = "values::labels_schema")]
    pub labels: BTreeMap<String, String>,
    /// Free text, of up to 1,024 bytes.
    #[serde(default, deserialize_with = "values::or_default", skip_serializing_if = "String::is_empty")]
    pub description: String,
}

/// In draft 7, which is the one that every editor knows.
pub fn schema() -> serde_json::Value {
    SchemaSettings::draft07().into_generator().into_root_schema_for::<Document>().into()
}
