//! The allocations that record what whereabouts has granted.
//!
//! No one source is complete. An IPPool lacks what its reconciler freed wrongly, and what whereabouts granted after a
//! failed write. A pod's annotation comes only after its sandbox is up.

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    net::IpAddr,
};

use cidrd::{
    AdoptRequest, Allocation, Cidr,
    kubernetes::{CLUSTER_ID_LABEL, POD_LABEL, POD_UID_LABEL, User, WHEREABOUTS_HOST},
};

use super::{
    Settings,
    group::Group,
    network::Network,
    records::{Entry, Pod, Records},
};

/// Stands in an owner for what is not recorded, such as the Node of a pod that is gone.
pub const UNKNOWN: &str = "unknown";

#[derive(Debug, Default)]
pub struct Adoptions {
    /// Only what the server lacks.
    pub requests: Vec<AdoptRequest>,
    pub problems: Vec<String>,
}

struct Claim<'a> {
    address: IpAddr,
    entry: Entry,
    /// `None` if it is gone. One that shows other addresses counts unless it has ended: its sandbox may be new.
    pod: Option<&'a Pod>,
    /// Whether it is wrong for anyone else to have the address.
    is_in_use: bool,
}

impl<'a> Claim<'a> {
    fn new(address: IpAddr, entry: Entry, records: &'a Records) -> Self {
        let pod = records.pods.get(&entry.podref).filter(|pod| pod.node.is_some());
        let may_have_it = pod.is_some_and(|pod| pod.has(address) != Some(false));
        let is_live = pod.is_some_and(|pod| !pod.has_ended);
        Self { address, entry, pod: pod.filter(|_| is_live || may_have_it), is_in_use: is_live && may_have_it }
    }

    fn is_recorded_by(&self, held: &Allocation) -> bool {
        let users = User::all(&held.labels).filter_map(|(_, user)| Some(user?.pod_uid));
        let mut uids = users.chain(held.labels.get(POD_UID_LABEL).map(str::to_owned));
        held.owner.split('/').nth(5) == Some(&self.entry.id) || uids.any(|uid| self.pod.is_some_and(|it| it.uid == uid))
    }

    fn network<'g>(&self, group: &'g Group) -> &'g Network {
        let interfaces = self.pod.and_then(|pod| pod.interfaces.as_ref()).into_iter().flatten();
        let by_address = interfaces.clone().filter(|interface| interface.ips.contains(&self.address));
        let mut named = by_address.chain(interfaces.filter(|interface| interface.interface == self.entry.ifname));
        let in_bounds = |network: &&Network| network.ranges.iter().any(|it| it.bounds.overlaps(self.address.into()));
        let found = named.find_map(|interface| network_named(group, &self.entry.podref, &interface.name));
        found.or(group.networks.iter().find(in_bounds)).unwrap_or(&group.networks[0])
    }

    fn request(&self, group: &Group, container: &str, settings: &Settings) -> AdoptRequest {
        let node = self.pod.and_then(|pod| pod.node.as_deref()).unwrap_or_default();
        let parts = [node, WHEREABOUTS_HOST, &self.network(group).cni_name, container, &self.entry.ifname];
        let parts = parts.map(|part| if part.is_empty() { UNKNOWN.into() } else { part.replace('/', "-") });
        let mut request = request(format!("cni/{}/{}", settings.cluster_name, parts.join("/")), group, settings);
        if !self.entry.podref.is_empty() {
            request.labels.insert(POD_LABEL, &self.entry.podref);
        }
        self.pod.iter().for_each(|pod| request.labels.insert(POD_UID_LABEL, &pod.uid));
        request
    }
}

fn request(owner: String, group: &Group, settings: &Settings) -> AdoptRequest {
    let mut request = AdoptRequest::new(owner, []).space(&group.space).label(CLUSTER_ID_LABEL, &settings.cluster_id);
    (request.refuse_overlap, request.keep_held) = (true, true);
    request
}

/// Multus may leave out the pod's own namespace.
fn network_named<'g>(group: &'g Group, pod: &str, name: &str) -> Option<&'g Network> {
    let (namespace, name) = name.split_once('/').unwrap_or((pod.split('/').next()?, name));
    group.networks.iter().find(|it| it.definition.namespace == namespace && it.definition.name == name)
}

