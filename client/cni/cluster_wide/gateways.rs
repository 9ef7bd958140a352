//! Reserves the address that a bridge takes in a range for which the pool names no gateway.
//!
//! All hosts and networks share one reservation for each address. The plugin never releases it, since a bridge keeps
//! its address after its last pod.

use std::net::IpAddr;

use cidrd::{AdoptRequest, Cidr, PoolKind, PoolSpec, Reason, ReleaseRequest};

use crate::{
    address::first_host,
    config::Config,
    error::{Code, Error, warn},
};

/// The subnets in which the main plugin chooses the gateway.
pub async fn subnets_without(config: &Config, pool: &PoolSpec) -> Result<Vec<Cidr>, Error> {
    if pool.parent.is_some() && pool.gateways.is_empty() {
        let subnets = config.client()?.subnets_of_slice(&pool.space, &pool.name).await?;
        if !subnets.is_empty() {
            return Ok(subnets.into_iter().filter(|(_, gateway)| gateway.is_none()).map(|(cidr, _)| cidr).collect());
        }
    }
    let with = Vec::from_iter(pool.gateways_by_range().map(|(range, _)| range));
    Ok(pool.ranges.iter().copied().filter(|range| pool.kind == PoolKind::Addresses && !with.contains(range)).collect())
}

/// Reserves the gateways before a grant, so that a refusal uses up no address. Returns the subnets whose gateway cannot
/// be had, and fails if that leaves a family with none.
pub async fn reserve_open(config: &Config, pool: &PoolSpec, subnets: Vec<Cidr>) -> Result<Vec<Cidr>, Error> {
    if pool.paused || pool.draining {
        return Ok(Vec::new());
    }
    let mut unusable = Vec::new();
    for range in subnets.into_iter().filter(|subnet| pool.open_ranges().any(|open| subnet.contains(open))) {
        let Err(error) = reserve(config, first_host(range)).await else { continue };
        unusable.push(range);
        let is_usable = |other| !unusable.iter().any(|subnet: &Cidr| subnet.contains(other));
        let has_other = pool.open_ranges().any(|other| other.family() == range.family() && is_usable(other));
        if error.code == Code::TryAgainLater || !has_other {
            return Err(error);
        }
        warn(format_args!("no pod gets an address in {range}: {error}"));
    }
    Ok(unusable)
}

/// Reserves every gateway that a bridge may have taken, even in a paused pool. Returns those that the server now has,
/// and the errors of the others.
pub async fn adopt(config: &Config) -> Result<Vec<Result<IpAddr, Error>>, Error> {
    let name = &config.ipam.pool;
    let pool = config.client()?.get_pool(&config.ipam.space, name).await?;
    let missing = || Error::config("ipam.pool", format!("{name:?} does not exist, so its gateway is not reserved"));
    let mut outcomes = Vec::new();
    for gateway in subnets_without(config, &pool.ok_or_else(missing)?.spec).await?.into_iter().map(first_host) {
        outcomes.push(reserve(config, gateway).await.map(|()| gateway));
    }
    Ok(outcomes)
}

/// Fails if another owner holds the address.
pub async fn reserve(config: &Config, gateway: IpAddr) -> Result<(), Error> {
    let (space, pool, owner) = (&config.ipam.space, &config.ipam.pool, format!("cni/gateway/{gateway}"));
    let explain = |code, problem: &str, fix: &str| {
        let subject = format!("cannot reserve the gateway {gateway}, which the main plugin puts on the host");
        Error::new(code, format!("{subject}: {problem}; {fix}, or set a free address as --gateway of pool {pool:?}"))
    };
    let taken = || {
        let fix = format!("find it with cidrctl whois {gateway} and move it to another address");
        explain(Code::AddressUnavailable, "another owner holds it", &fix)
    };
    // Whether a reservation was made has no bearing on the attachment's own grant, so no error is in doubt.
    let failed = |error: cidrd::Error| match error.reason() {
        Reason::BlockTaken => taken(),
        _ if error.is_unavailable() => Error::new(Code::TryAgainLater, error),
        _ => explain(Code::Refused, &error.to_string(), &format!("let the plugin's credential adopt it for {owner}")),
    };
    let held = config.client()?.get_allocation(space, &owner).await.map_err(failed)?;
    if let Some(block) = held.iter().flat_map(|held| &held.blocks).find(|block| block.cidr == gateway.into()) {
        return if block.conflict { Err(taken()) } else { Ok(()) };
    }
    let mut request = AdoptRequest::new(&owner, [gateway.into()]).space(space);
    (request.keep_held, request.refuse_overlap) = (true, true);
    let adopted = config.client()?.adopt(request).await.map_err(failed)?;
    if adopted.conflicts.is_empty() {
        return Ok(());
    }
    // Version 0.1.0 of the server ignores `refuse_overlap`, and records the conflict.
    config.client()?.release(ReleaseRequest::of(&adopted.allocation)).await.map_err(failed)?;
    Err(taken())
}
