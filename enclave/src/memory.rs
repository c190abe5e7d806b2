//! Copying and comparing for the core, which only ever passes the enclave's own memory.
//!
//! Intel's `memcpy` goes byte by byte unless both sides are aligned alike, and its `memcmp` always
//! does. The bridges keep Intel's, which guard against leaks when one side is the host's.

use core::arch::asm;
use core::ffi::c_int;

/// Copies between `N` and `2 * N` bytes as two blocks that may overlap.
#[inline(always)]
unsafe fn copy_ends<const N: usize>(to: *mut u8, from: *const u8, size: usize) {
    // SAFETY: the caller's buffers have `size` bytes, and `size` is at least `N`.
    unsafe {
        *to.cast::<[u8; N]>() = *from.cast();
        *to.add(size - N).cast::<[u8; N]>() = *from.add(size - N).cast();
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_memcpy(to: *mut u8, from: *const u8, size: usize) -> *mut u8 {
    // SAFETY: both buffers have `size` bytes. There is no loop, which the compiler could turn back
    // into a call of this function.
    unsafe {
        match size {
            0 => {}
            1 => *to = *from,
            2..4 => copy_ends::<2>(to, from, size),
            4..8 => copy_ends::<4>(to, from, size),
            8..16 => copy_ends::<8>(to, from, size),
            16..32 => copy_ends::<16>(to, from, size),
            32..64 => copy_ends::<32>(to, from, size),
            64..128 => copy_ends::<64>(to, from, size),
            _ => asm!(
                "rep movsb",
                inout("rdi") to => _,
                inout("rsi") from => _,
                inout("rcx") size => _,
                options(nostack, preserves_flags),
            ),
        }
    }
    to
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_memcmp(left: *const u8, right: *const u8, size: usize) -> c_int {
    let mut at = 0;
    // SAFETY: both buffers have `size` bytes, and no read goes past them.
    unsafe {
        let word = |side: *const u8, at| side.add(at).cast::<u64>().read_unaligned();
        while size - at >= 8 && word(left, at) == word(right, at) {
            at += 8;
        }
        while at < size && *left.add(at) == *right.add(at) {
            at += 1;
        }
        if at == size { 0 } else { c_int::from(*left.add(at)) - c_int::from(*right.add(at)) }
    }
}

#[unsafe(no_mangle)]
unsafe extern "C" fn __wrap_bcmp(left: *const u8, right: *const u8, size: usize) -> c_int {
    // SAFETY: the two functions ask the same of their caller.
    unsafe { __wrap_memcmp(left, right, size) }
}

// `check` compiles this file alone to run these.
#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copies_exactly_the_bytes_asked_for() {
        let from: Vec<u8> = (0..400).map(|at| (at % 251 + 1) as u8).collect();
        for (size, shift) in (0..300).flat_map(|size| (0..9).map(move |shift| (size, shift))) {
            let (mut to, mut expected) = ([0; 400], [0; 400]);
            expected[shift..][..size].copy_from_slice(&from[3..][..size]);
            // SAFETY: both ranges are within their arrays.
            unsafe { __wrap_memcpy(to[shift..].as_mut_ptr(), from[3..].as_ptr(), size) };
            assert_eq!(to, expected);
        }
    }

    #[test]
    fn orders_by_the_first_difference() {
        for (size, at) in (0..40).flat_map(|size| (0..40).map(move |at| (size, at))) {
            let (left, mut right) = ([100u8; 41], [100u8; 41]);
            (right[at], right[at + 1]) = (200, 0);
            // SAFETY: both arrays are longer than `size`.
            let order = unsafe { __wrap_memcmp(left.as_ptr(), right.as_ptr(), size) };
            assert_eq!(order.cmp(&0), left[..size].cmp(&right[..size]));
        }
    }
}
