//! Leader election on a Lease. Every write carries the `resourceVersion` that was read.

use std::{cell::RefCell, time::Duration};

use anyhow::ensure;
use k8s_openapi::{
    api::coordination::v1::{Lease, LeaseSpec},
    apimachinery::pkg::apis::meta::v1::MicroTime,
    jiff::Timestamp,
};
use kube::{Api, api::PostParams};
use tokio::time::{Instant, sleep, timeout, timeout_at};
use tracing::{info, warn};

use crate::{
    cluster::{Cluster, explain, http_status},
    flags::ElectionFlags,
    waiting::Waiting,
};

pub struct Election<'a> {
    flags: &'a ElectionFlags,
    url: &'a str,
    leases: Api<Lease>,
    identity: String,
    /// The Lease as last read, and since when by our own clock. Other hosts' clocks are not trusted.
    observed: RefCell<(LeaseSpec, Instant)>,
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
            url: &cluster.url,
            leases: Api::namespaced(cluster.client.clone(), &flags.leader_elect_resource_namespace),
            identity: format!("{}_{}", host.trim(), uuid::Uuid::new_v4()),
            observed: (LeaseSpec::default(), Instant::now()).into(),
        })
    }

    /// Runs `work` whenever this agent leads, from the start each time, until it returns.
    pub async fn while_leading<T, F: Future<Output = T>>(&self, work: impl Fn() -> F) -> T {
        if !self.flags.leader_elect {
            return work().await;
        }
        loop {
            self.acquire().await;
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
            let mut lease = self.leases.get(&self.flags.leader_elect_resource_name).await?;
            if lease.spec.get_or_insert_default().holder_identity.take().as_ref() == Some(&self.identity) {
                self.leases.replace(&self.flags.leader_elect_resource_name, &PostParams::default(), &lease).await?;
            }
            Ok::<_, kube::Error>(())
        };
        if self.flags.leader_elect && !matches!(timeout(Duration::from_secs(2), release).await, Ok(Ok(()))) {
            warn!("could not give up the Lease");
        }
    }

    async fn acquire(&self) {
        let mut waiting = Waiting::for_(format!("the API server at {}", self.url));
        let mut announced = None;
        loop {
            match timeout(self.flags.leader_elect_renew_deadline, self.try_to_hold()).await {
                Ok(Ok(true)) => return waiting.succeeded(),
                Ok(Ok(false)) => {
                    crate::metrics::METRICS.stand_by();
                    waiting.succeeded();
                    let leader = self.observed.borrow().0.holder_identity.clone();
                    if announced != leader {
                        info!(leader, "waiting for the Lease, which another agent holds");
                        announced = leader;
                    }
                    sleep(self.flags.leader_elect_retry_period).await;
                }
                // Another agent got there first.
                Ok(Err(error)) if http_status(&error) == Some(409) => sleep(self.flags.leader_elect_retry_period).await,
                Ok(Err(error)) => waiting.failed(explain(&error)).await,
                Err(elapsed) => waiting.failed(elapsed).await,
            }
        }
    }

    async fn renew_until_lost(&self) {
        let mut renewed = Instant::now();
        loop {
            sleep(self.flags.leader_elect_retry_period).await;
            let (started, deadline) = (Instant::now(), renewed + self.flags.leader_elect_renew_deadline);
            match timeout_at(deadline, self.try_to_hold()).await {
                Ok(Ok(true)) => renewed = started,
                Ok(Err(error)) if started < deadline => warn!("cannot renew the Lease: {}", explain(&error)),
                _ => return,
            }
        }
    }

    /// Takes or renews the Lease, unless another agent holds it.
    async fn try_to_hold(&self) -> kube::Result<bool> {
        let name = &self.flags.leader_elect_resource_name;
        let found = self.leases.get_opt(name).await?;
        let mut lease = found.clone().unwrap_or_default();
        lease.metadata.name = Some(name.clone());
        let spec = lease.spec.get_or_insert_default();
        if self.observed.borrow().0 != *spec {
            self.observed.replace((spec.clone(), Instant::now()));
        }
        let now = Some(MicroTime(Timestamp::now()));
        if spec.holder_identity.as_ref() != Some(&self.identity) {
            let term = Duration::from_secs(spec.lease_duration_seconds.unwrap_or(0).unsigned_abs().into());
            if spec.holder_identity.as_ref().is_some_and(|holder| !holder.is_empty())
                && self.observed.borrow().1.elapsed() < term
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
            Some(_) => self.leases.replace(name, &PostParams::default(), &lease).await,
            None => self.leases.create(&PostParams::default(), &lease).await,
        }
        .map(|_| true)
    }
}
