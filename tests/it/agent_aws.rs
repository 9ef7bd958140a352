//! Blocks and addresses from EC2, through moto. A shim in front adds what moto lacks: prefixes, throttling and small pages.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use crate::support::{Process, Server, becomes, cluster::Cluster, own_loopback, proxy::Proxy, stub, words};

#[derive(Default)]
struct Shim {
    /// By interface.
    prefixes: HashMap<String, Vec<String>>,
    faults: Vec<&'static str>,
    requests: Vec<String>,
}

/// A request that asks for this instance gets no answer.
const HANGING: &str = "i-0000000000000dead";

struct Aws {
    moto: kube::Client,
    address: String,
    shim: Arc<Mutex<Shim>>,
    _process: Process,
}

fn element(xml: &str, name: &str) -> String {
    xml.split_once(&format!("<{name}>"))
        .unwrap_or_else(|| panic!("no {name} in {xml}"))
        .1
        .split('<')
        .next()
        .unwrap()
        .to_owned()
}

async fn call(moto: &kube::Client, form: String) -> kube::Result<String> {
    let request = http::Request::post("/").header("content-type", "application/x-www-form-urlencoded");
    let request = request
        .header("authorization", "AWS4-HMAC-SHA256 Credential=test/20260101/us-east-1/ec2/aws4_request, Signature=x");
    moto.request_text(request.body(form.into_bytes()).unwrap()).await
}

impl Aws {
    async fn start() -> Self {
        let host = own_loopback();
        let _process = Process::spawn(&mut words("moto_server", &format!("--host {host} --port 15000")));
        let moto = kube::Client::try_from(kube::Config::new(format!("http://{host}:15000").parse().unwrap())).unwrap();
        becomes(true, async || call(&moto, "Action=DescribeVpcs&Version=2016-11-15".into()).await.is_ok()).await;
        let shim = Arc::<Mutex<Shim>>::default();
        let (shared, client) = (shim.clone(), moto.clone());
        let address = stub::serve(move |request| Self::answer(shared.clone(), client.clone(), request)).await;
        Self { moto, address, shim, _process }
    }

    async fn answer(shim: Arc<Mutex<Shim>>, moto: kube::Client, request: http::Request<String>) -> (u16, String) {
        assert!(request.headers()["authorization"].to_str().unwrap().contains("/us-east-1/ec2/aws4_request"));
        shim.lock().unwrap().requests.push(request.body().clone());
        if request.body().contains(HANGING) {
            std::future::pending::<()>().await;
        }
        if let Some(code) = shim.lock().unwrap().faults.pop() {
            return (
                503,
                format!(
                    "<Response><Errors><Error><Code>{code}</Code><Message>no</Message></Error></Errors></Response>"
                ),
            );
        }
        let mut reply = call(&moto, request.body().replace("MaxResults=1000", "MaxResults=5")).await.unwrap();
        for (interface, prefixes) in &shim.lock().unwrap().prefixes {
            let id = format!("<networkInterfaceId>{interface}</networkInterfaceId>");
            let items: String =
                prefixes.iter().map(|prefix| format!("<item><ipv6Prefix>{prefix}</ipv6Prefix></item>")).collect();
            reply = reply.replace(&id, &format!("{id}<ipv6PrefixSet>{items}</ipv6PrefixSet>"));
        }
        (200, reply)
    }

    async fn ec2(&self, action: &str) -> String {
        call(&self.moto, format!("Version=2016-11-15&Action={action}")).await.unwrap()
    }

    /// The Node of a new instance, and EC2's description of it.
    async fn launch(&self, options: &str) -> (Value, String) {
        let reply = self.ec2(&format!("RunInstances&ImageId=ami-12c6146b&MinCount=1&MaxCount=1{options}")).await;
        (json!({"spec": {"providerID": format!("aws:///us-east-1a/{}", element(&reply, "instanceId"))}}), reply)
    }

    fn delegate(&self, instance: &str, prefixes: &[&str]) {
        self.shim
            .lock()
            .unwrap()
            .prefixes
            .insert(element(instance, "networkInterfaceId"), cidrd::wire::strings(prefixes));
    }

