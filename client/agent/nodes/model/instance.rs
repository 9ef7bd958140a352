//! A Node's virtual machine: how to name it to its cloud, and what the cloud says of it.

use cidrd::{Cidr, Family, wire::excerpt};

use super::node::NodeAddress;

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub enum InstanceId {
    /// `projects/PROJECT/zones/ZONE/instances/NAME`
    Gce(String),
    /// `i-ID`
    Aws(String),
}

/// Each field is the value, or a message that says why the instance has none.
#[derive(Debug, Clone)]
pub struct Instance {
    pub ipv4_block: Result<Cidr, String>,
    pub ipv6_block: Result<Cidr, String>,
    pub addresses: Result<Vec<NodeAddress>, String>,
}

/// What a cloud said of an instance, or why it could not.
#[derive(Debug, Clone)]
pub struct Answer {
    pub id: InstanceId,
    pub instance: Result<Instance, String>,
}

impl Instance {
    pub fn block(&self, family: Family) -> Result<Cidr, String> {
        match family {
            Family::Ipv4 => self.ipv4_block.clone(),
            Family::Ipv6 => self.ipv6_block.clone(),
        }
    }
}

impl InstanceId {
    pub fn on_gce(provider_id: &str) -> Result<Self, String> {
        let malformed = || format!("providerID {:?} is not gce://PROJECT/ZONE/NAME", excerpt(provider_id));
        gce_path(provider_id).map(Self::Gce).ok_or_else(malformed)
    }

    pub fn on_aws(provider_id: &str) -> Result<Self, String> {
        let malformed = || format!("providerID {:?} is not aws:///ZONE/i-ID", excerpt(provider_id));
        aws_id(provider_id).map(|id| Self::Aws(id.to_owned())).ok_or_else(malformed)
    }
}

/// A Node writes its own provider ID, so nothing in it may change the meaning of the URL.
fn gce_path(provider_id: &str) -> Option<String> {
    let [project, zone, name] = provider_id.strip_prefix("gce://")?.split('/').collect::<Vec<_>>().try_into().ok()?;
    // A Node may be named by its instance's DNS name.
    let name = name.split('.').next()?;
    let is_plain = |part: &str| {
        part.starts_with(char::is_alphanumeric) && part.chars().all(|c| c.is_ascii_alphanumeric() || "-.:".contains(c))
    };
    [project, zone, name].into_iter().all(is_plain).then(|| format!("projects/{project}/zones/{zone}/instances/{name}"))
}

/// From `aws:///ZONE/ID`, `aws:////ID` or a bare ID. A filter takes wildcards, so nothing but an ID may pass.
fn aws_id(provider_id: &str) -> Option<&str> {
    let id = provider_id.strip_prefix("aws://").map_or(Some(provider_id), |path| path.rsplit('/').next())?;
    let digits = id.strip_prefix("i-")?;
    ((1..=32).contains(&digits.len()) && digits.chars().all(|c| c.is_ascii_alphanumeric())).then_some(id)
}
