//! Only a client that has a chunk may skip it. The proof enclave here is a pretence; the simulator's
//! tests have the real one.

use std::{fs, sync::Arc, time::SystemTime};

use bytes::Bytes;
use prost::Message;
use sealstore_attestation::testing::MockAuthority;
use sealstore_authority::{Context, Digest, SigningKey};
use sealstore_client::{Client, EnclavePolicy, Identity, ProofEnclave, Provers, Scheme};
use sealstore_ecall::{Backend, Host, Role};
use sealstore_proto::{
    internal::{self, CoreReply, CoreRequest, Rpc, core_reply::Reply, core_request::Call},
    v1::{self, ErrorCode, evidence, reply, request::Kind},
};
use sealstore_tests::{
    Running, Site,
    boundary::{PretendEnclave, Tap},
    data::{MIB, random},
    restored,
};
use tonic::Code;

use super::{
    change,
    raw::{Raw, key_of},
    sent, unique_bytes,
};

const ACCEPTED: u8 = 7;

struct NoHost;

impl Host for NoHost {
    fn call(&self, _: Vec<u8>) -> Vec<u8> {
        Vec::new()
    }
}

struct World {
    site: Site,
    running: Running,
    authority: Arc<MockAuthority>,
}

impl World {
    async fn new() -> Self {
        let (mut site, authority) =
            (Site::client_encrypted(), Arc::new(MockAuthority::new(SystemTime::now())));
        site.encryption.as_mut().unwrap().provers =
            Some(Provers::new(EnclavePolicy::new([[ACCEPTED; 32].into()]).unwrap()));
        let running = site.start_with(site.options().verifier(authority.verifier())).await;
        Self { site, running, authority }
    }

    fn enclave(&self, seed: u8) -> Arc<dyn Backend> {
        Arc::new(PretendEnclave::new(
            Role::Prover,
            Arc::new(NoHost),
            self.authority.clone(),
            seed,
            Tap::deaf(),
        ))
    }

    async fn proving(&self, identity: &Identity, enclave: Arc<dyn Backend>) -> Client {
        let options = Running::options().remember_in(self.site.path("seen"));
        let options = options.proof_enclave(ProofEnclave::from_backend(enclave));
        Client::connect(&self.running.url, identity, options).await.unwrap()
    }
}

#[tokio::test]
async fn a_second_tenant_with_an_accepted_enclave_sends_under_two_percent() {
    let (world, data) = (World::new().await, random(1, 9 * MIB));
    let (running, few) = (&world.running, &data[..MIB]);
    assert!(sent(&running.tenant("web").await, "data", &data).await > data.len());
    let (db, once) = (running.enrol("db").await, unique_bytes(running).await);
    // With no enclave, or with another, it is the daemon that finds the duplicates.
    assert!(sent(&running.connect(&db).await, "few", few).await > MIB);
    assert!(sent(&world.proving(&db, world.enclave(8)).await, "few", few).await > MIB);
    assert!(unique_bytes(running).await < once + 65_536);

    let client = world.proving(&db, world.enclave(ACCEPTED)).await;
    assert!(sent(&client, "data", &data).await < data.len() / 50);
    let mixed = [&data[..MIB], &random(2, MIB), &data[MIB..2 * MIB]].concat();
    assert!((MIB..MIB * 5 / 4).contains(&sent(&client, "mixed", &mixed).await));
    assert!(
        restored(&client, "data").await.unwrap() == data
            && restored(&client, "mixed").await.unwrap() == mixed
    );

    // A later start has its sealed key, and needs no evidence that the daemon would accept.
    let unknown = Arc::new(MockAuthority::new(SystemTime::now()));
    let later = PretendEnclave::new(Role::Prover, Arc::new(NoHost), unknown, ACCEPTED, Tap::deaf());
    assert!(sent(&world.proving(&db, Arc::new(later)).await, "few", few).await < MIB / 50);
    for file in world.site.files("seen").iter().filter(|file| file.ends_with("prover")) {
        fs::write(file, "00 00").unwrap();
    }
    assert!(sent(&world.proving(&db, world.enclave(ACCEPTED)).await, "few", few).await < MIB / 50);

    let owner = running.owner().await;
    owner.edit_policy(|policy| policy.set_privacy(Scheme::PerTenant.into())).await.unwrap();
    sent(&running.tenant("mail").await, "few", few).await;
    assert!(sent(&client, "few", few).await > MIB);
    assert!(sent(&client, "few", few).await < MIB / 50);
    change(running, |it| it.provers = None).await;
    assert!(sent(&client, "few", few).await > MIB);
    world.running.stop().await;
}

