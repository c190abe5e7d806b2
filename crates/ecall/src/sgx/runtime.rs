//! Intel's untrusted runtime, loaded when first needed.
//!
//! The hardware and simulator libraries export the same names, so linking to either would tie the
//! program to it, and keep it from starting where there is none.

use std::ffi::{OsStr, c_int, c_void};
use std::path::Path;
use std::ptr;
use std::sync::{Mutex, OnceLock};

use libloading::Library;
use sgx_types::{sgx_enclave_id_t, sgx_misc_attribute_t, sgx_status_t};

use super::{lock, slots::Slots};
use crate::{CallError, LoadError};

// Statuses are received as numbers, because Intel has added some that `sgx_status_t` lacks.
const SUCCESS: u32 = sgx_status_t::SGX_SUCCESS as u32;
const OUT_OF_SLOTS: u32 = sgx_status_t::SGX_ERROR_OUT_OF_TCS as u32;
const GONE: [u32; 4] = [
    sgx_status_t::SGX_ERROR_ENCLAVE_LOST as u32,
    sgx_status_t::SGX_ERROR_ENCLAVE_CRASHED as u32,
    sgx_status_t::SGX_ERROR_STACK_OVERRUN as u32,
    sgx_status_t::SGX_ERROR_INVALID_ENCLAVE_ID as u32,
];
const PAGE_BYTES: usize = 4096;

/// The functions that we use of `sgx_urts.h` and `sgx_edger8r.h`.
pub(super) struct Runtime {
    create: unsafe extern "C" fn(
        image: *mut u8,
        image_size: usize,
        debug: c_int,
        id: *mut sgx_enclave_id_t,
        attributes: *mut sgx_misc_attribute_t,
        features: u32,
        feature_arguments: *const *const c_void,
    ) -> u32,
    destroy: unsafe extern "C" fn(sgx_enclave_id_t) -> u32,
    ecall: unsafe extern "C" fn(sgx_enclave_id_t, c_int, *const c_void, *mut c_void) -> u32,
}

impl Runtime {
    pub(super) fn hardware() -> Result<&'static Self, LoadError> {
        static LOADED: OnceLock<Runtime> = OnceLock::new();
        let advice = "this enclave is built for SGX hardware, and needs the package libsgx-urts";
        Self::once(&LOADED, "libsgx_urts.so.2".as_ref(), advice)
    }

    pub(super) fn simulator() -> Result<&'static Self, LoadError> {
        static LOADED: OnceLock<Runtime> = OnceLock::new();
        let advice = "this enclave is built for the simulator: source the `environment` file of \
                      Intel's SGX SDK, which sets SGX_SDK and LD_LIBRARY_PATH";
        let sdk = std::env::var_os("SGX_SDK").filter(|sdk| !sdk.is_empty());
        let folder = sdk.map(|sdk| Path::new(&sdk).join("lib64")).unwrap_or_default();
        Self::once(&LOADED, folder.join("libsgx_urts_sim.so").as_ref(), advice)
    }

    fn once(
        loaded: &'static OnceLock<Self>,
        name: &OsStr,
        advice: &'static str,
    ) -> Result<&'static Self, LoadError> {
        if let Some(runtime) = loaded.get() {
            return Ok(runtime);
        }
        let runtime = Self::open(name)
            .map_err(|error| LoadError::NoRuntime { reason: error.to_string(), advice })?;
        Ok(loaded.get_or_init(|| runtime))
    }

    fn open(name: &OsStr) -> Result<Self, libloading::Error> {
        // SAFETY: the library is Intel's, and the fields have the types of its headers. It is never
        // unloaded, so the pointers stay valid, as do the signal handlers that it installs.
        unsafe {
            let library = std::mem::ManuallyDrop::new(Library::new(name)?);
            Ok(Self {
                create: *library.get(b"sgx_create_enclave_from_buffer_ex")?,
                destroy: *library.get(b"sgx_destroy_enclave")?,
                ecall: *library.get(b"sgx_ecall")?,
            })
        }
    }

    pub(super) fn create(&'static self, image: &[u8]) -> Result<Enclave, LoadError> {
        // The loader patches the image, and expects it on a page boundary as a mapped file is.
        let mut buffer = vec![0u8; image.len() + 2 * PAGE_BYTES];
        let start = buffer.as_ptr().addr().wrapping_neg() % PAGE_BYTES;
        let copy = &mut buffer[start..start + image.len()];
        copy.copy_from_slice(image);
        let mut id = 0;
        // SAFETY: the copy and the id outlive the call, and the null arguments are optional.
        let status = unsafe {
            let (image, size) = (copy.as_mut_ptr(), copy.len());
            (self.create)(image, size, 0, &raw mut id, ptr::null_mut(), 0, ptr::null())
        };
        // The last handler to be registered runs first, so this comes after the runtime's own.
        atexit(stop_destroying);
        match status {
            SUCCESS => Ok(Enclave { runtime: self, id, slots: Slots::default() }),
            status => Err(LoadError::Refused { status }),
        }
    }
}

/// As the process exits, Intel's runtime frees what it knows of its enclaves. That crashes a thread
/// that is destroying one just then, so the exit waits for it, and none is destroyed afterwards.
static IS_EXITING: Mutex<bool> = Mutex::new(false);

unsafe extern "C" {
    safe fn atexit(handler: extern "C" fn()) -> c_int;
}

extern "C" fn stop_destroying() {
    *lock(&IS_EXITING) = true;
}

/// One life of an enclave.
pub(super) struct Enclave {
    runtime: &'static Runtime,
    id: sgx_enclave_id_t,
    slots: Slots,
}

impl Enclave {
    /// Makes the enclave's only ECall, once a thread slot is free.
    ///
    /// # Safety
    ///
    /// The table and the arguments must be laid out as `sgx_edger8r` does for the enclave's EDL.
    pub(super) unsafe fn ecall<T, A>(
        &self,
        ocalls: &'static T,
        arguments: &mut A,
    ) -> Result<(), CallError> {
        let (ocalls, arguments) = (ptr::from_ref(ocalls).cast(), ptr::from_mut(arguments).cast());
        let status = self.slots.enter(|| {
            // SAFETY: the caller vouches for the layouts, and the runtime checks the id.
            let status = unsafe { (self.runtime.ecall)(self.id, 0, ocalls, arguments) };
            (status != OUT_OF_SLOTS).then_some(status)
        });
        match status {
            SUCCESS => Ok(()),
            status if GONE.contains(&status) => Err(CallError::Lost),
            status => Err(CallError::Runtime(status)),
        }
    }

    pub(super) fn destroy(&self) {
        let is_exiting = lock(&IS_EXITING);
        if !*is_exiting {
            // SAFETY: the runtime waits for calls in flight, and refuses an id that is gone.
            unsafe { (self.runtime.destroy)(self.id) };
        }
    }
}

impl Drop for Enclave {
    fn drop(&mut self) {
        self.destroy();
    }
}
