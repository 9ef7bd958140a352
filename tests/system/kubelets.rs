//! The chart on three real kubelets, with default flags. The truth here is what the pods' interfaces have.
//!
//! node1 and node2 share a subnet, and node3 serves pods from its Node's block.

use std::{
    collections::{BTreeMap, BTreeSet},
    thread::sleep,
    time::{Duration, Instant},
};

use fastrand::Rng;
use serde_json::{Value, json};

use crate::{
    oracle::{Held, Prefix},
    support::{
        Ran,
        nodes::{CLUSTER, Nodes},
        run,
    },
};

const NODES: [&str; 3] = ["node1", "node2", "node3"];
const CTL: &str = "kubectl -n kube-system exec cidrd-0 -- cidrctl";
const VALUES: &str = "-n kube-system --wait --set 'clusterCIDR={10.32.0.0/12,fd00:10::/48}',server.nodeName=node1";
/// Longer than the pods controller takes with its default wait.
const PATIENCE: Duration = Duration::from_mins(8);

/// A Node, a sandbox's namespace, and one of its addresses.
type Interface = (&'static str, String, Prefix);

struct Cluster {
    nodes: Nodes,
    random: Rng,
    /// Every one that was seen.
    sandboxes: BTreeSet<String>,
    comparisons: u32,
}

fn wait_until(mut problem: impl FnMut() -> Option<String>) {
    let started = Instant::now();
    while let Some(problem) = problem() {
        assert!(started.elapsed() < PATIENCE, "{problem}");
        sleep(Duration::from_secs(2));
    }
}

impl Cluster {
    fn start() -> Self {
        let random = Rng::with_seed(crate::setting("CIDRD_FAULT_SEED", 1));
        Self { nodes: Nodes::start_many(NODES.len(), ""), random, sandboxes: BTreeSet::new(), comparisons: 0 }
    }

    fn control(&self, verb: &str, argument: &str) {
        run(&mut self.nodes.command(&format!("tests/cluster {verb} {CLUSTER} {argument}")), "").ok();
    }

    fn try_on(&self, node: &str, script: &str) -> Ran {
        run(self.nodes.command(&format!("tests/cluster run {CLUSTER} {node} bash -ec")).arg(script), "")
    }

    #[track_caller]
    fn admin(&self, script: &str) -> String {
        self.try_on(NODES[0], script).ok()
    }

    /// `ipam` gives each Node's section, from the Node and whether it uses its own block.
    fn start_pods(&self, ipam: impl Fn(&str, bool) -> Value) {
        self.admin(&format!("{CTL} pool create lan 192.168.8.0/27 fd00:8::/123 --kind addresses"));
        for node in NODES {
            let mut plugin = match node {
                "node3" => json!({"type": "bridge", "isDefaultGateway": true, "ipam": ipam(node, true)}),
                _ => json!({"type": "macvlan", "master": "eth0", "ipam": ipam(node, false)}),
            };
            plugin["ipam"]["type"] = "cidrd-cni".into();
            let network = json!({"cniVersion": "1.0.0", "name": "net", "plugins": [plugin]});
            self.try_on(node, &format!("echo '{network}' >/etc/cni/net.d/10-net.conflist")).ok();
        }
        self.admin("kubectl wait nodes --all --for condition=Ready --timeout 5m");
        for (kind, name, replicas) in [("Deployment", "web", 6), ("StatefulSet", "db", 3)] {
            let (labels, container) = (json!({"app": name}), json!({"name": name, "image": "localhost/busybox:1"}));
            let template = json!({"metadata": {"labels": labels}, "spec": {"terminationGracePeriodSeconds": 1, "containers": [container]}});
            let spec = json!({"replicas": replicas, "selector": {"matchLabels": labels}, "template": template});
            let workload = json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec});
            self.admin(&format!("echo '{workload}' | kubectl create -f -"));
        }
    }

    fn interfaces(&mut self) -> BTreeSet<Interface> {
        let script = "for path in /run/netns/cni-*; do
            nsenter --net=$path ip -oneline address show scope global 2>/dev/null | awk -v path=$path '{print path, $4}'; done";
        let mut all = BTreeSet::new();
        for node in NODES {
            for line in self.try_on(node, script).ok().lines() {
                let (sandbox, address) = line.split_once(' ').unwrap();
                self.sandboxes.insert(sandbox.into());
                all.insert((node, sandbox.into(), Prefix::of(address.split('/').next().unwrap())));
            }
        }
        all
    }

    /// The Nodes are not read at one moment, so only what two readings in a row show counts.
    fn check_no_address_is_on_two_interfaces(&mut self) {
        let twice = |all: &BTreeSet<Interface>| all.iter().map(|it| it.2).collect::<BTreeSet<_>>().len() < all.len();
        let first = self.interfaces();
        let both = if twice(&first) { &first & &self.interfaces() } else { first };
        assert!(
            !twice(&both),
            "{:?}",
            Vec::from_iter(both.iter().map(|(node, sandbox, it)| format!("{node} {sandbox} {it}")))
        );
    }

    /// Deletes a pod, which its controller then replaces.
    fn churn(&mut self) {
        let pods = self.try_on(NODES[0], "kubectl get pods -o name").stdout;
        if let Some(pod) = self.random.choice(Vec::from_iter(pods.lines())) {
            self.try_on(NODES[0], &format!("kubectl delete {pod} --wait=false"));
        }
        sleep(Duration::from_secs(4));
        self.check_no_address_is_on_two_interfaces();
    }

    /// Waits until all nine pods run, and the record has exactly their addresses, each for its own Node.
    fn compare(&mut self) {
        wait_until(|| {
            let (interfaces, listed) = (self.interfaces(), self.try_on(NODES[0], &format!("{CTL} list -o json")));
            if interfaces.len() != 2 * 9 || listed.code != Some(0) {
                return Some(format!("{} addresses are on interfaces. {}", interfaces.len(), listed.stderr));
            }
            let record = Held::all_in(&listed.stdout);
            let is_for = |held: &Held, (node, _, address): &Interface| {
                let labels = &held.labels;
                let is_of_node = labels["cidrd.io/hostname"] == *node || !labels[format!("{node}/used-by")].is_null();
                (is_of_node || held.owner == format!("node/kubernetes/{node}"))
                    && held.blocks.iter().any(|it| it.overlaps(*address))
            };
            // A StatefulSet's pod keeps its address while it runs on node3.
            let is_kept =
                |held: &Held| held.owner.starts_with("cni-stable/") && !held.labels.to_string().contains("used-by");
            let may_be_idle = |held: &Held| held.owner.starts_with("node/") || is_kept(held);
            let lost = interfaces.iter().find(|it| !record.iter().any(|held| is_for(held, it)));
            let is_steady = |lost: &&Interface| {
                sleep(Duration::from_secs(3));
                self.interfaces().contains(*lost)
            };
            if let Some((node, sandbox, address)) = lost.filter(is_steady) {
                panic!("the record lacks {address} of {sandbox} on {node}: {}", listed.stdout);
            }
            let unused = record.iter().find(|held| !may_be_idle(held) && !interfaces.iter().any(|it| is_for(held, it)));
            unused.map(|held| format!("nothing uses {}", held.owner)).or(lost.map(|_| "a pod has just stopped".into()))
        });
        self.comparisons += 1;
    }

    /// Pods go on being replaced meanwhile.
    fn upgrade(&mut self, tag: &str) {
        let line =
            format!("helm upgrade cidrd deploy/helm/cidrd -n kube-system --wait --reuse-values --set image.tag={tag}");
        let mut helm = self.nodes.command(&format!("tests/cluster run {CLUSTER} node1 {line}"));
        let helm = std::thread::spawn(move || run(&mut helm, "").ok());
        while !helm.is_finished() {
            self.churn();
        }
        helm.join().unwrap();
        self.admin("kubectl -n kube-system rollout status daemonset/cidrd-cni --timeout 5m");
        let images = self.admin("kubectl -n kube-system get pods -o jsonpath='{.items[*].spec.containers[*].image}'");
        assert!(images.split(' ').all(|image| image.ends_with(&format!(":{tag}"))), "{images}");
    }

    /// Of node1's programs, which include the server: memory and disk in KiB, and descriptors.
    fn usage(&self) -> BTreeMap<String, u64> {
        let script = r#"for pid in $(pgrep -f '^cidrd( |-agent --|-cni daemon)'); do
              name=$(</proc/$pid/comm)
              awk -v name=$name '/^RssAnon/ {print name "-memory", $2}' /proc/$pid/status
              echo $name-descriptors $(ls /proc/$pid/fd | wc -l)
            done
            du -sk /var/lib/cidrd /var/lib/cni/cidrd | awk '{print $2, $1}'"#;
        let printed = self.admin(script);
        let entry = |line: &str| line.split_once(' ').map(|(name, amount)| (name.to_owned(), amount.parse().unwrap()));
        printed.lines().filter_map(entry).collect()
    }
}