    fn agent(&self, cluster: &Cluster, kubeconfig: &std::path::Path, server: &Server, flags: &str) -> Process {
        let flags = format!("{flags} --aws-endpoint http://{}", self.address);
        Process::spawn(agent_command(cluster, server, &flags).env("KUBECONFIG", kubeconfig))
    }
}

fn agent_command(cluster: &Cluster, server: &Server, flags: &str) -> std::process::Command {
    let mut command = cluster.agent_command(server, flags);
    command.envs([("AWS_ACCESS_KEY_ID", "test"), ("AWS_SECRET_ACCESS_KEY", "test"), ("AWS_REGION", "us-east-1")]);
    command.env("AWS_EC2_METADATA_DISABLED", "true").env("HOME", cluster.folder.path());
    command
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs moto, etcd and kube-apiserver; run tests/run"]
async fn prefixes_are_looked_up_in_paged_batches_through_throttling() {
    let (cluster, server, aws) = tokio::join!(Cluster::start(), Server::start(""), Aws::start());
    for at in 1..=12 {
        let (node, instance) = aws.launch("").await;
        aws.delegate(&instance, &[&format!("2001:db8:{at}:0:2::/80"), &format!("2001:db8:{at}:0:1::/80")]);
        cluster.create(&format!("vm-{at}"), node).await;
    }
    let (node, late) = aws.launch("").await;
    cluster.create("late", node).await;
    cluster.create("unknown", json!({"spec": {"providerID": "aws:////i-0123456789abcdef0"}})).await;
    cluster.create("wild", json!({"spec": {"providerID": "aws:///us-east-1a/i-*"}})).await;
    aws.shim.lock().unwrap().faults = vec!["RequestExpired", "UnauthorizedOperation", "RequestLimitExceeded"];

    let mut agent = aws.agent(&cluster, &cluster.kubeconfig, &server, "--ipv6-source aws");
    for at in 1..=12 {
        assert_eq!(cluster.served(&format!("vm-{at}")).await, format!("2001:db8:{at}:0:1::/80"));
    }
    for cause in
        ["throttling requests; backing off", "ec2:DescribeInstances", "RequestExpired", "no delegated IPv6 prefix yet"]
    {
        cluster.warns("late", "CIDRNotAvailable", &[cause]).await;
    }
    cluster.warns("unknown", "CIDRNotAvailable", &["does not know instance"]).await;
    cluster.warns("wild", "CIDRAssignmentFailed", &["aws:///ZONE/i-ID"]).await;
    let requests = aws.shim.lock().unwrap().requests.clone();
    assert!(
        requests.iter().any(|form| form.contains("Filter.1.Value.13=") && form.contains("NextToken")),
        "{requests:?}"
    );
    agent.terminate().await;

    // Each Node's provider decides, and one with none is as on Talos.
    aws.delegate(&late, &["2001:db8:aa::/80"]);
    let _agent = aws.agent(
        &cluster,
        &cluster.kubeconfig,
        &server,
        "--cidr-allocator-type CloudAllocator --cluster-cidr 10.0.0.0/16,fd00::/48",
    );
    assert_eq!(cluster.served("late").await, "10.0.0.0/24,2001:db8:aa::/80");
    cluster
        .create("metal", json!({"metadata": {"annotations": {"cidrd.io/host-prefixes": "2001:db8:bb::1/64"}}}))
        .await;
    assert_eq!(cluster.served("metal").await, "10.0.1.0/24,2001:db8:bb:0:1::/80");
    server.ctl("check").ok();
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs moto, etcd and kube-apiserver; run tests/run"]
async fn node_addresses_are_in_device_order_and_written_once() {
    let (cluster, server, aws) = tokio::join!(Cluster::start(), Server::start(""), Aws::start());
    let subnet =
        element(&aws.ec2("DescribeSubnets&Filter.1.Name=cidr-block&Filter.1.Value.1=172.31.0.0/20").await, "subnetId");
    let (mut node, instance) = aws.launch(&format!("&SubnetId={subnet}&PrivateIpAddress=172.31.0.10")).await;
    for (device, host) in [(2, 30), (1, 20)] {
        let created =
            aws.ec2(&format!("CreateNetworkInterface&SubnetId={subnet}&PrivateIpAddress=172.31.0.{host}")).await;
        let interface = format!("NetworkInterfaceId={}", element(&created, "networkInterfaceId"));
        aws.ec2(&format!("AssignPrivateIpAddresses&{interface}&PrivateIpAddress.1=172.31.0.{}", host + 1)).await;
        aws.ec2(&format!(
            "AssignIpv6Addresses&{interface}&Ipv6Addresses.1=fd00::{host}&Ipv6Addresses.2=fd00::{}",
            host + 1
        ))
        .await;
        aws.ec2(&format!(
            "AttachNetworkInterface&{interface}&InstanceId={}&DeviceIndex={device}",
            element(&instance, "instanceId")
        ))
        .await;
    }
    node["status"] = json!({"addresses": [{"type": "Hostname", "address": "stale"}]});
    cluster.create("a", node).await;
    let addresses = async || {
        let addresses = cluster.nodes().get("a").await.unwrap().status.unwrap().addresses.unwrap();
        addresses
            .iter()
            .map(|it| format!("{} {}", it.type_, it.address).replace("InternalIP ", ""))
            .collect::<Vec<_>>()
            .join(", ")
    };
    let (ipv4, ipv6) = ("172.31.0.10, 172.31.0.20, 172.31.0.21, 172.31.0.30, 172.31.0.31", "fd00::20, fd00::30");
    let [external, private, public] = ["ipAddress", "privateDnsName", "dnsName"].map(|name| element(&instance, name));
    let names = format!("InternalDNS {private}, Hostname {private}, ExternalDNS {public}");
    let proxy = Proxy::start(&cluster).await;
    for (writes, (families, expected)) in (1..).zip([
        ("", format!("{ipv4}, {ipv6}, ExternalIP {external}, {names}")),
        ("--node-ip-families ipv6,ipv4", format!("{ipv6}, {ipv4}, ExternalIP {external}, {names}")),
        ("--node-ip-families ipv6", format!("{ipv6}, {names}")),
    ]) {
        let flags = format!("--cluster-cidr 10.0.0.0/16 --aws-node-addresses --sweep-interval 200ms {families}");
        let _agent = aws.agent(&cluster, &proxy.kubeconfig, &server, &flags);
        becomes(expected, addresses).await;
        let seen = aws.shim.lock().unwrap().requests.len();
        becomes(true, async || aws.shim.lock().unwrap().requests.len() > seen + 3).await;
        assert_eq!(proxy.count("PATCH /api/v1/nodes/a/status"), writes);
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs moto, etcd and kube-apiserver; run tests/run"]
async fn the_sdks_endpoint_for_ec2_is_used_and_a_hanging_request_delays_no_later_one() {
    let (cluster, server, aws) = tokio::join!(Cluster::start(), Server::start(""), Aws::start());
    let url = format!("http://{}", aws.address);
    let for_all_services = format!("http://{}", stub::serve(async |_| (500, String::new())).await);
    let file = cluster.folder.path().join("aws-config");
    let profile = format!("[default]\nendpoint_url = {for_all_services}\nservices = own\n");
    std::fs::write(&file, format!("{profile}[services own]\nec2 =\n  endpoint_url = {url}\n")).unwrap();
    cluster.create("hanging", json!({"spec": {"providerID": format!("aws:////{HANGING}")}})).await;
    let by_variable = [("AWS_ENDPOINT_URL_EC2", &*url), ("AWS_ENDPOINT_URL", &for_all_services)];
    let by_profile = [("AWS_CONFIG_FILE", file.to_str().unwrap()), ("AWS_PROFILE", "default")];
    for (at, variables) in (1..).zip([by_variable, by_profile]) {
        let (node, instance) = aws.launch("").await;
        aws.delegate(&instance, &[&format!("2001:db8:{at}::/80")]);
        aws.shim.lock().unwrap().requests.clear();
        let mut command = agent_command(&cluster, &server, "--ipv6-source aws");
        let agent = Process::spawn(command.envs(variables));
        becomes(false, async || aws.shim.lock().unwrap().requests.is_empty()).await;
        cluster.create(&format!("vm-{at}"), node).await;
        assert_eq!(cluster.served(&format!("vm-{at}")).await, format!("2001:db8:{at}::/80"));
        assert!(!agent.log().contains("did not answer"), "it was served only after the other request timed out");
    }
}
