//! Each row sets a scene, and gives the calls of one pass over Node `a`, how it ends, and its events.

use cidrd::{Cidr, Labels, Reason, wire::listed};

use super::world::{CLUSTER_ID, World, refusal};
use crate::nodes::{
    decide::{
        action::{Action, CallError},
        pass::{Goal, Pass},
        problem::{Problem, Remedy},
        reconcile::{Decision, decide_and_claim},
        sweep, warnings,
    },
    model::{node::Node, settings::Settings, state::State},
};

const POOL: &str = "--cluster-cidr 10.0.0.0/16";
const A: &str = "node/kubernetes/a";

struct Scene {
    world: World,
    state: State,
    /// The first call whose description starts so fails. If the flag is set, it takes effect all the same.
    fault: Option<(&'static str, bool)>,
}

fn cidrs(text: &str) -> Vec<Cidr> {
    text.split_terminator(',').map(|block| block.parse().unwrap()).collect()
}

fn scene(flags: &str) -> Scene {
    let mut scene =
        Scene { world: World::default(), state: State::new(Settings::parse(flags), CLUSTER_ID.into()), fault: None };
    let pool =
        cidrd::Pool::new(cidrd::PoolSpec::new("pods", cidrs("10.0.0.0/16,fd00::/48")), scene.world.next_revision());
    scene.world.pools.insert("pods".into(), pool);
    scene.world.fill_cache(&mut scene.state);
    scene
}

impl Scene {
    /// A Node that the agent knows. Its UID is its name.
    fn node(self, name: &str, blocks: &str) -> Self {
        self.change(name, |node| node.blocks = cidrs(blocks))
    }

    fn change(mut self, name: &str, change: impl FnOnce(&mut Node)) -> Self {
        let new = Node { name: name.into(), uid: name.into(), ..Node::default() };
        let node = self.world.nodes.entry(name.into()).or_insert(new);
        change(node);
        self.state.nodes.update(node.clone());
        self
    }

    fn annotated(self, key: &str, value: &str) -> Self {
        self.change("a", |node| node.annotations.insert(format!("cidrd.io/{key}"), value))
    }

    /// An allocation that the agent knows. An empty UID or cluster ID is none.
    fn held(mut self, owner: &str, blocks: &str, uid: &str, cluster: &str) -> Self {
        let labels = Labels::from_iter((!cluster.is_empty()).then_some(("cidrd.io/cluster-id", cluster)));
        self.world.put(owner, &cidrs(blocks), (!uid.is_empty()).then(|| uid.into()), labels);
        self.world.fill_cache(&mut self.state);
        self
    }

    fn rival(self, block: &str) -> Self {
        self.held("rival", block, "", "")
    }

    /// A change that the agent has not heard of.
    fn unseen(mut self, change: impl FnOnce(&mut World)) -> Self {
        change(&mut self.world);
        self
    }

    fn failing(self, call: &'static str, takes_effect: bool) -> Self {
        Self { fault: Some((call, takes_effect)), ..self }
    }

    fn run(&mut self) -> String {
        self.run_for("a")
    }

