//! Tests that build the real enclave and load it in the simulator.

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::sync::LazyLock;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use prost::Message;
use sealstore_authority::SigningKey;
use sealstore_proto::internal::{
    Attest, Begin, CoreReply, CoreRequest, HostReply, ObjectIds, Open, Rpc, Settings, core_reply,
    core_request, host_reply,
};
use sealstore_proto::v1::Claims;

use super::*;
use crate::{InProcess, MAX_MESSAGE_BYTES, MachineKey, measure};

const THREADS: usize = 2;

struct Built {
    image: Vec<u8>,
    printed_measurement: String,
}

static FIRST: LazyLock<Built> = LazyLock::new(|| build("simulator", 1));
static SECOND: LazyLock<Built> = LazyLock::new(|| build("simulator", 2));

fn build(mode: &str, security_version: u16) -> Built {
    let out = tempfile::NamedTempFile::new().unwrap();
    let options =
        format!("--heap-mib 512 --threads {THREADS} --security-version {security_version}");
    let output =
        Command::new(PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("../../enclave/build"))
            .args([mode.as_ref(), "--out".as_ref(), out.path().as_os_str()])
            .args(options.split(' '))
            .output()
            .unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let printed_measurement = String::from_utf8(output.stdout).unwrap().trim().to_owned();
    Built { image: fs::read(out.path()).unwrap(), printed_measurement }
}

impl Built {
    fn file(&self) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, &self.image).unwrap();
        file
    }

    /// The file is gone afterwards, which a lost enclave has to survive.
    fn load(&self, host: impl Host + 'static) -> Sgx {
        Sgx::load(Role::Store, self.file().path(), Arc::new(host)).unwrap()
    }
}

/// An empty store, whose reply to each request starts with what the function returns.
struct EmptyStore<F>(F);

impl<F: Fn() -> Vec<u8> + Send + Sync> Host for EmptyStore<F> {
    fn call(&self, _request: Vec<u8>) -> Vec<u8> {
        let reply = HostReply { reply: Some(host_reply::Reply::Ids(ObjectIds::default())) };
        [self.0(), reply.encode_to_vec()].concat()
    }
}

/// A field that no message has. A reader must skip all of it to find what follows.
fn padding(bytes: usize) -> Vec<u8> {
    let mut field = Vec::new();
    prost::encoding::bytes::encode(1000, &vec![0xff; bytes], &mut field);
    field
}

fn request(call: core_request::Call) -> Vec<u8> {
    CoreRequest { call: Some(call) }.encode_to_vec()
}

fn open() -> Vec<u8> {
    let settings = Settings {
        zstd_level: 3,
        upkeep_zstd_level: 9,
        frame_bytes: 256 << 10,
        cache_bytes: 64 << 20,
        frequent_chunks: 1024,
        max_sessions: 4,
        ..Settings::default()
    };
    let expected_owner = vec![1; 32].into();
    request(core_request::Call::Open(Open {
        settings: Some(settings),
        expected_owner,
        ..Default::default()
    }))
}

fn attest() -> Vec<u8> {
    request(core_request::Call::Attest(Attest { nonce: vec![2; 32].into(), ..Attest::default() }))
}

fn ask(core: &dyn Backend, request: Vec<u8>) -> core_reply::Reply {
    CoreReply::decode(&core.call(request).unwrap()[..]).unwrap().reply.unwrap()
}

fn opens(core: &dyn Backend) -> bool {
    matches!(ask(core, open()), core_reply::Reply::HostView(_))
}

fn report(core: &dyn Backend) -> Option<Vec<u8>> {
    match ask(core, attest()) {
        core_reply::Reply::Attested(attested) => Some(attested.report.into()),
        _ => None,
    }
}

#[test]
#[cfg_attr(not(sgx_sdk), ignore = "needs SGX_SDK")]
fn two_enclaves_report_the_measurements_that_their_builds_printed() {
    let cores = [&*FIRST, &*SECOND].map(|built| (built, built.load(EmptyStore(Vec::new))));
    assert_ne!(FIRST.printed_measurement, SECOND.printed_measurement);
    for (built, core) in &cores {
        assert_eq!((core.kind(), core.info().debug), (BackendKind::Simulator, false));
        assert!(opens(core));
        let Some(Kind::Simulator(evidence)) = core.evidence(report(core).unwrap()).unwrap().kind
        else {
            panic!("the simulator must give its own kind of evidence");
        };
        assert_eq!(hex::encode(&evidence.report[64..96]), built.printed_measurement);
        assert_eq!(hex::encode(core.info().measurement), built.printed_measurement);
    }
}

#[test]
#[cfg_attr(not(sgx_sdk), ignore = "needs SGX_SDK")]
fn an_enclave_neither_offers_nor_begins_a_plain_session() {
    let core = FIRST.load(EmptyStore(Vec::new));
    assert!(opens(&core));
    let core_reply::Reply::Attested(attested) = ask(&core, attest()) else { panic!("no claims") };
    assert!(!Claims::decode(attested.claims).unwrap().has_plain_sessions);
    let begins = |core: &dyn Backend, plain_client: &[u8]| {
        let begin = Begin { rpc: Rpc::Upload.into(), plain_client: plain_client.to_vec().into() };
        matches!(
            ask(core, request(core_request::Call::Begin(begin))),
            core_reply::Reply::Session(_)
        )
    };
    let key = SigningKey::generate().unwrap().public();
    assert!(begins(&core, &[]) && !begins(&core, key.as_bytes()));
    let unshielded =
        InProcess::new(Arc::new(EmptyStore(Vec::new)), MachineKey::from_bytes([1; 32]));
    assert!(opens(&unshielded) && begins(&unshielded, key.as_bytes()));
}

