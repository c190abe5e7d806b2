//! Says which vector instructions a kernel may use, and has what the AVX-512 kernels share.
//!
//! With the feature `detect` it asks the processor. That instruction faults inside an SGX enclave,
//! so there the feature is off, and the enclave passes on the host's answers with [`declare`].
//! With neither, every answer is no, and kernels use their portable twins.
//!
//! ```
//! use sealstore_cpu::Feature;
//!
//! let width = if Feature::Avx2.is_present() { 32 } else { 16 };
//! println!("vectors have {width} bytes");
//! ```

#![no_std]

#[cfg(feature = "detect")]
extern crate std;

#[cfg(target_arch = "x86_64")]
pub mod avx512;

use core::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// A group of instructions that not every x86-64 processor has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// AVX2, with an operating system that saves its registers.
    Avx2,
    /// AVX-512 F, with an operating system that saves its registers.
    Avx512,
    /// The SHA extensions, with SSSE3 and SSE4.1.
    Sha,
}

static DECLARED: [AtomicBool; 3] = [const { AtomicBool::new(false) }; 3];

impl Feature {
    /// Whether the instructions may be used. It is cheap enough to ask for each chunk.
    #[inline]
    pub fn is_present(self) -> bool {
        self.is_detected() || DECLARED[self as usize].load(Relaxed)
    }

    #[cfg(all(feature = "detect", target_arch = "x86_64"))]
    #[inline]
    fn is_detected(self) -> bool {
        use std::arch::is_x86_feature_detected as has;
        match self {
            Self::Avx2 => has!("avx2"),
            Self::Avx512 => has!("avx512f"),
            Self::Sha => has!("sha") && has!("ssse3") && has!("sse4.1"),
        }
    }

    #[cfg(not(all(feature = "detect", target_arch = "x86_64")))]
    #[inline]
    fn is_detected(self) -> bool {
        false
    }
}

/// Has [`Feature::is_present`] say yes from now on.
///
/// # Safety
///
/// The processor must have the feature, or fault on its instructions.
#[allow(unsafe_code)]
pub unsafe fn declare(feature: Feature) {
    DECLARED[feature as usize].store(true, Relaxed);
}
