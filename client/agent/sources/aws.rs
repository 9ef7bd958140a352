//! EC2's DescribeInstances, batched and paged. The SDK's crate for this one call is over a million lines.

use std::{
    cell::RefCell,
    collections::HashMap,
    time::{Duration, SystemTime},
};

use aws_config::{BehaviorVersion, SdkConfig};
use aws_credential_types::{Credentials, provider::ProvideCredentials};
use aws_sigv4::{
    http_request::{SignableBody, SignableRequest, SigningSettings, sign},
    sign::v4::SigningParams,
};
use cidrd::{Cidr, wire::excerpt};
use reqwest::RequestBuilder;
use serde::Deserialize;
use tokio::sync::{Mutex, OnceCell, oneshot};

use super::{
    aws_instance::{Instance, Page},
    cloud_http::{CloudHttp, DEADLINE, root_cause},
};
use crate::{flags::CloudFlags, node::NodeAddress, problem::Problem};

/// How long a look-up waits for others to join it.
const GATHER: Duration = Duration::from_millis(100);
/// EC2's limit on the values of a filter.
const BATCH: usize = 200;
const MOST_PAGES: usize = 1000;
const RENEW_EARLY: Duration = Duration::from_secs(300);

type Answer = Result<Option<Instance>, String>;

#[derive(Default)]
pub struct Ec2 {
    http: CloudHttp,
    config: OnceCell<(SdkConfig, String)>,
    credentials: RefCell<Option<Credentials>>,
    waiting: RefCell<Vec<(String, oneshot::Sender<Answer>)>>,
    /// Held by the look-up that is asking for all that wait.
    turn: Mutex<()>,
    /// By provider ID, until the next sweep.
    addresses: RefCell<HashMap<String, Vec<NodeAddress>>>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct ErrorReply {
    errors: Errors,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Errors {
    error: Vec<Fault>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
struct Fault {
    code: String,
    message: String,
}

impl Ec2 {
    pub async fn prefix(&self, flags: &CloudFlags, provider_id: &str) -> Result<Cidr, Problem> {
        let instance = self.instance(flags, provider_id).await?;
        let missing = || {
            format!("instance {} has no delegated IPv6 prefix yet; assign one to its interface", instance.instance_id)
        };
        instance.prefix().ok_or_else(|| Problem::Cloud(missing()))
    }

    pub async fn addresses(&self, flags: &CloudFlags, provider_id: &str) -> Result<Vec<NodeAddress>, Problem> {
        if let Some(known) = self.addresses.borrow().get(provider_id) {
            return Ok(known.clone());
        }
        let instance = self.instance(flags, provider_id).await?;
        let addresses = instance.addresses(&flags.node_ip_families);
        if addresses.iter().all(|address| address.r#type != "InternalIP") {
            return Err(Problem::Cloud(format!(
                "instance {} has no address of --node-ip-families",
                instance.instance_id
            )));
        }
        self.addresses.borrow_mut().insert(provider_id.to_owned(), addresses.clone());
        Ok(addresses)
    }

    pub fn forget_addresses(&self) {
        self.addresses.take();
    }

    async fn instance(&self, flags: &CloudFlags, provider_id: &str) -> Result<Instance, Problem> {
        let malformed = || Problem::Refused(format!("providerID {:?} is not aws:///ZONE/i-ID", excerpt(provider_id)));
        let id = instance_id(provider_id).ok_or_else(malformed)?;
        self.http.client().map_err(Problem::Cloud)?;
        let (sender, receiver) = oneshot::channel();
        self.waiting.borrow_mut().push((id.to_owned(), sender));
        let _turn = self.turn.lock().await;
        while receiver.is_empty() && !self.waiting.borrow().is_empty() {
            tokio::time::sleep(GATHER).await;
            let batch: Vec<_> = self.waiting.borrow_mut().extract_if(.., |_| true).take(BATCH).collect();
            let found = self.describe(flags, batch.iter().map(|(id, _)| id.as_str())).await;
            for (id, sender) in batch {
                sender.send(found.as_ref().map(|found| found.get(&id).cloned()).map_err(Clone::clone)).ok();
            }
        }
        let instance = receiver.await.map_err(|_| Problem::Outdated)?.map_err(Problem::Cloud)?;
        instance.ok_or_else(|| Problem::Cloud(format!("EC2 does not know instance {id} yet")))
    }

    /// By filter, since with `InstanceId` one unknown instance fails the whole request.
    async fn describe(
        &self,
        flags: &CloudFlags,
        ids: impl Iterator<Item = &str>,
    ) -> Result<HashMap<String, Instance>, String> {
        let fixed = [
            ("Action", "DescribeInstances"),
            ("Version", "2016-11-15"),
            ("MaxResults", "1000"),
            ("Filter.1.Name", "instance-id"),
        ];
        let mut form: Vec<_> = fixed.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        form.extend(ids.zip(1..).map(|(id, at)| (format!("Filter.1.Value.{at}"), id.to_owned())));
        let (mut instances, first_page) = (HashMap::new(), form.len());
        for _ in 0..MOST_PAGES {
            let page = self.page(flags, &form).await?;
            let found = page.reservation_set.item.into_iter().flat_map(|reservation| reservation.instances_set.item);
            instances.extend(found.map(|instance| (instance.instance_id.clone(), instance)));
            if page.next_token.is_empty() {
                return Ok(instances);
            }
            form.truncate(first_page);
            form.push(("NextToken".into(), page.next_token));
        }
        Err(self.http.back_off(format!("EC2's reply did not end after {MOST_PAGES} pages")))
    }

    async fn page(&self, flags: &CloudFlags, form: &[(String, String)]) -> Result<Page, String> {
        let (status, body) = self.http.send("EC2", self.signed(flags, form).await?).await?;
        if status.is_success() {
            return quick_xml::de::from_str(&body).map_err(|error| format!("cannot read EC2's reply: {error}"));
        }
        let faults = quick_xml::de::from_str::<ErrorReply>(&body).unwrap_or_default().errors.error;
        let Fault { code, message } = faults.into_iter().next().unwrap_or_default();
        // Every failure here is the whole account's, so all look-ups pause.
        Err(self.http.back_off(match &*code {
            "RequestLimitExceeded" | "Throttling" => "EC2 is throttling requests".into(),
            "UnauthorizedOperation" => "the agent needs the permission ec2:DescribeInstances".into(),
            "AuthFailure" | "RequestExpired" | "ExpiredToken" => {
                self.credentials.take();
                format!("EC2 refused the credentials: {code}")
            }
            _ => format!("EC2 answered {status}: {code} {}", excerpt(&message)),
        }))
    }

    async fn signed(&self, flags: &CloudFlags, form: &[(String, String)]) -> Result<RequestBuilder, String> {
        let client = self.http.client()?;
        let load = async || {
            let config = aws_config::load_defaults(BehaviorVersion::latest()).await;
            let region = config
                .region()
                .ok_or_else(|| self.http.back_off("no AWS region is known; set AWS_REGION".into()))?
                .to_string();
            Ok::<_, String>((config, region))
        };
        let (config, region) = self.config.get_or_try_init(load).await?;
        let domain = if region.starts_with("cn-") { "amazonaws.com.cn" } else { "amazonaws.com" };
        let configured =
            flags.aws_endpoint.as_ref().map(ToString::to_string).or(config.endpoint_url().map(str::to_owned));
        let url = configured.unwrap_or_else(|| format!("https://ec2.{region}.{domain}"));
        let identity = self
            .credentials(config)
            .await
            .map_err(|why| self.http.back_off(format!("cannot get AWS credentials: {why}")))?
            .into();

        let sign_request = || -> Result<_, Box<dyn std::error::Error>> {
            let request = client.post(&url).form(form).build()?;
            let body = SignableBody::Bytes(request.body().and_then(|body| body.as_bytes()).unwrap_or_default());
            let signable = SignableRequest::new("POST", request.url().as_str(), std::iter::empty(), body)?;
            let params =
                SigningParams::builder().identity(&identity).region(region).name("ec2").time(SystemTime::now());
            let (signature, _) =
                sign(signable, &params.settings(SigningSettings::default()).build()?.into())?.into_parts();
            let request = RequestBuilder::from_parts(client.clone(), request);
            Ok(signature.headers().fold(request, |request, (name, value)| request.header(name, value)))
        };
        sign_request().map_err(|error| format!("cannot sign a request to {url}: {error}"))
    }

    /// Only the SDK's service clients cache what the provider chain gives.
    async fn credentials(&self, config: &SdkConfig) -> Result<Credentials, String> {
        let is_fresh =
            |known: &Credentials| known.expiry().is_none_or(|expiry| SystemTime::now() + RENEW_EARLY < expiry);
        if let Some(known) = self.credentials.borrow().clone().filter(is_fresh) {
            return Ok(known);
        }
        let provider = config.credentials_provider().ok_or("none are configured")?;
        let fresh = tokio::time::timeout(DEADLINE, provider.provide_credentials())
            .await
            .map_err(|elapsed| elapsed.to_string())?;
        let fresh = fresh.map_err(|error| root_cause(&error))?;
        self.credentials.replace(Some(fresh.clone()));
        Ok(fresh)
    }
}

/// From `aws:///ZONE/ID`, `aws:////ID` or a bare ID. A filter takes wildcards, so nothing but an ID may pass.
fn instance_id(provider_id: &str) -> Option<&str> {
    let id = provider_id.strip_prefix("aws://").map_or(Some(provider_id), |path| path.rsplit('/').next())?;
    let digits = id.strip_prefix("i-")?;
    ((1..=32).contains(&digits.len()) && digits.chars().all(|c| c.is_ascii_alphanumeric())).then_some(id)
}
