//! What the three enclaves need to run on Intel's SGX SDK. `store/`, `keys/` and `prover/` each
//! join it with one program, as a static library.
//!
//! This crate adds the boundary, the processor's keys and what `std` would have provided. It never
//! touches the host's memory: the bridges made from `boundary.edl` copy every buffer.

#![no_std]

extern crate alloc;

mod boundary;
mod cpu;
mod heap;
mod memory;
mod panic;
mod platform;
mod random;
mod sealing;

use alloc::boxed::Box;

use sealstore_boundary::Platform;
use sealstore_proto::Rope;
use spin::Once;

use crate::boundary::Refusal;

unsafe extern "C" {
    /// Defined by `build`, in the measured image.
    safe static sealstore_security_version: u16;
}

/// Answers one ECall with `program`, which `new` makes at the first call. Returns 0, or the number of
/// the reason why the call failed.
pub fn call<T>(
    program: &Once<T>,
    new: impl FnOnce(Box<dyn Platform>) -> T,
    answer: impl FnOnce(&T, Rope) -> Rope,
    request_size: usize,
) -> u32 {
    let answered = program
        .try_call_once(|| platform().map(new))
        .and_then(|program| boundary::push(answer(program, boundary::pull(request_size)?)));
    answered.map_or_else(|refusal| refusal as u32, |()| 0)
}

fn platform() -> Result<Box<dyn Platform>, Refusal> {
    // The measurement leaves out the signature, and anyone may sign. Without this check a host
    // could give old code any security version.
    if sgx_tse::rsgx_self_report().body.isv_svn != sealstore_security_version {
        return Err(Refusal::WrongSecurityVersion);
    }
    Ok(Box::new(platform::Enclave))
}
