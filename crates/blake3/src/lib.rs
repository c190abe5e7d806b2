//! BLAKE3 of messages as short as sealstore's chunks, which have up to 64 KiB.
//!
//! BLAKE3 hashes each KiB of a message by itself, as a leaf of a tree. The `blake3` crate takes
//! whole leaves in groups of 16, 8, 4 and 1, and a last, shorter leaf alone. Each of those passes
//! takes about as long, so the small groups take most of a chunk's time. With AVX-512 this crate
//! takes up to 16 leaves of any length in one pass. The digests are the same, and on other
//! processors the `blake3` crate computes them.
//!
//! ```
//! let chunk = [7; 20_000];
//! assert_eq!(sealstore_blake3::hash(&chunk), blake3::hash(&chunk));
//! ```

#[cfg(target_arch = "x86_64")]
mod kernel;

/// The digest of `message`.
pub fn hash(message: &[u8]) -> blake3::Hash {
    #[cfg(target_arch = "x86_64")]
    if let Some(digest) = kernel::hash(message) {
        return digest.into();
    }
    blake3::hash(message)
}

#[cfg(test)]
mod tests {
    fn check(lengths: impl Iterator<Item = usize>) {
        let mut noise = vec![0; 80 << 10];
        blake3::Hasher::new().finalize_xof().fill(&mut noise);
        for length in lengths {
            let message = &noise[length % 7..][..length];
            assert_eq!(super::hash(message), blake3::hash(message), "{length} bytes");
        }
    }

    #[test]
    fn every_length_of_the_last_leaf_agrees_with_the_blake3_crate() {
        check((0..5 << 10).chain(15 << 10..18 << 10));
    }

    #[test]
    fn every_count_of_leaves_agrees_with_the_blake3_crate() {
        check((1..70).flat_map(|leaves| [0, 1, 64, 1023].map(|less| (leaves << 10) - less)));
    }
}
