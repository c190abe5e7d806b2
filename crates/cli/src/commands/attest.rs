//! The `attest` command.

use anyhow::Result;
use sealstore_attestation::EvidenceKind;
use sealstore_client::{Attestation, Exposure, KeyGeneration, StoreDetails, StoreState, Verifier};
use serde_json::{Value, json};

use crate::{
    context::CommandContext,
    key_files,
    output::{joined, json, local_time, logging},
};

pub(super) async fn run(context: &CommandContext) -> Result<()> {
    // Only the owner gets through to a locked daemon.
    let attestation = match key_files::identity(&context.options)?.is_some() {
        true => context.client().await?.attest().await?,
        false => context.owner().await?.attest().await?,
    };
    advise(&attestation);
    context.print.result(attestation_json(&attestation), text(&attestation))
}

/// Says what the owner could do to make the store harder to pose as.
fn advise(Attestation { proof, store, .. }: &Attestation) {
    if !store.certifies_daemon {
        logging::warning(
            "this store is from before daemons proved their keys and platforms were pinned; the owner should run `sealstore key rotate` once",
        );
    }
    let least = store.enclave_policy.as_ref().map_or(0, |policy| policy.min_tcb_evaluation());
    let known = Verifier::default().known_tcb_evaluation();
    if let Some(seen) = proof.tcb_evaluation.filter(|&seen| seen < known) {
        logging::warning(format!(
            "the server is judged by TCB evaluation {seen}, and Intel has published {known}, so it may lack later fixes; its operator should fetch the early track"
        ));
    }
    if let Some(seen) = proof.tcb_evaluation.filter(|&seen| least != 0 && seen > least) {
        logging::note(format!(
            "The server meets TCB evaluation {seen}. The owner should raise min-tcb-evaluation to that in the policy."
        ));
    }
}

fn text(Attestation { proof, state, store, .. }: &Attestation) -> String {
    let mut lines = vec![proof.to_string()];
    let mut row = |name: &str, value: String| lines.push(format!("{name:18}{value}"));
    if !proof.is_shielded() {
        let danger = match store.encryption {
            None => "can read all that it stores",
            Some(_) => {
                "can see the names and sizes of snapshots, hide snapshots, and check whether you have a file that they have too"
            }
        };
        row("beware", format!("whoever runs this daemon {danger}"));
    }
    row("store", store.id.to_string());
    row("mode", mode(store).into());
    row("state", state_name(*state).into());
    row("owner keys", joined(&store.owner_keys));
    row("host names", joined(["localhost"].into_iter().chain(store.hosts.iter().map(|it| &**it))));
    if let Some(policy) = &store.enclave_policy {
        policy.measurements().iter().for_each(|it| row("accepted enclave", it.to_string()));
        policy.platforms().iter().for_each(|it| row("accepted platform", it.to_string()));
        policy.advisories().iter().for_each(|it| row("accepted advisory", it.to_string()));
        row("least evaluation", policy.min_tcb_evaluation().to_string());
    }
    if let Some(time) = store.rollback_accepted_at {
        row("rollback accepted", local_time(time));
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

/// Returns the exposure's name in JSON, and its description for people.
fn exposure(exposure: Exposure) -> (&'static str, &'static str) {
    match exposure {
        Exposure::Unshielded => ("unshielded", "an unshielded daemon"),
        Exposure::DroppedMeasurement => ("dropped_measurement", "an enclave no longer accepted"),
        Exposure::ReplacedOwnerKey => ("replaced_owner_key", "a former owner key"),
        Exposure::RaisedSecurityVersion => ("raised_security_version", "an older enclave"),
        Exposure::StricterTcb => ("stricter_tcb", "a machine with flaws no longer accepted"),
        Exposure::DroppedPlatform => ("dropped_platform", "a machine no longer accepted"),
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
        "platform": proof.platform.map(|it| it.to_string()),
        "tcb_evaluation": proof.tcb_evaluation,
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
    let policy = store.enclave_policy.as_ref();
    let measurements = policy.iter().flat_map(|policy| policy.measurements());
    json!({
        "id": store.id.to_string(),
        "mode": mode(store),
        "shielded": store.enclave_policy.is_some(),
        "measurements": json::strings(measurements),
        "platforms": json::strings(policy.iter().flat_map(|policy| policy.platforms())),
        "min_tcb_evaluation": policy.map(|policy| policy.min_tcb_evaluation()),
        "rollback_accepted_at": store.rollback_accepted_at.map(json::time),
        "owner_keys": json::strings(&store.owner_keys),
        "hosts": store.hosts,
        "generations": store.generations.iter().map(generation).collect::<Value>(),
    })
}
