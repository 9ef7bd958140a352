//! The loop: list the plugin's allocations, and act on a verdict once two live reads, a wait apart, agree on it.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
    convert::Infallible,
    time::Duration,
};

use cidrd::{
    Allocation, Client, Filter, Labels, Reason, ReleaseRequest, Revision, UpdateAllocationRequest,
    kubernetes::{LEAK_LABEL, POD_LABEL, POD_UID_LABEL, User},
    wire::listed,
};
use futures::{StreamExt, TryStreamExt, stream};
use k8s_openapi::api::core::v1::{Node, Pod};
use kube::{api::ObjectMeta, core::PartialObjectMeta};
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::{
    decide::{Identity, Verdict, judge},
    latest::Latest,
    live,
    metrics::{METRICS, ResetOnDrop},
    view::View,
};
use crate::kube::{
    backoff::Backoff,
    cluster::Cluster,
    readiness::Readiness,
    watch::{Change, Watch},
};

/// The server forgets the Nodes at a restart, and a restore waits for them.
const REPORT_INTERVAL: Duration = Duration::from_secs(5);
const LONGEST_INTERVAL: Duration = Duration::from_secs(60);
const AT_ONCE: usize = 16;

pub struct Settings<'a> {
    pub cluster_name: &'a str,
    /// That of the cluster which this one replaces.
    pub former_id: Option<&'a String>,
    pub reclaim_after: Duration,
}

struct Controller<'a> {
    cluster: &'a Cluster,
    server: &'a Client,
    identity: Identity,
    reclaim_after: Duration,
    view: RefCell<View>,
}

/// What the last live read found, for one revision of an allocation.
struct Pending {
    revision: Revision,
    verdict: Verdict,
    next_read: Instant,
}

/// By space and owner.
type AllPending = HashMap<(String, String), Pending>;

pub async fn run(settings: Settings<'_>, cluster: &Cluster, server: &Client, readiness: &Readiness) -> Infallible {
    let (mut is_serving, _metrics) = (readiness.add_check(), ResetOnDrop);
    let backoff = Backoff::waiting_for(format!("the API server at {}", cluster.url()));
    let ids =
        settings.former_id.cloned().into_iter().chain([backoff.retry(async || cluster.id().await).await]).collect();
    let (identity, reclaim_after) = (Identity { name: settings.cluster_name.into(), ids }, settings.reclaim_after);
    let controller = Controller { cluster, server, identity, reclaim_after, view: RefCell::default() };
    let (has_nodes, has_pods) = (Cell::new(false), Cell::new(false));
    let nodes = Watch::<PartialObjectMeta<Node>>::new(cluster, readiness).start().for_each(async |change| {
        let clear = |view: &mut View| view.nodes.clear();
        controller.follow(change, &has_nodes, clear, View::add_node, View::remove_node);
    });
    let pods = Watch::<PartialObjectMeta<Pod>>::new(cluster, readiness).start().for_each(async |change| {
        let clear = |view: &mut View| (view.pods, view.launchers) = Default::default();
        controller.follow(change, &has_pods, clear, View::add_pod, View::remove_pod);
    });
    let report = async {
        loop {
            if has_nodes.get() {
                controller.report_nodes().await;
            }
            sleep(REPORT_INTERVAL.min(reclaim_after)).await;
        }
    };
    let reclaim = async {
        let mut backoff = Backoff::waiting_for(format!("the cidrd server at {}", server.endpoint()));
        let mut pending = AllPending::new();
        loop {
            if !(has_nodes.get() && has_pods.get()) {
                sleep(Duration::from_millis(50)).await;
            } else if let Err(error) = controller.pass(&mut pending).await {
                is_serving.set(false);
                backoff.failed(error).await;
            } else {
                is_serving.set(true);
                backoff.succeeded();
                sleep(LONGEST_INTERVAL.min(reclaim_after / 5)).await;
            }
        }
    };
    let ((), (), never, _): (_, _, Infallible, Infallible) = tokio::join!(nodes, pods, report, reclaim);
    never
}

