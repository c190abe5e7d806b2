//! Which machines may hold a shielded store's keys, when the host picks the machine and its collateral.

use std::sync::Arc;

use sealstore_attestation::{AttestationError, TcbStatus, testing::MockAuthority};
use sealstore_client::{
    Client, EnclavePolicy, Exposure, Owner, PlatformId, StoreDetails, StoreSetup,
};
use sealstore_ecall::{Backend, BackendKind, CallError, EvidenceError, Host};
use sealstore_proto::Rope;
use sealstore_proto::v1::{Evidence, InProcessEvidence, evidence};
use sealstore_server::{Mode, Readiness};
use sealstore_tests::{Running, Site, restored};
use sealstore_trusted::{Core, Platform, PlatformError, SealingKey};

use crate::shielded::{Shielded, policy, refusal};

const FIRST: [u8; 16] = [0; 16];
const OTHER: [u8; 16] = [7; 16];

impl Shielded {
    /// Has later quotes come from a changed machine, or with other collateral.
    fn change(&mut self, change: impl FnOnce(MockAuthority) -> MockAuthority) {
        self.authority = Arc::new(change(MockAuthority::clone(&self.authority)));
    }

    /// Leaves the store with no keys that any machine can unseal.
    fn lose_sealed_keys(&self) {
        let mut sealed = self.site.files("store");
        sealed.retain(|file| file.file_name().unwrap().to_string_lossy().starts_with("sealed-"));
        assert!(!sealed.is_empty());
        sealed.iter().try_for_each(std::fs::remove_file).unwrap();
    }
}

async fn present(owner: &Owner) -> EnclavePolicy {
    owner.verify_key().await.unwrap().enclave_policy.unwrap()
}

/// The exposures of the generation before the newest, which itself must have none.
fn last_exposures(store: StoreDetails) -> (usize, Vec<Exposure>) {
    let [.., before, newest] = &store.generations[..] else { return (1, Vec::new()) };
    assert_eq!(newest.exposures, []);
    (store.generations.len(), before.exposures.clone())
}

#[tokio::test]
async fn a_quote_from_another_machine_gets_neither_backups_nor_keys() {
    let mut shielded = Shielded::new();
    let (running, owner, identity) = shielded.set_up().await;
    assert_eq!(present(&owner).await.platforms(), &[PlatformId::from(FIRST)].into());
    running.stop().await;

    shielded.change(|it| it.with_platform(OTHER.into()));
    let elsewhere = AttestationError::UnknownPlatform(OTHER.into());
    let (running, _) = shielded.run(1, Mode::Normal).await;
    assert_eq!(*refusal(shielded.connect(&running, &identity).await), elsewhere);
    running.stop().await;

    shielded.lose_sealed_keys();
    let (running, owner) = shielded.run(1, Mode::Normal).await;
    assert_eq!(*refusal(owner.recover(None).await), elsewhere);
    // A new policy that does not mention platforms must not drop the pin.
    assert_eq!(*refusal(owner.recover(Some(policy(&[1, 2]))).await), elsewhere);
    assert_eq!(running.daemon.readiness(), Readiness::Locked);

    let both = present(&owner).await.with_platforms([FIRST.into(), OTHER.into()]);
    assert_eq!(last_exposures(owner.recover(Some(both.clone())).await.unwrap()), (1, vec![]));
    let client = shielded.connect(&running, &identity).await.unwrap();
    assert_eq!(restored(&client, "data").await.unwrap(), b"data");
    let dropped = owner.set_enclave_policy(&both.with_platforms([OTHER.into()])).await.unwrap();
    assert_eq!(last_exposures(dropped), (2, vec![Exposure::DroppedPlatform]));
    running.stop().await;
}