    fn run_for(&mut self, name: &str) -> String {
        let (mut pass, mut steps) = (Pass::new(&mut self.state, name.into(), Goal::Reconcile), Vec::new());
        let outcome = loop {
            let action = match decide_and_claim(&mut self.state, &pass) {
                Decision::Call(action) => *action,
                Decision::Finish(outcome) => break outcome,
            };
            let step = describe(&action);
            let result = match self.fault.take_if(|(call, _)| step.starts_with(*call)) {
                None => self.world.call(&action),
                Some((_, true)) => self.world.call(&action).and(Err(CallError::default())),
                Some((_, false)) => Err(CallError::default()),
            };
            pass.learn(&mut self.state, action, result);
            steps.push(step);
        };
        steps.extend(outcome.lookup.map(|_| "ask the cloud".into()));
        let warnings = warnings::after(&self.state, &pass, outcome.problem.as_ref());
        steps.extend(outcome.problem.map(|it| format!("{it:?}").split(['(', ' ']).next().unwrap().into()));
        steps.extend(warnings.iter().map(|it| format!("{} on {}", it.reason.as_str(), it.node.name)));
        steps.join("; ")
    }
}

fn describe(action: &Action) -> String {
    match action {
        Action::ReadAllocation { node, .. } => format!("get {node}"),
        Action::ReadNode { name, .. } => format!("live {name}"),
        Action::ReadPool(_) => "get pool".into(),
        Action::ReadHolders(_) => "holders".into(),
        Action::Allocate(_) => "allocate".into(),
        Action::AdoptUnused(request) => format!("take {}", listed(&request.blocks)),
        Action::AdoptInUse { node, request, .. } => format!("adopt {} for {}", listed(&request.blocks), node.name),
        Action::Release { held, .. } => format!("release {}", listed(held.cidrs())),
        Action::CreatePool(spec) => format!("create {}", spec.name),
        Action::DeletePool(pool) => format!("delete {}", pool.spec.name),
        Action::SetPodCidrs { grant, .. } => format!("patch {}", listed(grant.cidrs())),
        Action::SetNetworkAvailable(_) => "set network".into(),
        Action::SetAddresses { .. } => "set addresses".into(),
    }
}

#[track_caller]
fn check<const N: usize>(rows: [(Scene, &str); N]) {
    let wrong = rows.into_iter().map(|(mut scene, expected)| (scene.run(), expected)).filter(|(got, it)| got != it);
    assert_eq!(Vec::from_iter(wrong), [], "each pair is what happened, and what was expected");
}

#[test]
fn a_node_without_blocks() {
    let new = || scene(POOL).node("a", "");
    check([
        (new(), "allocate; patch 10.0.0.0/24"),
        (new().change("a", |node| node.is_terminating = true).held(A, "10.0.3.0/24", "a", CLUSTER_ID), ""),
        (new().held(A, "10.0.3.0/24", "a", CLUSTER_ID), "get a; allocate; patch 10.0.3.0/24"),
        // Granted under earlier flags.
        (
            new().held(A, "10.0.3.0/24,fd00::/64", "a", CLUSTER_ID),
            "get a; allocate; get a; patch 10.0.3.0/24, fd00::/64",
        ),
        (
            new().held(A, "10.0.3.0/24", "earlier", CLUSTER_ID),
            "get a; live a; release 10.0.3.0/24; allocate; patch 10.0.0.0/24",
        ),
        // The allocation is a later Node's, which the watch has yet to bring.
        (
            new()
                .held(A, "10.0.3.0/24", "later", CLUSTER_ID)
                .unseen(|it| it.nodes.get_mut("a").unwrap().uid = "later".into()),
            "get a; live a; Outdated",
        ),
        (new().held(A, "10.0.3.0/24", "theirs", "other"), "get a; Refused; CIDRAssignmentFailed on a"),
        (new().rival("10.0.0.0/16"), "allocate; NoRoom; CIDRNotAvailable on a"),
        (new().failing("patch", true), "allocate; patch 10.0.0.0/24; live a"),
        (new().failing("patch", false), "allocate; patch 10.0.0.0/24; live a; CallFailed; CIDRAssignmentFailed on a"),
        (new().unseen(World::lose_store), "allocate; EpochChanged"),
        (scene("--pool missing").node("a", ""), "NotAvailable; CIDRNotAvailable on a"),
    ]);
}

#[test]
fn a_block_that_another_owner_has_is_never_written() {
    let new = || scene(POOL).node("a", "");
    let dual = || scene("--cluster-cidr 10.0.0.0/16,fd00::/48").node("a", "").held(A, "fd00::/64,10.0.3.0/24", "", "");
    let unseen_rival = |world: &mut World| world.put("rival", &cidrs("10.0.3.0/25"), None, Labels::default());
    check([
        (new().held(A, "10.0.3.0/24", "", ""), "get a; allocate; patch 10.0.3.0/24"),
        (new().held(A, "10.0.3.0/24", "", "").unseen(unseen_rival), "get a; holders; Conflict; CIDRConflict on a"),
        (
            new().held(A, "10.0.3.0/24", "a", CLUSTER_ID).rival("10.0.0.0/8"),
            "get a; holders; Conflict; CIDRConflict on a",
        ),
        (
            new().unseen(|it| it.put(A, &cidrs("10.0.3.0/24"), None, Labels::default())).unseen(unseen_rival),
            "allocate; holders; Conflict; CIDRConflict on a",
        ),
        (dual(), "get a; allocate; get a; take 10.0.3.0/24, fd00::/64; patch 10.0.3.0/24, fd00::/64"),
        (dual().unseen(unseen_rival), "get a; holders; Conflict; CIDRConflict on a"),
        (dual().held(A, "10.0.3.0/24", "", ""), "get a; allocate; get a; Refused; CIDRAssignmentFailed on a"),
        // The server does not know that b has the block.
        (
            new().node("b", "10.0.0.0/24"),
            "allocate; get b; live b; adopt 10.0.0.0/24 for b; live a; release 10.0.0.0/24; allocate; patch 10.0.1.0/24",
        ),
        (
            new().node("b", "10.0.0.0/24").held("node/kubernetes/b", "192.168.0.0/24", "theirs", "other"),
            "allocate; get b; live b; live a; release 10.0.0.0/24; allocate; patch 10.0.1.0/24",
        ),
        (
            new().node("b", "10.0.0.0/24").unseen(|world| drop(world.nodes.remove("b"))),
            "allocate; get b; live b; patch 10.0.0.0/24",
        ),
    ]);
}

#[test]
fn the_block_of_a_patch_that_may_yet_land_goes_to_no_other_node_after_the_store_is_lost() {
    let mut scene = scene(POOL).node("a", "").node("b", "").failing("patch", false);
    assert_eq!(scene.run_for("b"), "allocate; patch 10.0.0.0/24; live b; CallFailed; CIDRAssignmentFailed on b");
    scene.world.lose_store();
    scene.world.fill_cache(&mut scene.state);
    assert_eq!(sweep::unrecorded(&scene.state), ["b"]);
    assert!(scene.run().ends_with("patch 10.0.1.0/24"));
}

#[test]
fn a_node_with_blocks() {
    let served = || scene(POOL).node("a", "10.0.3.0/24");
    let recorded = || served().held(A, "10.0.3.0/24", "a", CLUSTER_ID);
    check([
        (recorded(), ""),
        (served(), "get a; adopt 10.0.3.0/24 for a"),
        (served().held(A, "10.0.0.0/24", "a", CLUSTER_ID), "get a; adopt 10.0.3.0/24 for a"),
        (served().held(A, "10.0.0.0/24", "earlier", CLUSTER_ID), "get a; live a; adopt 10.0.3.0/24 for a"),
        (served().held(A, "10.0.0.0/24", "theirs", "other"), "get a; Refused; CIDRAssignmentFailed on a"),
        (served().rival("10.0.3.0/25"), "get a; adopt 10.0.3.0/24 for a; holders; CIDRConflict on a"),
        (
            recorded().node("b", "10.0.3.0/24").held("node/kubernetes/b", "10.0.3.0/24", "b", CLUSTER_ID),
            "holders; CIDRConflict on a; CIDRConflict on b",
        ),
        (
            scene(POOL).node("a", "fd09::/64").held(A, "fd09::/64", "a", CLUSTER_ID),
            "CIDROutsidePool on a; CIDRFamilyMissing on a",
        ),
        (served().unseen(World::lose_store), "get a; adopt 10.0.3.0/24 for a; EpochChanged"),
    ]);
}

#[test]
fn an_allocation_without_a_node() {
    let orphan = || scene(POOL).held(A, "10.0.3.0/24", "a", CLUSTER_ID);
    check([
        (orphan(), "live a; release 10.0.3.0/24"),
        (orphan().unseen(|world| drop(world.nodes.insert("a".into(), Node::default()))), "live a"),
        (orphan().failing("live", false), "live a; CallFailed"),
        (scene(POOL).held(A, "10.0.3.0/24", "", ""), ""),
        (scene(POOL).held(A, "10.0.3.0/24", "a", "other"), ""),
    ]);
}

#[test]
fn annotations_take_effect_or_are_reported() {
    let pinning = || scene("--cluster-cidr 10.0.0.0/16 --allow-pinning");
    let by_host = || scene("--ipv6-source host-prefix").node("a", "");
    let (ignored, refused) =
        ("allocate; patch 10.0.0.0/24; CIDRAnnotationIgnored on a", "Refused; CIDRAssignmentFailed on a");
    check([
        (pinning().annotated("pod-cidrs", "10.0.9.0/24"), "allocate; patch 10.0.9.0/24"),
        (scene(POOL).annotated("pod-cidrs", "10.0.9.0/24"), ignored),
        (pinning().annotated("pod-cidr", "10.0.9.0/24"), ignored),
        (pinning().annotated("ipv6-prefix-length", "80"), ignored),
        (pinning().annotated("host-prefixes", "2001:db8::1/64"), ignored),
        (pinning().annotated("pod-cidrs", "fd00::/64"), refused),
        (pinning().annotated("ipv4-prefix-length", "33"), refused),
        (by_host(), "NotAvailable; CIDRNotAvailable on a"),
        (by_host().annotated("host-prefixes", "2001:db8::1/128"), refused),
        (
            by_host().annotated("host-prefixes", "2001:db8::1/64"),
            "get pool; create kubernetes-host-2001-db8-64; allocate; patch 2001:db8::/80",
        ),
    ]);
}

#[test]
fn a_hosts_pool_is_restored_for_its_node_and_deleted_after_it() {
    let mut scene = scene("--ipv6-source host-prefix").annotated("host-prefixes", "2001:db8::1/64");
    scene = scene.node("a", "2001:db8::/80");
    assert_eq!(scene.run(), "get a; adopt 2001:db8::/80 for a; get pool; create kubernetes-host-2001-db8-64");
    scene.world.fill_cache(&mut scene.state);
    scene.state.nodes.remove(&scene.world.nodes.remove("a").unwrap());
    assert_eq!(scene.run(), "live a; release 2001:db8::/80; delete kubernetes-host-2001-db8-64");
}

#[cfg(all(feature = "gcp", feature = "aws"))]
#[test]
fn blocks_and_status_from_a_cloud() {
    use crate::nodes::model::{
        instance::{Answer, Instance, InstanceId},
        node::NodeAddress,
    };
    let on = |flags, provider: &str| scene(flags).change("a", |node| node.provider_id = provider.into());
    let answered = |mut scene: Scene| {
        let provider = &scene.world.nodes["a"].provider_id;
        let id = InstanceId::on_gce(provider).or(InstanceId::on_aws(provider)).unwrap();
        let (ipv4_block, ipv6_block) = (Ok(cidrs("10.8.0.0/24")[0]), Ok(cidrs("fd08::/80")[0]));
        let instance = Ok(Instance { ipv4_block, ipv6_block, addresses: Ok(vec![NodeAddress::default()]) });
        scene.state.add_cloud_answer("a".into(), Answer { id, instance });
        scene
    };
    let gce = || on("--ipv4-source gce", "gce://p/z/a");
    let mixed = || on("--cluster-cidr 10.0.0.0/16 --ipv6-source aws", "aws:///z/i-1");
    let full = || on("--cluster-cidr 10.0.0.0/16 --aws-node-addresses", "aws:///z/i-1").rival("10.0.0.0/16");
    check([
        (gce(), "ask the cloud"),
        (on("--ipv4-source gce", "gce://p/z"), "Refused; CIDRAssignmentFailed on a"),
        (answered(gce()), "take 10.8.0.0/24; patch 10.8.0.0/24; set network"),
        (answered(gce()).rival("10.8.0.7/32"), "take 10.8.0.0/24; Cloud; CIDRNotAvailable on a"),
        (
            answered(gce()).rival("10.8.0.7/32").unseen(|world| world.ignores_refuse_overlap = true),
            "take 10.8.0.0/24; holders; Conflict; CIDRConflict on a",
        ),
        (answered(gce()).held(A, "10.8.0.0/24", "", ""), "get a; take 10.8.0.0/24; patch 10.8.0.0/24; set network"),
        (answered(gce()).held(A, "10.9.0.0/24", "", ""), "get a; Refused; CIDRAssignmentFailed on a"),
        (answered(gce()).held(A, "fd00::/64", "", ""), "get a; Refused; CIDRAssignmentFailed on a"),
        (answered(mixed()), "allocate; take 10.0.0.0/24, fd08::/80; patch 10.0.0.0/24, fd08::/80"),
        // A Node that waits for blocks still gets its addresses.
        (full(), "allocate; ask the cloud; NoRoom; CIDRNotAvailable on a"),
        (answered(full()), "allocate; set addresses; NoRoom; CIDRNotAvailable on a"),
    ]);
}

#[test]
fn a_server_that_is_down_or_replaced_calls_for_a_sweep_and_a_full_pool_for_waiting() {
    let down = CallError { is_unavailable: true, ..refusal(Reason::TimedOut) };
    assert_eq!([Problem::from(down).remedy(), Problem::EpochChanged.remedy()], [Remedy::Sweep, Remedy::Sweep]);
    let full = |pool: &str| {
        Problem::from(CallError { details: [("pool", pool.into())].into(), ..refusal(Reason::PoolExhausted) }).remedy()
    };
    assert!(matches!(full("a"), Remedy::Park { .. }));
    assert_ne!(full("a"), full("b"), "room in one pool must wake a Node that waits for that pool");
}
