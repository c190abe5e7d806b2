//! Keys that only this enclave on this processor can derive.
//!
//! A stored request holds the CPU's security version and a random key id, and nothing else. What
//! the key is bound to is fixed here, so a host cannot ask for a key that other code could derive.

use alloc::vec::Vec;

use ring::hmac;
use sealstore_boundary::{PlatformError, SealingKey};
use sgx_types::{
    SGX_FLAGS_DEBUG, SGX_FLAGS_MODE64BIT, SGX_KEYPOLICY_MRENCLAVE, SGX_KEYSELECT_SEAL,
    TSEAL_DEFAULT_FLAGSMASK, TSEAL_DEFAULT_MISCMASK, sgx_attributes_t, sgx_cpu_svn_t, sgx_key_id_t,
    sgx_key_request_t,
};
use zeroize::Zeroizing;

use crate::random;

/// The attributes that the key depends on. Intel's default leaves out the 64-bit one, and the
/// measurement covers no attribute. So a host could sign these very pages as a 32-bit enclave, in
/// which the same bytes are other instructions, and that enclave would derive our key.
const BOUND_FLAGS: u64 = TSEAL_DEFAULT_FLAGSMASK | SGX_FLAGS_MODE64BIT;

const _: () = assert!(BOUND_FLAGS & SGX_FLAGS_DEBUG != 0);
const _: () = assert!(BOUND_FLAGS & SGX_FLAGS_MODE64BIT != 0);

pub(crate) fn key(stored: Option<&[u8]>) -> Result<SealingKey, PlatformError> {
    let request = stored.map_or_else(fresh_request, |stored| Ok(stored.to_vec()))?;
    let (cpu_svn, key_id) = request.split_first_chunk().ok_or(PlatformError)?;
    let full_request = sgx_key_request_t {
        key_name: SGX_KEYSELECT_SEAL,
        key_policy: SGX_KEYPOLICY_MRENCLAVE,
        isv_svn: crate::sealstore_security_version,
        // The processor refuses a version above its own.
        cpu_svn: sgx_cpu_svn_t { svn: *cpu_svn },
        attribute_mask: sgx_attributes_t { flags: BOUND_FLAGS, xfrm: 0 },
        key_id: sgx_key_id_t { id: key_id.try_into().map_err(|_| PlatformError)? },
        misc_mask: TSEAL_DEFAULT_MISCMASK,
        ..Default::default()
    };
    let secret = Zeroizing::new(sgx_tse::rsgx_get_key(&full_request).map_err(|_| PlatformError)?);
    // The processor has just accepted that version, so if it is not its own, it is lower.
    let is_outdated = *cpu_svn != sgx_tse::rsgx_self_report().body.cpu_svn.svn;
    Ok(SealingKey { secret: Zeroizing::new(secret.to_vec()), request, is_outdated })
}

fn fresh_request() -> Result<Vec<u8>, PlatformError> {
    let mut key_id = sgx_key_id_t::default().id;
    random::fill(&mut key_id)?;
    Ok([&sgx_tse::rsgx_self_report().body.cpu_svn.svn[..], &key_id].concat())
}

/// What the simulator derives its keys with, in place of the AES-CMAC of Intel's crypto library.
/// Its base key is public, so any keyed hash will do. A hardware build leaves this out.
#[unsafe(no_mangle)]
unsafe extern "C" fn sealstore_simulator_mac(
    key: &[u8; 16],
    message: *const u8,
    size: u32,
    mac: *mut u8,
) -> u32 {
    // SAFETY: the simulator passes `size` bytes, and room for a MAC of 16.
    unsafe {
        let message = core::slice::from_raw_parts(message, size as usize);
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), message);
        mac.copy_from_nonoverlapping(tag.as_ref().as_ptr(), 16);
    }
    0
}