impl Adoptions {
    /// `held` is what the server has in the group's subnets.
    pub fn new(group: &Group, records: &Records, held: &[Allocation], settings: &Settings) -> Self {
        let mut adoptions = Self::default();
        let by_owner = HashMap::<_, _>::from_iter(held.iter().map(|held| (&held.owner, held)));
        let blocks = || held.iter().flat_map(|held| held.cidrs().map(move |block| (block, held)));
        let (single, wide): (HashMap<_, _>, HashMap<_, _>) = blocks().partition(|(block, _)| block.is_single_address());
        let holder_of = |address: Cidr| {
            single.get(&address).or_else(|| wide.iter().find(|(block, _)| block.contains(address)).map(|it| it.1))
        };
        let mut requests = BTreeMap::new();

        // Every pod of a network has its static addresses, so they belong to none.
        let statics = BTreeSet::from_iter(group.networks.iter().flat_map(|it| it.static_addresses.clone()));
        for &address in statics.iter().filter(|&&it| group.subnet_of(it).is_some() && holder_of(it.into()).is_none()) {
            let mut request = request(format!("whereabouts/{}/{address}", settings.cluster_name), group, settings);
            request.blocks.push(address.into());
            requests.insert(request.owner.clone(), request);
        }

        let mut first_claims = HashMap::new();
        for claim in adoptions.claims(group, records).iter().filter(|claim| !statics.contains(&claim.address)) {
            let (address, pod) = (claim.address, &claim.entry.podref);
            if let Some(other) = first_claims.get(&address) {
                if claim.is_in_use && other != pod {
                    adoptions.problems.push(format!("pods {other} and {pod} both have {address}; delete one"));
                }
                continue;
            }
            first_claims.insert(address, pod.clone());
            if let Some(held) = holder_of(address.into()) {
                if claim.is_in_use && !claim.is_recorded_by(held) {
                    let fix = "release that if it is unused, or delete the pod";
                    adoptions.problems.push(format!("pod {pod} has {address}, which {} holds; {fix}", held.owner));
                }
                continue;
            }
            let container = Some(&claim.entry.id).filter(|id| !id.is_empty()).or(claim.pod.map(|pod| &pod.uid));
            let container = container.map_or(UNKNOWN, String::as_str);
            // An owner has one address of each family, and one pod.
            for container in [container.to_owned(), format!("{container}-{address}")] {
                let mut new = claim.request(group, &container, settings);
                let earlier = by_owner.get(&new.owner);
                new.blocks.extend(earlier.into_iter().flat_map(|held| held.cidrs()));
                let mut request = requests.get(&new.owner).unwrap_or(&new).clone();
                let has_family = request.blocks.iter().any(|block| block.family() == Cidr::from(address).family());
                if !has_family && request.labels == new.labels {
                    request.blocks.push(address.into());
                    request.blocks.sort();
                    requests.insert(new.owner, request);
                    break;
                }
            }
        }
        adoptions.requests = requests.into_values().collect();
        adoptions
    }

    /// Those in use come first.
    fn claims<'a>(&mut self, group: &Group, records: &'a Records) -> Vec<Claim<'a>> {
        let (mut claims, mut elsewhere) = (Vec::new(), HashMap::new());
        for pool in &records.ip_pools {
            let is_own = pool.is_of(group);
            for (address, entry) in pool.entries() {
                match address {
                    Some(address) if group.subnet_of(address).is_none() => {}
                    Some(address) if is_own => claims.push(Claim::new(address, entry.clone(), records)),
                    Some(address) => drop(elsewhere.insert((address, &entry.podref, &entry.ifname), &pool.name)),
                    None if is_own => {
                        self.problems.push(format!("IPPool {} has no address for {:?}", pool.name, entry.podref));
                    }
                    None => {}
                }
            }
        }
        let mut listed = BTreeSet::from_iter(claims.iter().map(|claim| claim.address));
        for (path, pod) in records.pods.iter().filter(|(_, pod)| !pod.has_ended) {
            for interface in pod.interfaces.iter().flatten().filter(|it| network_named(group, path, &it.name).is_some())
            {
                for &address in interface.ips.iter().filter(|&&address| group.subnet_of(address).is_some()) {
                    // The fence would miss that IPPool.
                    if let Some(pool) =
                        elsewhere.get(&(address, path, &interface.interface)).filter(|_| listed.insert(address))
                    {
                        let fix = "give the hosts' whereabouts.conf as --defaults, or delete the pod";
                        self.problems
                            .push(format!("pod {path} has {address} from another network_name, in {pool}; {fix}"));
                    }
                    let entry = Entry { id: String::new(), podref: path.clone(), ifname: interface.interface.clone() };
                    claims.push(Claim::new(address, entry, records));
                }
            }
        }
        // These often outlive their pod, so they contest nothing.
        claims.extend(records.reservations.iter().filter_map(|it| {
            Some(Claim { is_in_use: false, ..Claim::new(it.address_in(group)?, it.entry.clone(), records) })
        }));
        claims.sort_by_key(|claim| !claim.is_in_use);
        claims
    }
}
