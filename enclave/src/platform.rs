//! The core's surroundings inside an enclave.

use alloc::vec::Vec;
use core::mem::transmute;

use sealstore_boundary::{Platform, PlatformError, SealingKey};
use sealstore_proto::Rope;
use sgx_types::{sgx_report_data_t, sgx_report_t, sgx_target_info_t};

use crate::{boundary, random, sealing};

type TargetBytes = [u8; size_of::<sgx_target_info_t>()];
type ReportBytes = [u8; size_of::<sgx_report_t>()];

pub(crate) struct Enclave;

impl Platform for Enclave {
    fn fill_random(&self, bytes: &mut [u8]) -> Result<(), PlatformError> {
        random::fill(bytes)
    }

    fn sealing_key(&self, request: Option<&[u8]>) -> Result<SealingKey, PlatformError> {
        sealing::key(request)
    }

    fn report(&self, target: &[u8], data: &[u8; 64]) -> Result<Vec<u8>, PlatformError> {
        let target: TargetBytes = match target {
            [] => [0; _],
            bytes => bytes.try_into().map_err(|_| PlatformError)?,
        };
        // SAFETY: the structure is integers only, so any bytes are a value of it.
        let target = unsafe { transmute::<TargetBytes, sgx_target_info_t>(target) };
        let report = sgx_tse::rsgx_create_report(&target, &sgx_report_data_t { d: *data })
            .map_err(|_| PlatformError)?;
        // SAFETY: the structure is integers only, with no padding.
        Ok(unsafe { transmute::<sgx_report_t, ReportBytes>(report) }.to_vec())
    }

    fn call_host(&self, request: Rope) -> Result<Rope, PlatformError> {
        boundary::call_host(request).map_err(|_| PlatformError)
    }
}