/// A Node crashes or the chart is upgraded every two minutes. node1's programs are left to run for the second half,
/// so that anything that grows can show.
pub fn soak(time: Duration) {
    let mut cluster = Cluster::start();
    cluster.admin(&format!("helm install cidrd deploy/helm/cidrd {VALUES} --set 'cni.auto=true,cni.pools={{lan}}'"));
    cluster.start_pods(|_, in_block| {
        if in_block { json!({"pool": "kubernetes-pods"}) } else { json!({"pool": "lan", "stable": true}) }
    });
    cluster.compare();
    let (started, mut events, mut samples) = (Instant::now(), BTreeMap::<_, u32>::new(), Vec::new());
    for round in 0.. {
        let is_first_half = started.elapsed() < time / 2;
        let event =
            if is_first_half { ["node2", "upgrade", "node3", "node1"][round % 4] } else { NODES[1 + round % 2] };
        if event == "upgrade" {
            let image = concat!("localhost/cidrd:", env!("CARGO_PKG_VERSION"));
            for node in NODES {
                cluster.try_on(node, &format!("ctr -n k8s.io images tag {image} localhost/cidrd:r{round}")).ok();
            }
            cluster.upgrade(&format!("r{round}"));
        } else {
            cluster.control("kill", event);
            cluster.control("boot", event);
        }
        *events.entry(event).or_default() += 1;
        let until = Instant::now() + Duration::from_mins(2).min(time / 10);
        while Instant::now() < until {
            cluster.churn();
        }
        cluster.compare();
        let usage = cluster.usage();
        println!("{:.0?}, after {event}: {usage:?}", started.elapsed());
        samples.extend((!is_first_half).then_some(usage));
        if started.elapsed() >= time && samples.len() > 1 {
            break;
        }
    }
    println!(
        "{} sandboxes, {} comparisons, crashes and upgrades: {events:?}",
        cluster.sandboxes.len(),
        cluster.comparisons
    );
    let (first, last) = (&samples[0], &samples[samples.len() - 1]);
    assert_eq!(first.len(), 8, "{first:?}");
    for (name, &before) in first {
        let slack = if name.ends_with("descriptors") { 4 } else { 2048 };
        assert!(last[name] <= before + before / 4 + slack, "{name} grew from {before} to {}", last[name]);
    }
}

