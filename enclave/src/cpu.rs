//! Tells ring and sealstore's own kernels what the processor can do, since CPUID faults inside an
//! enclave.
//!
//! The answers come from the host. A lie selects slower code, all of which is constant-time, or an
//! instruction that faults.

use core::sync::atomic::{AtomicU32, Ordering::Relaxed};

use sealstore_cpu::Feature;

/// The registers EAX to EDX for each of the first eight leaves.
type Leaves = [[u32; 4]; 8];

const GENUINE_INTEL: [u32; 3] = [0x756e_6547, 0x6c65_746e, 0x4965_6e69];
/// A reserved bit of leaf 1 that ring sets for Intel's processors.
const IS_INTEL: u32 = 1 << 30;
// Bits of leaf 1's ECX.
const SSSE3: u32 = 1 << 9;
const SSE4_1: u32 = 1 << 19;
const OS_XSAVE: u32 = 1 << 27;
const AVX: u32 = 1 << 28;
// Bits of leaf 7's EBX.
const AVX2: u32 = 1 << 5;
const AVX512_F: u32 = 1 << 16;
const SHA: u32 = 1 << 29;
// Bits of XCR0, which say what registers are saved when the enclave is interrupted.
const AVX_REGISTERS: u64 = 0x06;
const AVX512_REGISTERS: u64 = 0xe6;
/// For each of ring's words, the features that it knows and that need the AVX registers.
const NEEDS_AVX: [u32; 4] = [0, AVX, AVX2, 1 << 9 | 1 << 10];

/// Leaf 1's EDX and ECX, and leaf 7's EBX and ECX.
static FEATURES: [AtomicU32; 4] = [const { AtomicU32::new(0) }; 4];

/// Intel's runtime calls this once, before any ECall, with its own copy of the host's table.
#[unsafe(no_mangle)]
extern "C" fn sgx_init_crypto_lib(_summary: u64, leaves: Option<&Leaves>) -> u32 {
    let Some([[highest, vendor @ ..], [_, _, ecx, edx], .., extended]) = leaves.copied() else {
        return 0;
    };
    let [_, extended_ebx, extended_ecx, _] = if highest >= 7 { extended } else { [0; 4] };
    let edx = if vendor == GENUINE_INTEL { edx | IS_INTEL } else { edx & !IS_INTEL };
    // SAFETY: the flag says that XGETBV exists; inside an enclave it returns the enclave's XFRM.
    let saved = if ecx & OS_XSAVE != 0 { unsafe { core::arch::x86_64::_xgetbv(0) } } else { 0 };
    let [saves_avx, saves_avx512] = [AVX_REGISTERS, AVX512_REGISTERS].map(|it| saved & it == it);
    let words = [edx, ecx, extended_ebx, extended_ecx];
    for ((feature, word), needs_avx) in FEATURES.iter().zip(words).zip(NEEDS_AVX) {
        feature.store(if saves_avx { word } else { word & !needs_avx }, Relaxed);
    }
    let has = |word: u32, bits: u32| word & bits == bits;
    for (feature, is_present) in [
        (Feature::Avx2, saves_avx && has(ecx, AVX) && has(extended_ebx, AVX2)),
        (Feature::Avx512, saves_avx512 && has(extended_ebx, AVX512_F)),
        (Feature::Sha, has(ecx, SSSE3 | SSE4_1) && has(extended_ebx, SHA)),
    ] {
        if is_present {
            // SAFETY: if the host has lied, the instructions fault.
            unsafe { sealstore_cpu::declare(feature) };
        }
    }
    0
}

#[unsafe(export_name = "__wrap_ring_core_0_17_14__OPENSSL_cpuid_setup")]
extern "C" fn features_for_ring(words: &mut [u32; 4]) {
    *words = FEATURES.each_ref().map(|feature| feature.load(Relaxed));
}
