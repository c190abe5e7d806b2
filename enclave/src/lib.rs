//! The trusted core as a static library for Intel's SGX SDK.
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

use sealstore_trusted::Core;

use crate::boundary::Refusal;

unsafe extern "C" {
    /// Defined by `build`, in the measured image.
    safe static sealstore_security_version: u16;
}

/// The only ECall.
#[unsafe(no_mangle)]
extern "C" fn sealstore_call_core(request_size: usize) -> u32 {
    call_core(request_size).map_or_else(|refusal| refusal as u32, |()| 0)
}

fn call_core(request_size: usize) -> Result<(), Refusal> {
    static CORE: spin::Once<Core> = spin::Once::new();
    let core = CORE.try_call_once(start)?;
    boundary::push(&core.call(boundary::pull(request_size)?))
}

fn start() -> Result<Core, Refusal> {
    // The measurement leaves out the signature, and anyone may sign. Without this check a host
    // could give old code any security version.
    if sgx_tse::rsgx_self_report().body.isv_svn != sealstore_security_version {
        return Err(Refusal::WrongSecurityVersion);
    }
    Ok(Core::new(Box::new(platform::Enclave)))
}
