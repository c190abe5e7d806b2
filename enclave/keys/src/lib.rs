//! The enclave for a key server.

#![no_std]

use sealstore_key_server::KeyCore;
use spin::Once;

#[unsafe(no_mangle)]
extern "C" fn sealstore_call_core(request_size: usize) -> u32 {
    static PROGRAM: Once<KeyCore> = Once::new();
    sealstore_enclave::call(&PROGRAM, KeyCore::new, KeyCore::call, request_size)
}