fn call(enclave: &dyn Backend, call: Call) -> Reply {
    let reply = enclave.call(CoreRequest { call: Some(call) }.encode_to_vec()).unwrap();
    CoreReply::decode(&reply[..]).unwrap().reply.unwrap()
}

fn chunk(content: &[u8]) -> Kind {
    let locks =
        v1::Locks { envelope: vec![1; 80].into(), lengths: vec![100], keys: vec![2; 50].into() };
    let (lengths, content) = (vec![content.len() as u32], content.to_vec().into());
    Kind::Chunks(v1::Chunks { content, lengths, lz4: false, locks: Some(locks) })
}

fn commit() -> Kind {
    Kind::Commit(v1::Commit { name: "raw".into(), ..Default::default() })
}

/// A tenant with an accepted enclave, which it drives as it likes.
struct Prober {
    key: SigningKey,
    enclave: Arc<dyn Backend>,
    sealed_key: Bytes,
    attested: v1::AttestReply,
}

impl Prober {
    async fn new(world: &World) -> Self {
        let (identity, enclave) = (world.running.enrol("prober").await, world.enclave(ACCEPTED));
        let attest = internal::AttestProver {
            store: identity.store().as_bytes().to_vec().into(),
            target: Bytes::new(),
        };
        let Reply::AttestedProver(made) = call(&*enclave, Call::AttestProver(attest)) else {
            panic!()
        };
        let internal::Attested { claims, report, .. } = made.attested.unwrap();
        let attested =
            v1::AttestReply { claims, evidence: Some(enclave.evidence(report.into()).unwrap()) };
        Self { key: key_of(&identity), enclave, sealed_key: made.sealed_key, attested }
    }

    /// An upload, and its challenge.
    async fn begin(&self, world: &World) -> (Raw, Bytes) {
        let warrant = world.running.daemon.vouch(self.attested.clone()).await.unwrap();
        let mut raw = Raw::start(&world.running.daemon, &self.key, Rpc::Upload).await;
        let Ok(reply::Kind::Challenge(challenge)) = raw.call(Kind::BeginProofs(warrant)).await
        else {
            panic!()
        };
        (raw, challenge)
    }

    fn prove(&self, challenge: &Bytes, chunk: &[u8]) -> v1::Signed {
        let (sealed_key, challenge, chunks) =
            (self.sealed_key.clone(), challenge.clone(), vec![chunk.to_vec().into()]);
        let Reply::Proof(proof) =
            call(&*self.enclave, Call::Prove(internal::Prove { sealed_key, challenge, chunks }))
        else {
            panic!()
        };
        proof
    }
}

async fn store(world: &World, content: &[u8]) -> v1::Snapshot {
    let key = key_of(&world.running.enrol("victim").await);
    let mut raw = Raw::start(&world.running.daemon, &key, Rpc::Upload).await;
    raw.send(chunk(content));
    let Ok(reply::Kind::Snapshot(snapshot)) = raw.call(commit()).await else { panic!() };
    snapshot
}

