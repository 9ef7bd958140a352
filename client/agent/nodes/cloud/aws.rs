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
use cidrd::wire::excerpt;
use reqwest::RequestBuilder;
use serde::Deserialize;
use tokio::sync::{OnceCell, oneshot};

use super::{
    aws_endpoint,
    aws_instance::{Ec2Instance, Page},
    http::{CloudHttp, DEADLINE, root_cause},
};
use crate::nodes::model::{flags::CloudFlags, instance::Instance};

/// How long a lookup waits for others to join it.
const GATHER: Duration = Duration::from_millis(100);
/// EC2's limit on the values of a filter.
const BATCH: usize = 200;
const MAX_PAGES: usize = 1000;
const RENEW_EARLY: Duration = Duration::from_secs(300);

type Answer = Result<Option<Ec2Instance>, String>;

#[derive(Default)]
pub struct Ec2 {
    http: CloudHttp,
    setup: OnceCell<Setup>,
    credentials: RefCell<Option<Credentials>>,
    /// The instances that are in no batch yet, each with the lookup that waits for it.
    waiting: RefCell<Vec<(String, oneshot::Sender<Answer>)>>,
}

struct Setup {
    config: SdkConfig,
    region: String,
    url: String,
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
    /// The first lookup whose wait ends sends one request for all that wait. Batches do not wait for each other.
    pub async fn describe(&self, flags: &CloudFlags, id: &str) -> Result<Instance, String> {
        self.http.client()?;
        let (sender, receiver) = oneshot::channel();
        self.waiting.borrow_mut().push((id.to_owned(), sender));
        tokio::time::sleep(GATHER).await;
        let position = self.waiting.borrow().iter().position(|(waiting, _)| waiting == id);
        if let Some(position) = position {
            let batch: Vec<_> = self.waiting.borrow_mut().extract_if(position.., |_| true).take(BATCH).collect();
            let found = self.describe_all(flags, batch.iter().map(|(id, _)| id.as_str())).await;
            for (id, sender) in batch {
                sender.send(found.as_ref().map(|found| found.get(&id).cloned()).map_err(Clone::clone)).ok();
            }
        }
        let instance = receiver.await.map_err(|error| error.to_string())??;
        Ok(instance.ok_or_else(|| format!("EC2 does not know instance {id} yet"))?.summary(&flags.node_ip_families))
    }

    /// By filter, since with `InstanceId` one unknown instance fails the whole request.
    async fn describe_all(
        &self,
        flags: &CloudFlags,
        ids: impl Iterator<Item = &str>,
    ) -> Result<HashMap<String, Ec2Instance>, String> {
        let fixed = [
            ("Action", "DescribeInstances"),
            ("Version", "2016-11-15"),
            ("MaxResults", "1000"),
            ("Filter.1.Name", "instance-id"),
        ];
        let mut form: Vec<_> = fixed.map(|(key, value)| (key.to_owned(), value.to_owned())).into();
        form.extend(ids.zip(1..).map(|(id, at)| (format!("Filter.1.Value.{at}"), id.to_owned())));
        let (mut instances, first_page) = (HashMap::new(), form.len());
        for _ in 0..MAX_PAGES {
            let page = self.page(flags, &form).await?;
            let found = page.reservation_set.item.into_iter().flat_map(|reservation| reservation.instances_set.item);
            instances.extend(found.map(|instance| (instance.instance_id.clone(), instance)));
            if page.next_token.is_empty() {
                return Ok(instances);
            }
            form.truncate(first_page);
            form.push(("NextToken".into(), page.next_token));
        }
        Err(self.http.back_off(format!("EC2's reply did not end after {MAX_PAGES} pages")))
    }

    async fn page(&self, flags: &CloudFlags, form: &[(String, String)]) -> Result<Page, String> {
        let (status, body) = self.http.send("EC2", self.signed(flags, form).await?).await?;
        if status.is_success() {
            return quick_xml::de::from_str(&body).map_err(|error| format!("cannot read EC2's reply: {error}"));
        }
        let faults = quick_xml::de::from_str::<ErrorReply>(&body).unwrap_or_default().errors.error;
        let Fault { code, message } = faults.into_iter().next().unwrap_or_default();
        // Every failure here concerns the whole account, so all lookups pause.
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
            let url = aws_endpoint::resolve(flags.aws_endpoint.as_ref(), &config, &region);
            tracing::info!(url, region, "using EC2");
            Ok::<_, String>(Setup { config, region, url })
        };
        let Setup { config, region, url } = self.setup.get_or_try_init(load).await?;
        let identity = self
            .credentials(config)
            .await
            .map_err(|why| self.http.back_off(format!("cannot get AWS credentials: {why}")))?
            .into();

        let sign_request = || -> Result<_, Box<dyn std::error::Error>> {
            let request = client.post(url).form(form).build()?;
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

    /// The SDK caches credentials only inside its service clients, which this code does not use.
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
