//! Compute Engine: an instance's first alias range, and the first /112 of its IPv6 range.

use std::{cell::RefCell, net::IpAddr};

use cidrd::{Cidr, Family};
use google_cloud_auth::credentials::{Builder, CacheableResource, Credentials};
use http::{HeaderMap, StatusCode};
use serde::Deserialize;

use super::http::{CloudHttp, DEADLINE, root_cause};
use crate::nodes::model::{flags::CloudFlags, instance::Instance};

const SCOPE: &str = "https://www.googleapis.com/auth/compute.readonly";
const IPV6_BLOCK: u8 = 112;

#[derive(Default)]
pub struct Gce {
    http: CloudHttp,
    credentials: RefCell<Option<Credentials>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Reply {
    network_interfaces: Vec<Interface>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Interface {
    name: String,
    alias_ip_ranges: Vec<AliasRange>,
    ipv6_address: String,
    ipv6_access_type: String,
    ipv6_access_configs: Vec<AccessConfig>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AliasRange {
    ip_cidr_range: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct AccessConfig {
    external_ipv6: String,
}

impl Gce {
    pub async fn describe(&self, flags: &CloudFlags, path: &str) -> Result<Instance, String> {
        let interfaces = self.get(flags, path).await?.network_interfaces;
        let primary = interfaces.iter().find(|interface| interface.name == "nic0").or(interfaces.first());
        let block = |family, what| {
            let missing = || format!("instance {path} has no {what} on its primary interface");
            primary.and_then(|interface| interface.block(family)).ok_or_else(missing)
        };
        Ok(Instance {
            ipv4_block: block(Family::Ipv4, "IPv4 alias range"),
            ipv6_block: block(Family::Ipv6, "IPv6 range"),
            addresses: Err("the agent reads no addresses from Compute Engine".into()),
        })
    }

    async fn get(&self, flags: &CloudFlags, path: &str) -> Result<Reply, String> {
        let url = format!(
            "{}/compute/v1/{path}?fields=networkInterfaces",
            flags.gce_endpoint.to_string().trim_end_matches('/')
        );
        let request = self.http.client()?.get(url).headers(self.authorization().await?);
        let (status, body) = self.http.send("Compute Engine", request).await?;
        if status.is_success() {
            return serde_json::from_str(&body).map_err(|error| format!("cannot read Compute Engine's reply: {error}"));
        }
        let error = serde_json::from_str::<serde_json::Value>(&body).unwrap_or_default()["error"].take();
        let (message, reason) = (error["message"].as_str().unwrap_or_default(), error["errors"][0]["reason"].as_str());
        let is_over_quota = matches!(reason, Some("rateLimitExceeded" | "userRateLimitExceeded" | "quotaExceeded"));
        Err(match status {
            _ if is_over_quota || status == StatusCode::TOO_MANY_REQUESTS => {
                self.http.back_off("Compute Engine's quota is used up".into())
            }
            StatusCode::UNAUTHORIZED => {
                self.credentials.take();
                self.http.back_off("Compute Engine refused the access token".into())
            }
            StatusCode::FORBIDDEN => {
                format!("the agent needs the permission compute.instances.get on {path}: {message}")
            }
            StatusCode::NOT_FOUND => format!("instance {path} does not exist yet"),
            _ if status.is_server_error() => self.http.back_off(format!("Compute Engine answered {status}")),
            _ => format!("Compute Engine answered {status}: {message}"),
        })
    }

    /// The library caches and refreshes the token. After some errors it never tries again, so it is rebuilt
    /// after any error.
    async fn authorization(&self) -> Result<HeaderMap, String> {
        let failed = |why: String| {
            self.credentials.take();
            self.http.back_off(format!("cannot get a Google access token: {why}"))
        };
        let known = self.credentials.borrow().clone();
        let credentials = known.map_or_else(|| Builder::default().with_scopes([SCOPE]).build(), Ok);
        let credentials = credentials.map_err(|error| failed(root_cause(&error)))?;
        self.credentials.replace(Some(credentials.clone()));
        match tokio::time::timeout(DEADLINE, credentials.headers(http::Extensions::new())).await {
            Ok(Ok(CacheableResource::New { data, .. })) => Ok(data),
            Ok(Ok(CacheableResource::NotModified)) => Err(failed("none was returned".into())),
            Ok(Err(error)) => Err(failed(root_cause(&error))),
            Err(elapsed) => Err(failed(elapsed.to_string())),
        }
    }
}

impl Interface {
    fn block(&self, family: Family) -> Option<Cidr> {
        let block = match family {
            Family::Ipv4 => Cidr::parse_block(&self.alias_ip_ranges.first()?.ip_cidr_range).ok(),
            Family::Ipv6 => {
                let external = self.ipv6_access_configs.iter().rev().map(|config| &config.external_ipv6);
                let mut addresses =
                    [&self.ipv6_address].into_iter().chain(external.filter(|_| self.ipv6_access_type == "EXTERNAL"));
                Cidr::around(addresses.find_map(|address| address.parse::<IpAddr>().ok())?, IPV6_BLOCK)
            }
        };
        block.filter(|block| block.family() == family)
    }
}
