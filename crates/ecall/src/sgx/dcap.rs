//! Quotes and collateral from Intel's DCAP libraries, loaded when first needed.

use std::mem::ManuallyDrop;
use std::sync::{Arc, Mutex, OnceLock};
use std::{ptr, slice};

use libloading::Library;
use sealstore_proto::v1::{Collateral, DcapEvidence};
use sgx_types::sgx_target_info_t;

use super::cache::Cache;
use super::collateral::Parts;
use super::{Report, lock};
use crate::EvidenceError;

type Target = [u8; size_of::<sgx_target_info_t>()];

/// `SGX_QL_NETWORK_ERROR`, which Intel's provider also returns when it cannot load libcurl.
const NETWORK_ERROR: u32 = 0xe019;

/// Gives bytes the alignment of the C structure that they hold.
#[repr(C, align(8))]
struct Aligned<T>(T);

/// `sgx_ql_qve_collateral_t`. The one in `sgx_types` is from before `tee_type` was added.
#[repr(C)]
struct RawCollateral {
    version: u32,
    tee_type: u32,
    parts: [RawPart; 7],
}

#[repr(C)]
struct RawPart {
    bytes: *const u8,
    size: u32,
}

/// From `sgx_dcap_ql_wrapper.h` and `sgx_dcap_quoteverify.h`.
#[derive(Clone, Copy)]
struct Functions {
    get_target: unsafe extern "C" fn(*mut Aligned<Target>) -> u32,
    get_quote_size: unsafe extern "C" fn(*mut u32) -> u32,
    get_quote: unsafe extern "C" fn(*const Aligned<Report>, u32, *mut u8) -> u32,
    get_collateral: unsafe extern "C" fn(*const u8, u32, *mut *mut RawCollateral, *mut u32) -> u32,
    free_collateral: unsafe extern "C" fn(*mut RawCollateral) -> u32,
    /// Ours, not Intel's: says whether the provider can load libcurl.
    has_curl: fn() -> bool,
}

impl Functions {
    fn check(&self, function: &'static str, status: u32) -> Result<(), EvidenceError> {
        match status {
            0 => Ok(()),
            NETWORK_ERROR if !(self.has_curl)() => Err(EvidenceError::NoCurl),
            _ => Err(EvidenceError::Library { function, status }),
        }
    }

    fn fetch(&self, quote: &[u8], size: u32) -> Result<Collateral, EvidenceError> {
        let (mut raw, mut raw_size) = (ptr::null_mut(), 0);
        // SAFETY: the quote has `size` bytes, and the function writes a pointer and a number.
        let status =
            unsafe { (self.get_collateral)(quote.as_ptr(), size, &raw mut raw, &raw mut raw_size) };
        self.check("tee_qv_get_collateral", status)?;
        // SAFETY: on success the structure and its parts are ours until we free them, and the
        // result borrows nothing from them.
        unsafe {
            let parts = &raw.as_ref().ok_or(EvidenceError::BadCollateral("header"))?.parts;
            let collateral = Parts(parts.each_ref().map(|part| match part.bytes.is_null() {
                true => &[][..],
                false => slice::from_raw_parts(part.bytes, part.size as usize),
            }))
            .decode();
            (self.free_collateral)(raw);
            collateral
        }
    }
}

pub(super) struct Quoter {
    functions: Functions,
    /// The library keeps one attestation key for the process, and a quote takes two calls.
    quoting: Mutex<()>,
    collateral: Arc<Cache>,
}

impl Quoter {
    /// A failure is not remembered, so installing the libraries needs no restart.
    pub(super) fn installed() -> Result<&'static Self, EvidenceError> {
        static LOADED: OnceLock<Quoter> = OnceLock::new();
        if let Some(quoter) = LOADED.get() {
            return Ok(quoter);
        }
        let functions = load().map_err(|error| EvidenceError::NoLibrary(error.to_string()))?;
        Ok(LOADED.get_or_init(|| Self::new(functions)))
    }

    fn new(functions: Functions) -> Self {
        Self { functions, quoting: Mutex::default(), collateral: Cache::new() }
    }

    pub(super) fn target(&self) -> Result<Vec<u8>, EvidenceError> {
        let _alone = lock(&self.quoting);
        let mut target = Aligned([0; _]);
        // SAFETY: the buffer has the size and alignment of an `sgx_target_info_t`.
        let status = unsafe { (self.functions.get_target)(&raw mut target) };
        self.functions.check("sgx_qe_get_target_info", status)?;
        Ok(target.0.to_vec())
    }

    pub(super) fn evidence(&self, report: &Report) -> Result<DcapEvidence, EvidenceError> {
        let (quote, size) = self.quote(report)?;
        let (functions, copy) = (self.functions, quote.clone());
        let collateral = self.collateral.get(move || functions.fetch(&copy, size))?;
        Ok(DcapEvidence { quote: quote.into(), collateral: Some(collateral) })
    }

    fn quote(&self, report: &Report) -> Result<(Vec<u8>, u32), EvidenceError> {
        let _alone = lock(&self.quoting);
        let mut size = 0;
        // SAFETY: the function writes one number.
        let status = unsafe { (self.functions.get_quote_size)(&raw mut size) };
        self.functions.check("sgx_qe_get_quote_size", status)?;
        let mut quote = vec![0; size as usize];
        // SAFETY: the report is a whole `sgx_report_t`, and the buffer has `size` bytes.
        let status =
            unsafe { (self.functions.get_quote)(&Aligned(*report), size, quote.as_mut_ptr()) };
        self.functions.check("sgx_qe_get_quote", status).map(|()| (quote, size))
    }
}

