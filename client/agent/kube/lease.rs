//! Leader election on a Lease. Every write carries the `resourceVersion` that was read.

use std::time::Duration;

use anyhow::ensure;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, api::PostParams};
use tokio::time::{Instant, sleep, timeout};
use tracing::{info, warn};

use super::{
    backoff::Backoff,
    cluster::{ApiError, Cluster, DEADLINE},
    flags::ElectionFlags,
    readiness::Readiness,
};

pub struct Election<'a> {
    flags: &'a ElectionFlags,
    cluster: &'a Cluster,
    identity: String,
    /// The Lease as last read, and since when by our own clock. Other hosts' clocks are not trusted.
    observed: (LeaseSpec, Instant),
}

impl<'a> Election<'a> {
    pub fn new(cluster: &'a Cluster, flags: &'a ElectionFlags) -> anyhow::Result<Self> {
        ensure!(
            flags.leader_elect_retry_period < flags.leader_elect_renew_deadline
                && flags.leader_elect_renew_deadline < flags.leader_elect_lease_duration,
            "--leader-elect-retry-period must be shorter than -renew-deadline, and that shorter than -lease-duration"
        );
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap_or_default();
        Ok(Self {
            flags,
            cluster,
            identity: format!("{}_{}", host.trim(), uuid::Uuid::new_v4()),
            observed: (LeaseSpec::default(), Instant::now()),
        })
    }

    /// Runs `work` whenever this agent leads, from the start each time, until it returns.
    pub async fn while_leading<T, F: Future<Output = T>>(&mut self, readiness: &Readiness, work: impl Fn() -> F) -> T {
        if !self.flags.leader_elect {
            return work().await;
        }
        loop {
            self.acquire(readiness).await;
            info!(identity = self.identity, "leading");
            tokio::select! {
                outcome = work() => return outcome,
                () = self.renew_until_lost() => warn!("lost the Lease"),
            }
        }
    }

    /// Lets a successor start at once. If that fails, it waits for the Lease to run out.
    pub async fn resign(&self) {
        let release = async {
            let mut lease = self.leases().get(&self.flags.leader_elect_resource_name).await?;
            if lease.spec.get_or_insert_default().holder_identity.take().as_ref() == Some(&self.identity) {
                self.leases().replace(&self.flags.leader_elect_resource_name, &PostParams::default(), &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        if self.flags.leader_elect && !matches!(timeout(Duration::from_secs(2), release).await, Ok(Ok(()))) {
            warn!("could not give up the Lease");
        }
    }

    /// An agent that stands by is ready, as long as it can read the Lease.
    async fn acquire(&mut self, readiness: &Readiness) {
        let mut backoff = Backoff::waiting_for(format!("the API server at {}", self.cluster.url()));
        let mut is_standing_by = readiness.add_check();
        let mut announced = None;
        loop {
            match self.try_within(self.flags.leader_elect_renew_deadline).await {
                Ok(true) => return backoff.succeeded(),
                Ok(false) => {
                    is_standing_by.set(true);
                    backoff.succeeded();
                    let leader = self.observed.0.holder_identity.clone();
                    if announced != leader {
                        info!(leader, "waiting for the Lease, which another agent holds");
                        announced = leader;
                    }
                    sleep(self.flags.leader_elect_retry_period).await;
                }
                // Another agent got there first.
                Err(error) if error.http_status() == Some(409) => sleep(self.flags.leader_elect_retry_period).await,
                Err(error) => {
                    is_standing_by.set(false);
                    backoff.failed(error).await;
                }
            }
        }
    }

    async fn renew_until_lost(&mut self) {
        let mut renewed = Instant::now();
        loop {
            sleep(self.flags.leader_elect_retry_period).await;
            let (started, deadline) = (Instant::now(), renewed + self.flags.leader_elect_renew_deadline);
            match self.try_within(deadline.saturating_duration_since(started)).await {
                Ok(true) => renewed = started,
                Err(error) if Instant::now() < deadline => warn!("cannot renew the Lease: {error}"),
                _ => return,
            }
        }
    }

    fn leases(&self) -> Api<Lease> {
        Api::namespaced(self.cluster.client(), &self.flags.leader_elect_resource_namespace)
    }

    async fn try_within(&mut self, deadline: Duration) -> Result<bool, ApiError> {
        let cluster = self.cluster;
        cluster.request_now(deadline.min(DEADLINE), self.try_to_hold()).await
    }

    /// Takes or renews the Lease, unless another agent holds it.
    async fn try_to_hold(&mut self) -> kube::Result<bool> {
        let name = &self.flags.leader_elect_resource_name;
        let found = self.leases().get_opt(name).await?;
        let mut lease = found.clone().unwrap_or_default();
        lease.metadata.name = Some(name.clone());
        let spec = lease.spec.get_or_insert_default();
        if self.observed.0 != *spec {
            self.observed = (spec.clone(), Instant::now());
        }
        let now = Some(MicroTime(Timestamp::now()));
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            let term = Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
            if spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty())
                && self.observed.1.elapsed() < term
            {
                return Ok(false);
            }
            spec.holder_identity = Some(self.identity.clone());
            spec.acquire_time.clone_from(&now);
            spec.lease_transitions = Some(spec.lease_transitions.map_or(0, |count| count.saturating_add(1)));
        }
        spec.renew_time = now;
        spec.lease_duration_seconds = Some(self.flags.leader_elect_lease_duration.as_secs_f64().ceil() as i32);
        match found {
            Some(_) => self.leases().replace(name, &PostParams::default(), &lease).await,
            None => self.leases().create(&PostParams::default(), &lease).await,
        }
        .map(|_| true)
    }
}
