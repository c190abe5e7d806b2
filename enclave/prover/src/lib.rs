//! The enclave for a client's proofs of ownership.

#![no_std]

use sealstore_prover::Prover;
use spin::Once;

#[unsafe(no_mangle)]
extern "C" fn sealstore_call_core(request_size: usize) -> u32 {
    static PROGRAM: Once<Prover> = Once::new();
    sealstore_enclave::call(&PROGRAM, Prover::new, Prover::call, request_size)
}
