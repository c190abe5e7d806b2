//! Servers that pose as a store's daemon, with all that a host can know or once knew.

use std::sync::{Arc, Mutex};

use prost::Message;
use sealstore_authority::report_data;
use sealstore_client::{Client, Error, Owner, OwnerKey};
use sealstore_ecall::{
    Backend, BackendKind, CallError, EvidenceError, InProcess, MachineKey, Role,
};
use sealstore_proto::{
    internal::{CoreReply, HostView, core_reply::Reply},
    v1::{AttestRequest, Claims, Evidence, StoreState},
};
use sealstore_server::{Daemon, DaemonOptions};
use sealstore_tests::{Running, Site, boundary::PretendEnclave, restored};

use crate::shielded::Shielded;

/// A host that changes what its core answers.
struct Editing<B, F>(B, F);

impl<B: Backend, F: Fn(&mut Reply) + Send + Sync> Backend for Editing<B, F> {
    fn call(&self, request: Vec<u8>) -> Result<Vec<u8>, CallError> {
        let mut reply = CoreReply::decode(&self.0.call(request)?[..]).unwrap();
        reply.reply.iter_mut().for_each(&self.1);
        Ok(reply.encode_to_vec())
    }

    fn kind(&self) -> BackendKind {
        self.0.kind()
    }

    fn quoting_target(&self) -> Result<Vec<u8>, EvidenceError> {
        self.0.quoting_target()
    }

    fn evidence(&self, report: Vec<u8>) -> Result<Evidence, EvidenceError> {
        self.0.evidence(report)
    }
}

/// The last view that a core gave its host, with the keys of the outer TLS.
#[derive(Clone, Default)]
struct Loot(Arc<Mutex<HostView>>);

impl Loot {
    fn gather(&self) -> impl Fn(&mut Reply) + use<> {
        let loot = self.clone();
        move |reply| {
            if let Reply::HostView(view) = reply {
                *loot.0.lock().unwrap() = view.clone();
            }
        }
    }

    fn view(&self) -> HostView {
        self.0.lock().unwrap().clone()
    }
}

/// Shows `view` and the real daemon's claims, in the name of a core that has none of the store's keys.
fn pose(view: HostView, real: Claims, state: StoreState) -> impl Fn(&mut Reply) {
    move |reply| match reply {
        Reply::HostView(own) => *own = view.clone(),
        Reply::Attested(attested) => {
            let Claims { nonce, certificate, .. } =
                Claims::decode(attested.claims.clone()).unwrap();
            let claims = Claims { nonce, certificate, state: state.into(), ..real.clone() };
            attested.claims = claims.encode_to_vec().into();
            attested.report = report_data(&attested.claims).to_vec().into();
        }
        _ => {}
    }
}

async fn claims_of(daemon: &Daemon) -> Claims {
    let attested = daemon.attest(AttestRequest { nonce: vec![0; 32].into() }).await.unwrap();
    Claims::decode(attested.claims).unwrap()
}

fn in_process(site: &Site, edit: impl Fn(&mut Reply) + Send + Sync + 'static) -> DaemonOptions {
    let core = |host| InProcess::new(host, MachineKey::from_bytes([1; 32]));
    site.options().backend(move |host| Arc::new(Editing(core(host), edit)))
}

#[tokio::test]
async fn a_quote_that_is_forged_for_the_pinned_machine_is_not_enough() {
    let (shielded, loot) = (Shielded::new(), Loot::default());
    let (running, _, identity) = shielded.set_up().await;
    running.stop().await;
    let in_enclave = |site: &Site, edit: Box<dyn Fn(&mut Reply) + Send + Sync>| {
        let (authority, tap) = (shielded.authority.clone(), shielded.tap.clone());
        let core = move |host| PretendEnclave::new(Role::Store, host, authority, 1, tap);
        Daemon::open(site.options().backend(move |host| Arc::new(Editing(core(host), edit))))
    };
    let real =
        shielded.site.serve(in_enclave(&shielded.site, Box::new(loot.gather())).unwrap()).await;
    shielded.connect(&real, &identity).await.unwrap();

    let (site, claims) = (Site::default(), claims_of(&real.daemon).await);
    let posing = Box::new(pose(loot.view(), claims, StoreState::Ready));
    let impostor = site.serve(in_enclave(&site, posing).unwrap()).await;
    assert!(matches!(shielded.connect(&impostor, &identity).await, Err(Error::Impostor)));
}

#[tokio::test]
async fn the_outer_tls_key_from_before_an_exposure_passes_for_nobody() {
    let (mut site, loot) = (Site::default(), Loot::default());
    let running = site.start_with(in_process(&site, loot.gather())).await;
    let identity = running.enrol("web").await;
    let (client, stolen) = (running.connect(&identity).await, loot.view());
    client.backup("data", &b"data"[..]).await.unwrap();

    let new_key = OwnerKey::generate().unwrap();
    running.owner().await.replace_key(&new_key).await.unwrap();
    assert_ne!(loot.view().tls_key, stolen.tls_key);
    // Neither the identity's file nor its open connection is in the way.
    assert_eq!(restored(&client, "data").await.unwrap(), b"data");
    let claims = claims_of(&running.daemon).await;
    running.stop().await;

    // Even the real core is refused behind the old key.
    site.key = new_key;
    let stolen = HostView { tls_key: stolen.tls_key, ..loot.view() };
    let old_view = stolen.clone();
    let fronted = in_process(&site, move |reply| {
        if let Reply::HostView(view) = reply {
            *view = old_view.clone();
        }
    });
    let running = site.start_with(fronted).await;
    let connected = Client::connect(&running.url, &identity, Running::options()).await;
    assert!(matches!(connected, Err(Error::Impostor)));
    running.stop().await;

    // Nor does it get the keys by saying that it is locked.
    let other = Site::default();
    let posing = in_process(&other, pose(stolen, claims, StoreState::Locked));
    let impostor = other.serve(Daemon::open(posing).unwrap()).await;
    let connected = Client::connect(&impostor.url, &identity, Running::options()).await;
    assert!(matches!(connected, Err(Error::Impostor)));
    let owner = Owner::connect(&impostor.url, site.key.clone(), Running::options()).await.unwrap();
    assert!(matches!(owner.recover(None).await, Err(Error::UnprovenDaemon)));
}
