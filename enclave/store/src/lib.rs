//! The enclave for a store's daemon.

#![no_std]

use sealstore_trusted::Core;
use spin::Once;

#[unsafe(no_mangle)]
extern "C" fn sealstore_call_core(request_size: usize) -> u32 {
    static PROGRAM: Once<Core> = Once::new();
    sealstore_enclave::call(&PROGRAM, Core::new, Core::call, request_size)
}
