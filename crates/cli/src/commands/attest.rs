//! `attest`.

use anyhow::Result;
use sealstore_attestation::EvidenceKind;
use sealstore_client::{Attestation, Exposure, KeyGeneration, StoreDetails, StoreState};
use serde_json::{Value, json};

use crate::{
    context::Context,
    credentials,
    output::{joined, json},
};

pub(super) async fn run(context: &Context) -> Result<()> {
    // Only the owner gets through to a locked daemon.
    let attestation = match credentials::identity(&context.options)?.is_some() {
        true => context.client().await?.attest().await?,
        false => context.owner().await?.attest().await?,
    };
    context.print.result(attestation_json(&attestation), text(&attestation))
}

fn text(Attestation { proof, state, store, .. }: &Attestation) -> String {
    let mut lines = vec![proof.to_string()];
    let mut row = |name: &str, value: String| lines.push(format!("{name:18}{value}"));
    if !proof.is_shielded() {
        let danger = match store.encryption {
            None => "can read all that it stores",
            Some(_) => "can see names and sizes, alter snapshots and test guesses at their content",
        };
        row("beware", format!("whoever runs this daemon {danger}"));
    }
    row("store", store.id.to_string());
    row("mode", mode(store).into());
    row("state", state_name(*state).into());
    row("owner keys", joined(&store.owner_keys));
    row("host names", joined(["localhost"].into_iter().chain(store.hosts.iter().map(|it| &**it))));
    for measurement in store.enclave_policy.iter().flat_map(|policy| policy.measurements()) {
        row("accepted enclave", measurement.to_string());
    }
    for generation in &store.generations {
        let is_current = Some(generation) == store.generations.last();
        let role = if is_current { "takes new data" } else { "holds older data" };
        let name = format!("key generation {}", generation.number);
        match generation.is_emptied {
            true => row(&name, "holds no data any more".into()),
            false => row(&name, format!("{role}; {}", exposures(generation))),
        }
    }
    lines.join("\n")
}

fn mode(store: &StoreDetails) -> &'static str {
    if store.encryption.is_some() { "client-encrypted" } else { "enclave-encrypted" }
}

fn exposures(generation: &KeyGeneration) -> String {
    let reasons: Vec<_> = generation.exposures.iter().map(|&it| exposure(it).1).collect();
    match reasons.is_empty() {
        true => "no known exposure".into(),
        false => format!("EXPOSED to {}", reasons.join(" and ")),
    }
}

/// Its name in JSON, and its words.
fn exposure(exposure: Exposure) -> (&'static str, &'static str) {
    match exposure {
        Exposure::Unshielded => ("unshielded", "an unshielded daemon"),
        Exposure::DroppedMeasurement => ("dropped_measurement", "an enclave no longer accepted"),
        Exposure::ReplacedOwnerKey => ("replaced_owner_key", "a former owner key"),
        _ => ("other", "something that this version does not know"),
    }
}

fn state_name(state: StoreState) -> &'static str {
    match state {
        StoreState::Ready => "ready",
        StoreState::Locked => "locked",
        _ => "blank",
    }
}

fn attestation_json(Attestation { proof, state, store, .. }: &Attestation) -> Value {
    let evidence = match proof.kind {
        EvidenceKind::InProcess => "in_process",
        EvidenceKind::Simulator => "simulator",
        EvidenceKind::Dcap => "dcap",
        _ => "unknown",
    };
    json!({
        "shielded": proof.is_shielded(),
        "evidence": evidence,
        "measurement": proof.measurement.map(|it| it.to_string()),
        "security_version": proof.security_version,
        "tcb_status": proof.tcb_status.map(|it| it.to_string()),
        "advisories": proof.advisories,
        "collateral_date": proof.collateral_date.map(json::time),
        "state": state_name(*state),
        "store": store_json(store),
    })
}

pub(super) fn store_json(store: &StoreDetails) -> Value {
    let generation = |generation: &KeyGeneration| {
        let exposures: Vec<_> = generation.exposures.iter().map(|&it| exposure(it).0).collect();
        json!({ "number": generation.number, "exposures": exposures, "emptied": generation.is_emptied })
    };
    let measurements = store.enclave_policy.iter().flat_map(|policy| policy.measurements());
    json!({
        "id": store.id.to_string(),
        "mode": mode(store),
        "shielded": store.enclave_policy.is_some(),
        "measurements": json::strings(measurements),
        "owner_keys": json::strings(&store.owner_keys),
        "hosts": store.hosts,
        "generations": store.generations.iter().map(generation).collect::<Value>(),
    })
}