#[tokio::test]
async fn a_fingerprint_alone_neither_tells_nor_fetches_anything() {
    let (world, [stored, absent]) = (World::new().await, [1, 2].map(|seed| random(seed, 100)));
    store(&world, &stored).await;
    let (prober, refused) = (Prober::new(&world).await, Err(ErrorCode::BadProof));
    for (content, is_stored) in [(&stored, 1), (&absent, 0)] {
        let fingerprint = Digest::of(&[content]);
        let body = |challenge: &[u8]| Bytes::from([challenge, fingerprint.as_bytes()].concat());
        let own = |challenge: &[u8]| Context::Proof.sign(body(challenge), &[&prober.key]).unwrap();

        let mut unwarranted = Raw::start(&world.running.daemon, &prober.key, Rpc::Upload).await;
        let forged = Kind::BeginProofs(v1::Warrant { token: vec![0; 149].into() });
        assert_eq!(unwarranted.call(forged).await, Ok(reply::Kind::Challenge(Bytes::new())));
        assert_eq!(unwarranted.call(Kind::Offer(own(&[]))).await, refused);
        let (mut raw, challenge) = prober.begin(&world).await;
        assert_eq!(raw.call(Kind::Offer(own(&challenge))).await, refused);
        let (mut raw, challenge) = prober.begin(&world).await;
        let swapped = v1::Signed { body: body(&challenge), ..prober.prove(&challenge, b"other") };
        assert_eq!(raw.call(Kind::Offer(swapped)).await, refused);
        // The enclave hashes what it is given, so this asks for another chunk.
        let (mut raw, challenge) = prober.begin(&world).await;
        let hashed = raw.call(Kind::Offer(prober.prove(&challenge, fingerprint.as_bytes()))).await;
        assert_eq!(hashed, Ok(reply::Kind::Stored(vec![0].into())));
        raw.send(chunk(&[]));
        assert_eq!(raw.call(commit()).await, refused);

        let (mut raw, challenge) = prober.begin(&world).await;
        let proof = prober.prove(&challenge, content);
        assert_eq!(
            raw.call(Kind::Offer(proof.clone())).await,
            Ok(reply::Kind::Stored(vec![is_stored].into()))
        );
        assert_eq!(prober.begin(&world).await.0.call(Kind::Offer(proof)).await, refused);
    }

    let own_key = v1::ProverClaims {
        key: prober.key.public().as_bytes().to_vec().into(),
        ..v1::ProverClaims::decode(prober.attested.claims.clone()).unwrap()
    };
    let mut report = vec![ACCEPTED; 432];
    report[320..384].copy_from_slice(&sealstore_authority::report_data(&prober.attested.claims));
    let simulated = evidence::Kind::Simulator(v1::SimulatorEvidence { report: report.into() });
    let simulated = v1::AttestReply {
        evidence: Some(v1::Evidence { kind: Some(simulated) }),
        ..prober.attested.clone()
    };
    let borrowed =
        v1::AttestReply { claims: own_key.encode_to_vec().into(), ..prober.attested.clone() };
    for attested in [borrowed, simulated.clone()] {
        assert_eq!(
            world.running.daemon.vouch(attested).await.unwrap_err().code(),
            Code::PermissionDenied
        );
    }
    change(&world.running, |it| it.provers.as_mut().unwrap().allows_simulator = true).await;
    world.running.daemon.vouch(simulated).await.unwrap();
    world.running.stop().await;
}

#[tokio::test]
async fn what_an_offer_has_found_outlives_a_collection() {
    let (world, content) = (World::new().await, random(1, 100));
    let (snapshot, prober) = (store(&world, &content).await, Prober::new(&world).await);
    let (mut raw, challenge) = prober.begin(&world).await;
    let offered = raw.call(Kind::Offer(prober.prove(&challenge, &content))).await;
    assert_eq!(offered, Ok(reply::Kind::Stored(vec![1].into())));

    let options = Running::options().tenant("victim");
    let owner =
        sealstore_client::Owner::connect(&world.running.url, world.site.key.clone(), options)
            .await
            .unwrap();
    let owner = owner.client().await.unwrap();
    let listed = owner.snapshots().await.unwrap().remove(0);
    assert_eq!(listed.id.to_bytes()[..], snapshot.id);
    owner.forget(&[listed.id]).await.unwrap();
    assert_eq!(owner.gc().now(true).max_waste_percent(0).await.unwrap().purged_snapshots, 1);

    raw.send(chunk(&[]));
    raw.call(commit()).await.unwrap();
    let report = owner.check().await.unwrap();
    assert!(report.is_clean() && report.checked_snapshots == 1);
    drop(raw);
    world.running.stop().await;
}