/// `release` is the folder that `tests/upgrade` has built. The hosts have credentials of their own, as any release allows.
pub fn upgrade(release: &str) {
    let mut cluster = Cluster::start();
    cluster.control("load", &format!("{release}/image.tar"));
    let (files, token) = (crate::support::pki::Authority::new(), "the-long-token-of-the-hosts");
    let (certificate, key) = files.issue("cidrd");
    let access = files.write("access.yaml", &format!("callers: [{{name: hosts, role: allocator, token: {token}}}]"));
    let (authority, token) = (files.path("ca.crt"), files.write("token", token));
    cluster.admin(&format!(
        "kubectl -n kube-system create secret generic cidrd-tls --from-file tls.crt={certificate},tls.key={key},ca.crt={authority}
         kubectl -n kube-system create secret generic cidrd-access --from-file {access}
         helm install cidrd {release}/source/deploy/helm/cidrd {VALUES},image.tag=release,remote.enabled=true,cni.enabled=true"
    ));
    cluster.start_pods(|node, in_block| {
        let mut ipam = json!({"server": "https://172.30.0.1:7431", "serverName": "cidrd", "caFile": authority, "tokenFile": token, "pool": "lan"});
        if in_block {
            (ipam["pool"], ipam["mode"]) = ("kubernetes-pods".into(), "node-block".into());
            ipam["blockOwner"] = format!("node/kubernetes/{node}").into();
        }
        ipam
    });
    (0..10).for_each(|_| cluster.churn());
    cluster.compare();

    // Each line changes if its pod is disturbed, and goes if the pod is deleted.
    let pods = |cluster: &Cluster| {
        let fields = "{.metadata.uid} {.status.podIPs} {.status.containerStatuses[*].state}";
        cluster.admin("kubectl wait pods --all --for condition=Ready --timeout 2m || true");
        let listed =
            cluster.admin(&format!("kubectl get pods -o jsonpath='{{range .items[*]}}{fields}{{\"\\n\"}}{{end}}'"));
        BTreeMap::from_iter(
            listed.lines().filter_map(|line| line.split_once(' ')).map(|(uid, rest)| (uid.to_owned(), rest.to_owned())),
        )
    };
    let before = pods(&cluster);
    cluster.upgrade(env!("CARGO_PKG_VERSION"));
    cluster.compare();
    let after = pods(&cluster);
    let survivors = Vec::from_iter(before.keys().filter(|uid| after.contains_key(*uid)));
    assert!(!survivors.is_empty() && survivors.iter().all(|&uid| before[uid] == after[uid]), "{before:#?}\n{after:#?}");
    (0..20).for_each(|_| cluster.churn());
    cluster.compare();
    println!("{} sandboxes; {} pods ran through the upgrade", cluster.sandboxes.len(), survivors.len());
}
