//! What is known of the cluster: the metadata of its Nodes and pods, and the workloads that were asked about.

use std::{
    collections::{BTreeSet, HashMap, HashSet},
    ops::Range,
};

use kube::api::ObjectMeta;

use super::latest::Latest;

const MIRROR_ANNOTATION: &str = "kubernetes.io/config.mirror";
const HOSTNAME_LABEL: &str = "kubernetes.io/hostname";
const OS_LABEL: &str = "kubernetes.io/os";

#[derive(Default)]
pub struct View {
    /// By name, with whether it can run the plugin's daemon.
    pub nodes: HashMap<String, bool>,
    /// Of every Node that was ever seen.
    pub hostnames: HashSet<String>,
    /// The UID that the runtime knows, by NAMESPACE/NAME.
    pub pods: HashMap<String, String>,
    /// The NAMESPACE/NAME of a VM, and that of one of its pods.
    pub launchers: BTreeSet<(String, String)>,
    /// The UIDs of pods that have an allocation, and were seen in this cluster.
    pub seen: HashSet<String>,
    pub latest: Latest,
    /// By NAMESPACE/NAME. It is empty for one that is gone, and absent if it was not asked about.
    pub ordinals: HashMap<String, Range<i64>>,
    /// Likewise, whether a VM or its instance exists.
    pub vms: HashMap<String, bool>,
}

fn path(object: &ObjectMeta, name: &str) -> String {
    format!("{}/{name}", object.namespace.as_deref().unwrap_or_default())
}

fn name(object: &ObjectMeta) -> &str {
    object.name.as_deref().unwrap_or_default()
}

fn launcher(pod: &ObjectMeta) -> Option<(String, String)> {
    let instance = pod.owner_references.iter().flatten().find(|owner| owner.kind == "VirtualMachineInstance")?;
    Some((path(pod, &instance.name), path(pod, name(pod))))
}

impl View {
    pub fn add_node(&mut self, node: &ObjectMeta) {
        let label = |key| node.labels.as_ref()?.get(key).map(String::as_str);
        self.hostnames.extend(label(HOSTNAME_LABEL).into_iter().chain([name(node)]).map(str::to_lowercase));
        self.nodes.insert(name(node).into(), label(OS_LABEL).is_none_or(|os| os == "linux"));
    }

    pub fn remove_node(&mut self, node: &ObjectMeta) {
        self.nodes.remove(name(node));
    }

    /// A static pod runs under a UID of the kubelet's making, which its mirror has in an annotation.
    pub fn add_pod(&mut self, pod: &ObjectMeta) {
        let mirrored = pod.annotations.as_ref().and_then(|annotations| annotations.get(MIRROR_ANNOTATION));
        self.pods.insert(path(pod, name(pod)), mirrored.or(pod.uid.as_ref()).cloned().unwrap_or_default());
        self.launchers.extend(launcher(pod));
    }

    pub fn remove_pod(&mut self, pod: &ObjectMeta) {
        self.pods.remove(&path(pod, name(pod)));
        launcher(pod).map(|launcher| self.launchers.remove(&launcher));
    }

    pub fn has_pod(&self, path: &str, uid: &str) -> bool {
        self.pods.get(path).is_some_and(|own| own == uid)
    }

    pub fn launchers_of<'a>(&'a self, vm: &'a str) -> impl Iterator<Item = &'a (String, String)> {
        self.launchers.range((vm.to_owned(), String::new())..).take_while(move |(own, _)| own == vm)
    }
}
