//! What to do about one of the plugin's allocations.

use cidrd::{
    Allocation,
    kubernetes::{
        CLUSTER_ID_LABEL, HOSTNAME_LABEL, LEAK_LABEL, Owner, POD_LABEL, POD_UID_LABEL, StableKind, User,
        WHEREABOUTS_HOST, WORKLOAD_LABEL,
    },
};

use super::view::View;

pub struct Identity {
    pub name: String,
    /// Its own, and that of the cluster which it replaces.
    pub ids: Vec<String>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Verdict {
    Keep,
    /// With why.
    Release(String),
    /// A stable address stays, and this Node's use of it ends.
    RemoveUser {
        node: String,
        why: String,
    },
    /// It seems unused, but freeing it could harm a running pod.
    Suspect(String),
    /// It depends on a workload, which is not watched.
    AskAboutWorkload,
}

/// An object that a verdict rests on. Those in a namespace are named NAMESPACE/NAME.
#[derive(Debug, PartialEq, Eq)]
pub enum Object {
    Node(String),
    Pod(String),
    StatefulSet(String),
    Vm(String),
}

impl Identity {
    /// Whether it has this cluster's name, and the ID of another.
    pub fn is_of_namesake(&self, held: &Allocation) -> bool {
        Owner::parse(&held.owner).and_then(Owner::cluster) == Some(&self.name)
            && held.labels.get(CLUSTER_ID_LABEL).is_some_and(|id| self.ids.iter().all(|own| own != id))
    }

    /// What this cluster has said of it. Where hosts of two clusters share a name, the other's word stands.
    pub fn suspicion<'a>(&self, held: &'a Allocation) -> Option<&'a str> {
        held.labels.get(LEAK_LABEL)?.strip_prefix(&self.name)?.strip_prefix(": ")
    }
}

pub fn judge(held: &Allocation, cluster: &Identity, view: &View) -> Verdict {
    let owner = Owner::parse(&held.owner);
    if owner.is_some_and(|owner| owner.cluster() != Some(&cluster.name)) || cluster.is_of_namesake(held) {
        return Verdict::Keep;
    }
    match owner {
        // The old sandbox's DEL went to whereabouts.
        Some(Owner::Attachment { host: WHEREABOUTS_HOST, .. }) if view.latest.has_successor_of(held) => {
            Verdict::Release("its pod has a new sandbox, with another address".into())
        }
        Some(Owner::Attachment { node, .. }) => of_attachment(held, node, view),
        Some(Owner::HostBlock { node, .. }) if !view.nodes.contains_key(node) => Verdict::Release(node_is_gone(node)),
        Some(Owner::HostBlock { node, host, .. }) if view.latest.hosts.get(node).is_some_and(|(_, it)| it != host) => {
            Verdict::Suspect(format!("Node {node} is another host now, but the old one may still run"))
        }
        Some(Owner::Stable { namespace, kind, name, .. }) => of_stable(held, namespace, kind, name, view),
        None if held.owner.starts_with("cni/") => of_unconfined(held, view),
        _ => Verdict::Keep,
    }
}

/// All that `judge` may look at.
pub fn objects(held: &Allocation) -> Vec<Object> {
    let mut objects = Vec::from_iter(held.labels.get(POD_LABEL).map(|pod| Object::Pod(pod.into())));
    match Owner::parse(&held.owner) {
        Some(Owner::Attachment { node, .. } | Owner::HostBlock { node, .. }) => objects.push(Object::Node(node.into())),
        Some(Owner::Stable { namespace, kind, name, .. }) => {
            for (node, user) in User::all(&held.labels) {
                objects.push(Object::Node(node.into()));
                objects.extend(user.map(|user| Object::Pod(format!("{namespace}/{}", user.pod))));
            }
            let workload = held.labels.get(WORKLOAD_LABEL).filter(|_| objects.is_empty());
            match (workload.map(|workload| format!("{namespace}/{workload}")), kind) {
                (Some(set), StableKind::Pod) => {
                    objects.extend([Object::Pod(format!("{namespace}/{name}")), Object::StatefulSet(set)])
                }
                (Some(_), StableKind::Vm) => objects.push(Object::Vm(format!("{namespace}/{name}"))),
                (None, _) => {}
            }
        }
        _ => {}
    }
    objects
}