#[tokio::test]
async fn the_host_cannot_go_back_to_an_earlier_tcb_evaluation() {
    let mut shielded = Shielded::new();
    shielded.change(|it| it.with_tcb_evaluation(19));
    let (running, owner, identity) = shielded.set_up().await;
    let pinned = present(&owner).await;
    assert_eq!(pinned.min_tcb_evaluation(), 19);
    let lowered = owner.set_enclave_policy(&pinned.with_min_tcb_evaluation(18)).await;
    assert!(lowered.unwrap_err().to_string().contains("can only rise"));
    running.stop().await;

    let mut visit = async |evaluation, status| {
        shielded.change(|it| it.with_tcb_evaluation(evaluation).with_tcb_status(status));
        let (running, _) = shielded.run(1, Mode::Normal).await;
        let options = shielded.options().remember_in(shielded.site.path("seen"));
        let connected = Client::connect(&running.url, &identity, options).await.map(drop);
        running.stop().await;
        connected
    };
    let old = |found, minimum| AttestationError::OldTcbEvaluation { found, minimum };
    assert_eq!(*refusal(visit(18, TcbStatus::UpToDate).await), old(18, 19));
    visit(19, TcbStatus::UpToDate).await.unwrap();
    // The machine fails the next evaluation, so its host tries the track that lags.
    let failed = refusal(visit(20, TcbStatus::OutOfDate).await);
    assert!(matches!(*failed, AttestationError::TcbStatus { .. }));
    assert_eq!(*refusal(visit(19, TcbStatus::UpToDate).await), old(19, 20));
    visit(20, TcbStatus::UpToDate).await.unwrap();
}

#[tokio::test]
async fn a_new_store_does_not_pin_an_evaluation_that_is_known_to_be_old_unless_its_owner_says_so() {
    let mut shielded = Shielded::new();
    shielded.change(|it| it.with_tcb_evaluation(20));
    let (running, _) = shielded.run(1, Mode::Normal).await;
    let verifier = shielded.authority.verifier().with_known_tcb_evaluation(21);
    let options = shielded.options().verifier(verifier);
    let owner = Owner::connect(&running.url, shielded.site.key.clone(), options).await.unwrap();
    let init = async |policy| owner.init(StoreSetup::default().shielded(policy)).await;
    let old = AttestationError::OldTcbEvaluation { found: 20, minimum: 21 };
    assert_eq!(*refusal(init(policy(&[1])).await), old);
    init(policy(&[1]).with_min_tcb_evaluation(20)).await.unwrap();
}

#[tokio::test]
async fn an_accepted_advisory_does_not_cover_the_next_one() {
    let mut shielded = Shielded::new();
    let flawed = |ids| {
        move |it: MockAuthority| {
            it.with_tcb_status(TcbStatus::SwHardeningNeeded).with_advisories(ids)
        }
    };
    shielded.change(flawed(&["INTEL-SA-00615"][..]));
    let (running, owner) = shielded.run(1, Mode::Normal).await;
    refusal(owner.init(StoreSetup::default().shielded(policy(&[1]))).await);
    let accepting = policy(&[1]).with_advisories(["INTEL-SA-00615".parse().unwrap()]);
    owner.init(StoreSetup::default().shielded(accepting)).await.unwrap();
    running.stop().await;

    shielded.change(flawed(&["INTEL-SA-00615", "INTEL-SA-00828"][..]));
    let (running, owner) = shielded.run(1, Mode::Normal).await;
    assert!(refusal(owner.attest().await).to_string().contains("INTEL-SA-00828"));
    running.stop().await;
}