impl Controller<'_> {
    fn follow<K>(
        &self,
        change: Change<PartialObjectMeta<K>>,
        is_current: &Cell<bool>,
        clear: impl Fn(&mut View),
        add: fn(&mut View, &ObjectMeta),
        remove: fn(&mut View, &ObjectMeta),
    ) {
        is_current.set(!matches!(change, Change::Disconnected));
        let view = &mut self.view.borrow_mut();
        match change {
            Change::Listed(objects) => {
                clear(view);
                objects.iter().for_each(|object| add(view, &object.metadata));
            }
            Change::Applied(object) => add(view, &object.metadata),
            Change::Deleted(object) => remove(view, &object.metadata),
            Change::Disconnected | Change::Reconnected | Change::NotOffered(_) => {}
        }
    }

    async fn report_nodes(&self) {
        let nodes =
            self.view.borrow().nodes.iter().filter(|(_, is_linux)| **is_linux).map(|(name, _)| name.clone()).collect();
        match self.server.report_nodes(&self.identity.name, nodes).await {
            // The passes tell of an outage, and an older server has no hosts to wait for.
            Err(error) if !error.is_unavailable() && error.reason() != Reason::Unimplemented => {
                warn!("cannot tell the server which Nodes there are: {error}");
            }
            _ => {}
        }
    }

    async fn pass(&self, pending: &mut AllPending) -> Result<(), cidrd::Error> {
        let (mut seen, mut candidates, mut suspected, mut namesakes) = (HashSet::new(), Vec::new(), 0, 0);
        let mut latest = Latest::default();
        let mut pages = self.server.allocation_pages(Filter::all_spaces().owner_prefix("cni"));
        while let Some(page) = pages.try_next().await? {
            let view = self.view.borrow();
            for held in page.items {
                let pod = held.labels.get(POD_LABEL).zip(held.labels.get(POD_UID_LABEL));
                let pod = pod.filter(|(pod, uid)| view.has_pod(pod, uid) || view.seen.contains(*uid));
                seen.extend(pod.map(|(_, uid)| uid.to_owned()));
                if !self.identity.is_of_namesake(&held) {
                    latest.add(&held, &self.identity.name);
                }
                let suspicion = self.identity.suspicion(&held);
                suspected += i64::from(suspicion.is_some());
                namesakes += usize::from(self.identity.is_of_namesake(&held));
                if !is_settled(&judge(&held, &self.identity, &view), suspicion, &held, &view) {
                    candidates.push(held);
                }
            }
        }
        self.view.borrow_mut().seen = seen;
        self.view.borrow_mut().latest = latest;
        METRICS.suspected.set(suspected);
        if namesakes > 0 {
            warn!(
                namesakes,
                "allocations have this cluster's name and another's ID, and are left alone; see --cluster-id"
            );
        }
        let mut earlier = std::mem::take(pending);
        let checks = candidates.into_iter().map(|held| {
            let key = (held.space.clone(), held.owner.clone());
            let earlier = earlier.remove(&key).filter(|earlier| earlier.revision == held.revision);
            async move { Some((key, self.check(&held, earlier).await?)) }
        });
        *pending = stream::iter(checks).buffer_unordered(AT_ONCE).filter_map(async |it| it).collect().await;
        Ok(())
    }

    /// Returns what to remember until the next pass.
    async fn check(&self, held: &Allocation, earlier: Option<Pending>) -> Option<Pending> {
        if earlier.as_ref().is_some_and(|earlier| Instant::now() < earlier.next_read) {
            return earlier;
        }
        let verdict = match live::read(self.cluster, held, &self.view).await {
            Ok(view) => judge(held, &self.identity, &view),
            Err(error) => {
                warn!(owner = held.owner, "cannot tell whether it is in use, so it is kept: {error}");
                Verdict::AskAboutWorkload
            }
        };
        // Only a step that could free something must wait.
        if verdict == Verdict::Keep || earlier.is_some_and(|earlier| earlier.verdict == verdict) {
            self.act(held, &verdict)
                .await
                .unwrap_or_else(|error| warn!(owner = held.owner, "cannot change it: {error}"));
        }
        Some(Pending { revision: held.revision.clone(), verdict, next_read: Instant::now() + self.reclaim_after })
    }

    async fn act(&self, held: &Allocation, verdict: &Verdict) -> Result<(), cidrd::Error> {
        let (owner, blocks, mut labels) = (&held.owner, listed(held.cidrs()), held.labels.clone());
        match verdict {
            Verdict::Release(why) => {
                if self.server.release(ReleaseRequest::of(held)).await?.is_released() {
                    METRICS.reclaimed.inc();
                    info!(owner, blocks, "released, since {why}");
                }
                return Ok(());
            }
            Verdict::RemoveUser { node, why } => {
                info!(owner, blocks, node, "ending its use, since {why}");
                labels.remove(&User::key(node));
            }
            Verdict::Suspect(why) => {
                warn!(owner, blocks, "a suspected leak: {why}");
                labels.insert(LEAK_LABEL, format!("{}: {why}", self.identity.name));
            }
            Verdict::Keep if self.identity.suspicion(held).is_some() => labels.remove(LEAK_LABEL),
            Verdict::Keep | Verdict::AskAboutWorkload => return Ok(()),
        }
        self.relabel(held, labels).await
    }

    async fn relabel(&self, held: &Allocation, labels: Labels) -> Result<(), cidrd::Error> {
        let mut request = UpdateAllocationRequest::new(&held.owner).space(&held.space).revision(held.revision.clone());
        request.labels = Some(labels);
        match self.server.update_allocation(request).await {
            Err(error) if !matches!(error.reason(), Reason::RevisionMismatch | Reason::AllocationNotFound) => {
                Err(error)
            }
            _ => Ok(()),
        }
    }
}

/// Whether the allocation already shows this verdict. A suspicion ends only when its pod is back, and not because a
/// restart has made the controller forget a deleted Node.
fn is_settled(verdict: &Verdict, suspicion: Option<&str>, held: &Allocation, view: &View) -> bool {
    match verdict {
        Verdict::Keep => {
            suspicion.is_none() || held.labels.get(POD_LABEL).is_some_and(|pod| !view.pods.contains_key(pod))
        }
        Verdict::Suspect(_) => held.labels.get(LEAK_LABEL).is_some(),
        _ => false,
    }
}