fn node_is_gone(node: &str) -> String {
    format!("Node {node} is gone")
}

fn pod_is_gone(pod: &str) -> String {
    format!("pod {pod} is gone")
}

fn of_attachment(held: &Allocation, node: &str, view: &View) -> Verdict {
    let (pod, has_node) = (held.labels.get(POD_LABEL), view.nodes.contains_key(node));
    let Some((pod, uid)) = pod.zip(held.labels.get(POD_UID_LABEL)) else {
        let gone = pod.filter(|pod| !view.pods.contains_key(*pod)).map(pod_is_gone);
        return gone.or((!has_node).then(|| node_is_gone(node))).map_or(Verdict::Keep, without_uid);
    };
    // The kubelet runs a static pod even if it cannot create a mirror. Its UID is a hash, with no dash.
    let may_lack_mirror = !uid.contains('-') && !view.seen.contains(uid) && !view.pods.contains_key(pod);
    match () {
        () if !has_node => Verdict::Release(node_is_gone(node)),
        () if view.has_pod(pod, uid) => Verdict::Keep,
        () if may_lack_mirror => Verdict::Suspect(format!("the static pod {pod} has no mirror, but may be running")),
        () => Verdict::Release(pod_is_gone(pod)),
    }
}

fn without_uid(why: String) -> Verdict {
    Verdict::Suspect(format!("{why}, but no pod's UID is recorded"))
}

/// A plugin with its own credentials names no cluster. Only a UID that was seen here proves that a pod was ours.
fn of_unconfined(held: &Allocation, view: &View) -> Verdict {
    let Some(pod) = held.labels.get(POD_LABEL) else { return Verdict::Keep };
    let is_on_our_host =
        held.labels.get(HOSTNAME_LABEL).is_some_and(|host| view.hostnames.contains(&host.to_lowercase()));
    match held.labels.get(POD_UID_LABEL) {
        Some(uid) if view.has_pod(pod, uid) => Verdict::Keep,
        Some(uid) if view.seen.contains(uid) => Verdict::Release(pod_is_gone(pod)),
        Some(_) if is_on_our_host => Verdict::Suspect(format!("{}, but it may be another cluster's", pod_is_gone(pod))),
        None if is_on_our_host && !view.pods.contains_key(pod) => without_uid(pod_is_gone(pod)),
        _ => Verdict::Keep,
    }
}

fn of_stable(held: &Allocation, namespace: &str, kind: StableKind, name: &str, view: &View) -> Verdict {
    let mut is_used = false;
    for (node, user) in User::all(&held.labels) {
        let pod = user.map(|user| (format!("{namespace}/{}", user.pod), user.pod_uid));
        let gone = pod.filter(|(pod, uid)| !view.has_pod(pod, uid)).map(|(pod, _)| pod_is_gone(&pod));
        match gone.or((!view.nodes.contains_key(node)).then(|| node_is_gone(node))) {
            Some(why) => return Verdict::RemoveUser { node: node.into(), why },
            None => is_used = true,
        }
    }
    let path = format!("{namespace}/{name}");
    let Some(workload) = held.labels.get(WORKLOAD_LABEL).filter(|_| !is_used) else { return Verdict::Keep };
    match kind {
        StableKind::Pod if view.pods.contains_key(&path) => Verdict::Keep,
        StableKind::Pod => {
            let ordinal = name.rsplit_once('-').and_then(|(_, ordinal)| ordinal.parse().ok());
            match view.ordinals.get(&format!("{namespace}/{workload}")) {
                None => Verdict::AskAboutWorkload,
                Some(ordinals) if ordinal.is_some_and(|ordinal| ordinals.contains(&ordinal)) => Verdict::Keep,
                Some(_) => Verdict::Release(format!("no StatefulSet wants a pod {path}")),
            }
        }
        StableKind::Vm if view.launchers_of(&path).next().is_some() => Verdict::Keep,
        StableKind::Vm => match view.vms.get(&path) {
            None => Verdict::AskAboutWorkload,
            Some(true) => Verdict::Keep,
            Some(false) => Verdict::Release(format!("VM {path} is gone")),
        },
    }
}