#[tokio::test]
async fn whatever_a_stricter_policy_refuses_cannot_unseal_the_key_of_new_data() {
    type Edit = fn(EnclavePolicy) -> EnclavePolicy;
    let cases: [(Edit, Exposure); 4] = [
        (|it| it.with_min_security_version(1), Exposure::RaisedSecurityVersion),
        (|it| it.with_tcb_statuses([TcbStatus::UpToDate]).unwrap(), Exposure::StricterTcb),
        (|it| it.with_advisories([]), Exposure::StricterTcb),
        (|it| it.with_min_tcb_evaluation(2), Exposure::StricterTcb),
    ];
    for (edit, exposure) in cases {
        let mut shielded = Shielded::new();
        let (running, owner, _) = shielded.set_up().await;
        let lax = policy(&[1, 2]).with_advisories(["INTEL-SA-00615".parse().unwrap()]);
        let lax = lax.with_tcb_statuses([TcbStatus::UpToDate, TcbStatus::OutOfDate]).unwrap();
        assert_eq!(last_exposures(owner.set_enclave_policy(&lax).await.unwrap()), (1, vec![]));
        running.stop().await;

        shielded.change(|it| it.with_tcb_evaluation(2));
        let (running, owner) = shielded.run(2, Mode::Normal).await;
        owner.recover(None).await.unwrap();
        let stricter = owner.set_enclave_policy(&edit(present(&owner).await)).await.unwrap();
        assert_eq!(last_exposures(stricter), (2, vec![exposure]));
        running.stop().await;

        let (earlier, _) = shielded.run(1, Mode::Normal).await;
        assert_eq!(earlier.daemon.readiness(), Readiness::Locked);
        earlier.stop().await;
    }
}

/// Derives sealing keys as SGX does: for its own security version, or for a lower one.
struct Processor {
    host: Arc<dyn Host>,
    version: u8,
}

impl Platform for Processor {
    fn fill_random(&self, bytes: &mut [u8]) -> Result<(), PlatformError> {
        use ring::rand::{SecureRandom, SystemRandom};
        SystemRandom::new().fill(bytes).map_err(|_| PlatformError)
    }

    fn sealing_key(&self, request: Option<&[u8]>) -> Result<SealingKey, PlatformError> {
        let version = request.map_or(self.version, |request| request[0]);
        let (secret, is_outdated) = (vec![version; 16].into(), version < self.version);
        let key = SealingKey { secret, request: vec![version], is_outdated };
        (version <= self.version).then_some(key).ok_or(PlatformError)
    }

    fn report(&self, _: &[u8], _: &[u8; 64]) -> Result<Vec<u8>, PlatformError> {
        Ok(Vec::new())
    }

    fn call_host(&self, request: Rope) -> Result<Rope, PlatformError> {
        Ok(self.host.call_vectored(request))
    }
}

struct OnProcessor(Core, BackendKind);

impl Backend for OnProcessor {
    fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, CallError> {
        Ok(self.0.call(request.into()).into_vec())
    }

    fn kind(&self) -> BackendKind {
        self.1
    }

    fn quoting_target(&self) -> Result<Vec<u8>, EvidenceError> {
        Ok(Vec::new())
    }

    fn evidence(&self, _: Vec<u8>) -> Result<Evidence, EvidenceError> {
        Ok(Evidence { kind: Some(evidence::Kind::InProcess(InProcessEvidence {})) })
    }
}

async fn start_on(site: &Site, version: u8, kind: BackendKind) -> Running {
    let backend = move |host| -> Arc<dyn Backend> {
        Arc::new(OnProcessor(Core::new(Box::new(Processor { host, version })), kind))
    };
    site.start_with(site.options().backend(backend)).await
}

async fn unseals(site: &Site, version: u8, kind: BackendKind) -> bool {
    let running = start_on(site, version, kind).await;
    let is_ready = running.daemon.readiness() != Readiness::Locked;
    running.stop().await;
    is_ready
}

#[tokio::test]
async fn after_a_microcode_update_the_old_microcode_finds_nothing_to_unseal() {
    let site = Site::default();
    for (version, expected) in [(1, true), (1, true), (2, true), (1, false), (2, true)] {
        assert_eq!(unseals(&site, version, BackendKind::InProcess).await, expected, "{version}");
    }
}

#[tokio::test]
async fn the_simulators_public_key_alone_unseals_nothing() {
    let site = Site::default();
    assert!(unseals(&site, 1, BackendKind::Simulator).await);
    assert!(unseals(&site, 1, BackendKind::Simulator).await);
    std::fs::remove_dir_all(site.path("home")).unwrap();
    assert!(!unseals(&site, 1, BackendKind::Simulator).await);
}