fn load() -> Result<Functions, libloading::Error> {
    // SAFETY: the libraries are Intel's, the fields have the types of their headers, and they are
    // never unloaded.
    unsafe {
        let quoting = ManuallyDrop::new(Library::new("libsgx_dcap_ql.so.1")?);
        let verifying = ManuallyDrop::new(Library::new("libsgx_dcap_quoteverify.so.1")?);
        Ok(Functions {
            get_target: *quoting.get(b"sgx_qe_get_target_info")?,
            get_quote_size: *quoting.get(b"sgx_qe_get_quote_size")?,
            get_quote: *quoting.get(b"sgx_qe_get_quote")?,
            get_collateral: *verifying.get(b"tee_qv_get_collateral")?,
            free_collateral: *verifying.get(b"tee_qv_free_collateral")?,
            has_curl,
        })
    }
}

/// Tries the names that Intel's provider tries.
fn has_curl() -> bool {
    ["libcurl.so", "libcurl.so.4"].into_iter().any(|name| {
        // SAFETY: the provider has just loaded this library or tried to, and it is never unloaded.
        unsafe { Library::new(name) }.map(ManuallyDrop::new).is_ok()
    })
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

    use super::super::collateral::tests::SAMPLE;
    use super::*;

    static FREED: AtomicU32 = AtomicU32::new(0);

    const STAND_INS: Functions = Functions {
        get_target: get_target::<0xe035>,
        get_quote_size,
        get_quote,
        get_collateral: get,
        free_collateral,
        has_curl: || true,
    };

    unsafe extern "C" fn get_target<const STATUS: u32>(_: *mut Aligned<Target>) -> u32 {
        STATUS
    }

    unsafe extern "C" fn get_quote_size(size: *mut u32) -> u32 {
        // SAFETY: the caller passes a number to fill in.
        unsafe { *size = 400 };
        0
    }

    unsafe extern "C" fn get_quote(report: *const Aligned<Report>, size: u32, to: *mut u8) -> u32 {
        // SAFETY: the size is ours, which is less than a report's.
        unsafe { to.copy_from(report.cast(), size as usize) };
        0
    }

    unsafe extern "C" fn get(
        _: *const u8,
        _: u32,
        to: *mut *mut RawCollateral,
        _: *mut u32,
    ) -> u32 {
        let parts = SAMPLE.map(|part| RawPart { bytes: part.as_ptr(), size: part.len() as u32 });
        // SAFETY: the caller passes a pointer to fill in.
        unsafe { *to = Box::into_raw(Box::new(RawCollateral { version: 3, tee_type: 0, parts })) };
        0
    }

    unsafe extern "C" fn free_collateral(raw: *mut RawCollateral) -> u32 {
        // SAFETY: `get` made it.
        drop(unsafe { Box::from_raw(raw) });
        FREED.fetch_add(1, Relaxed);
        0
    }

    #[test]
    fn drives_the_libraries_and_fetches_collateral_once() {
        let quoter = Quoter::new(STAND_INS);
        assert!(quoter.target().unwrap_err().to_string().contains("sgx_prv"));
        for byte in [1, 2] {
            let evidence = quoter.evidence(&[byte; _]).unwrap();
            assert_eq!(evidence.quote[..], [byte; 400]);
            assert_eq!(evidence.collateral, Parts(SAMPLE).decode().ok());
        }
        assert_eq!(FREED.load(Relaxed), 1);
    }

    #[test]
    fn an_error_names_its_cause() {
        fn said<const STATUS: u32>(has_curl: fn() -> bool) -> String {
            let functions = Functions { get_target: get_target::<STATUS>, has_curl, ..STAND_INS };
            Quoter::new(functions).target().unwrap_err().to_string()
        }
        for (said, cause) in [
            (said::<0xe019>(|| false), "install libcurl4"),
            (said::<0xe019>(|| true), "out of reach"),
            (said::<0xe035>(|| false), "sgx_prv"),
            (said::<0xe01b>(|| true), "tcb_update_type"),
            (said::<0xe01c>(|| true), "libsgx-dcap-default-qpl"),
            (said::<0xe040>(|| true), "is failing"),
            (said::<0xe065>(|| true), "TLS certificate"),
        ] {
            assert!(said.contains(cause), "{said}");
        }
    }
}
