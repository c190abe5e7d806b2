//! Randomness from the processor, for the core and for ring.

use core::ffi::c_long;

use sealstore_boundary::PlatformError;

const SYS_GETRANDOM: c_long = 318;

unsafe extern "C" {
    fn sgx_read_rand(bytes: *mut u8, size: usize) -> u32;
}

pub(crate) fn fill(bytes: &mut [u8]) -> Result<(), PlatformError> {
    // SAFETY: the function writes the bytes of the slice. It refuses an empty one.
    let filled = bytes.is_empty() || unsafe { sgx_read_rand(bytes.as_mut_ptr(), bytes.len()) } == 0;
    if filled { Ok(()) } else { Err(PlatformError) }
}

/// Stands in for libc's `syscall`, through which ring asks for randomness.
#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_syscall(number: c_long, bytes: *mut u8, size: usize) -> c_long {
    // SAFETY: for this system call the other two arguments are a buffer to fill.
    if number == SYS_GETRANDOM && unsafe { sgx_read_rand(bytes, size) } == 0 {
        return size as c_long;
    }
    // The caller takes this for a failure. With -1 it would read errno, and perhaps try for ever.
    0
}