#[test]
#[cfg_attr(not(sgx_sdk), ignore = "needs SGX_SDK")]
fn a_hardware_enclave_never_runs_in_the_simulator() {
    let built = build("hardware", 7);
    let info = measure(built.file().path()).unwrap();
    assert_eq!((info.kind, info.security_version, info.debug), (BackendKind::Hardware, 7, false));
    assert_eq!(hex::encode(info.measurement), built.printed_measurement);
    let refused = Runtime::simulator().unwrap().create(&built.image);
    assert!(matches!(refused, Err(LoadError::Refused { .. })));
}

#[test]
#[cfg_attr(not(sgx_sdk), ignore = "needs SGX_SDK")]
fn callers_wait_while_every_slot_is_taken() {
    let (entered, has_entered) = mpsc::channel();
    let door = Arc::new(Mutex::new(()));
    let host_door = Arc::clone(&door);
    let core = FIRST.load(EmptyStore(move || {
        let _ = entered.send(());
        drop(lock(&host_door));
        Vec::new()
    }));
    let answered = AtomicUsize::new(0);
    thread::scope(|scope| {
        // One call stays inside, and many share the slot that is left.
        let shut = lock(&door);
        let opening = scope.spawn(|| opens(&core));
        has_entered.recv().unwrap();
        for _ in 0..12 * THREADS {
            scope.spawn(|| {
                for _ in 0..20 {
                    assert!(!core.call(padding(1 << 20)).unwrap().is_empty());
                    answered.fetch_add(1, SeqCst);
                }
            });
        }
        thread::sleep(Duration::from_millis(100));
        drop(shut);
        assert!(opening.join().unwrap());
    });
    assert_eq!(answered.into_inner(), 12 * THREADS * 20);
}

#[test]
#[cfg_attr(not(sgx_sdk), ignore = "needs SGX_SDK")]
fn the_largest_messages_cross_and_larger_ones_are_refused() {
    let large = || padding(MAX_MESSAGE_BYTES - 100);
    let core = FIRST.load(EmptyStore(large));
    assert!(matches!(ask(&core, [large(), open()].concat()), core_reply::Reply::HostView(_)));
    let refused = core.call(vec![0; MAX_MESSAGE_BYTES + 1]);
    assert!(matches!(refused, Err(CallError::TooLarge { .. })));
    assert!(!opens(&FIRST.load(EmptyStore(|| padding(MAX_MESSAGE_BYTES)))));
}

#[test]
#[cfg_attr(not(sgx_sdk), ignore = "needs SGX_SDK")]
fn a_lost_enclave_comes_back_new() {
    let core = FIRST.load(EmptyStore(Vec::new));
    for _ in 0..2 {
        assert!(report(&core).is_none());
        assert!(opens(&core));
        assert_eq!(report(&core).unwrap()[64..96], core.info().measurement);
        core.current().unwrap().destroy();
        assert!(matches!(core.call(attest()), Err(CallError::Lost)));
    }
}

#[test]
#[cfg_attr(not(sgx_sdk), ignore = "needs SGX_SDK")]
fn a_panic_of_the_host_reaches_the_caller() {
    let core = FIRST.load(EmptyStore(|| -> Vec<u8> { panic!("the host failed") }));
    thread::scope(|scope| assert!(scope.spawn(|| core.call(open())).join().is_err()));
    let plain = InProcess::new(Arc::new(EmptyStore(Vec::new)), MachineKey::from_bytes([0; 32]));
    assert_eq!(core.call(Vec::new()).unwrap(), plain.call(Vec::new()).unwrap());
}

#[test]
#[cfg_attr(not(sgx_sdk), ignore = "needs SGX_SDK")]
fn signing_again_cannot_raise_the_security_version() {
    let folder = tempfile::tempdir().unwrap();
    let config = "<EnclaveConfiguration><ProdID>0x5301</ProdID><ISVSVN>9</ISVSVN>\
                  </EnclaveConfiguration>";
    fs::write(folder.path().join("config"), config).unwrap();
    fs::write(folder.path().join("old"), &FIRST.image).unwrap();
    let sign = r#"openssl genrsa -3 -out key 3072 &&
        "$SGX_SDK/bin/x64/sgx_sign" sign -resign -enclave old -config config -key key -out new"#;
    let output = Command::new("sh").args(["-c", sign]).current_dir(&folder).output().unwrap();
    assert!(output.status.success(), "{output:?}");
    let core =
        Sgx::load(Role::Store, &folder.path().join("new"), Arc::new(EmptyStore(Vec::new))).unwrap();
    assert_eq!(core.info().security_version, 9);
    assert!(matches!(core.call(open()), Err(CallError::WrongSecurityVersion)));
}

#[test]
fn other_files_are_refused_by_name() {
    let load =
        |path: &Path| Sgx::load(Role::Store, path, Arc::new(EmptyStore(Vec::new))).err().unwrap();
    let folder = tempfile::tempdir().unwrap();
    assert!(matches!(load(&folder.path().join("missing")), LoadError::Read { .. }));
    assert!(matches!(load(&std::env::current_exe().unwrap()), LoadError::NotAnEnclave { .. }));
}
