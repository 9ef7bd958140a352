//! An IPAddressClaim's status. Each API version has one kind of condition at the top, and the other kind further down.

use serde::Deserialize;
use serde_json::{Value, json};

use super::objects::Claim;
use crate::{
    kube::custom::{Kind, Write},
    resources::{
        objects::Condition,
        problem::{Cause, Problem},
        step::Call,
    },
};

pub fn ready_message(claim: &Claim) -> &str {
    ready(&claim.status["conditions"]).and_then(|it| it["message"].as_str()).unwrap_or_default()
}

fn ready(conditions: &Value) -> Option<&Value> {
    conditions.as_array()?.iter().find(|it| it["type"] == "Ready")
}

/// With no problem, the claim is served.
pub fn write(kind: Kind, claim: &Claim, problem: Option<&Problem>, now: &str) -> Option<Call> {
    let reason = match problem.map(|it| it.cause) {
        None => "Ready",
        Some(Cause::PoolExhausted | Cause::QuotaExceeded) => "PoolExhausted",
        Some(Cause::PoolNotFound | Cause::PoolNotReady | Cause::PoolPaused) => "PoolNotReady",
        Some(_) => "AllocationFailed",
    };
    let (status, message) = (&claim.status, problem.map_or("", |it| &it.message));
    let before = Vec::from_iter(ready(&status["conditions"]).and_then(|it| Condition::deserialize(it).ok()));
    let mut standard = Condition::new("Ready", problem.is_none(), reason, message, &before, now);
    let is_written = before.iter().any(|it| it.status == standard.status && it.message == message);
    if is_written && (problem.is_some() || claim.is_served()) {
        return None;
    }
    standard.observed_generation = claim.metadata.generation;
    let mut older =
        json!({"type": "Ready", "status": standard.status, "lastTransitionTime": standard.last_transition_time});
    if problem.is_some() {
        (older["severity"], older["reason"], older["message"]) = ("Warning".into(), reason.into(), message.into());
    }
    let with = |conditions: &Value, ready: Value| {
        let others = conditions.as_array().into_iter().flatten().filter(|it| it["type"] != "Ready");
        json!({"conditions": Vec::from_iter(others.cloned().chain([ready]))})
    };
    let mut patch;
    if kind.version() == "v1beta1" {
        patch = with(&status["conditions"], older);
        patch["v1beta2"] = with(&status["v1beta2"]["conditions"], json!(standard));
    } else {
        patch = with(&status["conditions"], json!(standard));
        patch["deprecated"]["v1beta1"] = with(&status["deprecated"]["v1beta1"]["conditions"], older);
    }
    if problem.is_none() {
        patch["addressRef"]["name"] = claim.name().into();
    }
    Some(Call::Write(kind.seen(claim), Write::Status(patch)))
}
