//! The cost of an ECall itself. The core is not open, so it decodes each request and refuses it.

use std::{env, path::Path, sync::Arc};

use criterion::{Criterion, Throughput};
use prost::Message;
use sealstore_ecall::{Backend, Host, InProcess, MachineKey, Role, Rope, Sgx};
use sealstore_proto::{
    internal::{CoreReply, Step, core_reply::Reply, core_request::Call},
    v1::ErrorCode,
};

use crate::data::{self, MIB};

struct NoStorage;

impl Host for NoStorage {
    fn call(&self, _request: Vec<u8>) -> Vec<u8> {
        Vec::new()
    }
}

pub(crate) fn run(criterion: &mut Criterion) {
    let in_process = InProcess::new(Arc::new(NoStorage), MachineKey::from_bytes([1; 32]));
    let mut backends: Vec<(&str, Box<dyn Backend>)> = vec![("in-process", Box::new(in_process))];
    if let Some(file) = env::var_os("SEALSTORE_BENCH_ENCLAVE") {
        let enclave = Sgx::load(Role::Store, Path::new(&file), Arc::new(NoStorage)).unwrap();
        backends.push(("enclave", Box::new(enclave)));
    }
    let mut group = criterion.benchmark_group("ecall");
    // In-process no byte of a payload is touched, so this counts calls.
    group.throughput(Throughput::Elements(1));
    for (size, length) in [("empty", 0), ("1MiB", MIB)] {
        let step = Step { input: vec![data::noise(1, length).into()], ..Default::default() };
        for (name, backend) in &backends {
            group.bench_function(format!("{size}/{name}"), |b| {
                b.iter(|| {
                    let reply = backend.call_vectored(Rope::from(Call::Step(step.clone())));
                    let reply = CoreReply::decode(reply.unwrap()).unwrap().reply;
                    assert!(matches!(reply, Some(Reply::Failure(it)) if it.code() == ErrorCode::Restarted));
                });
            });
        }
    }
    group.finish();
}
