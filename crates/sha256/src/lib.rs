//! SHA-256 of many messages at once.
//!
//! Each round of SHA-256 waits for the one before it, so one message leaves the processor's SHA
//! unit idle for half of the time. A second message fills those gaps. A processor that also has
//! AVX-512 takes large batches 16 at a time. The digests are those of FIPS 180-4, and where the
//! processor lacks the SHA extensions, ring computes them.
//!
//! ```
//! let digests = sealstore_sha256::hash_all(&[b"abc", b"", b"abc"]);
//! assert_eq!(digests[0][..4], [0xba, 0x78, 0x16, 0xbf]);
//! assert_eq!(digests[0], digests[2]);
//! ```

#![no_std]

extern crate alloc;

#[cfg(target_arch = "x86_64")]
mod lanes;
#[cfg(target_arch = "x86_64")]
mod narrow;
#[cfg(target_arch = "x86_64")]
mod standard;
#[cfg(target_arch = "x86_64")]
mod wide;

use alloc::vec::Vec;

use ring::digest::{SHA256, digest};

/// The digest of each message, in order.
pub fn hash_all(messages: &[&[u8]]) -> Vec<[u8; 32]> {
    #[cfg(target_arch = "x86_64")]
    if let Some(narrow) = narrow::Kernel::new() {
        return lanes::hash_all(narrow, wide::Kernel::new(), messages);
    }
    one_by_one(messages)
}

fn one_by_one(messages: &[&[u8]]) -> Vec<[u8; 32]> {
    let hash = |message: &&[u8]| {
        let mut bytes = [0; 32];
        bytes.copy_from_slice(digest(&SHA256, message).as_ref());
        bytes
    };
    messages.iter().map(hash).collect()
}

#[cfg(test)]
mod tests {
    use alloc::vec;

    use proptest::{collection, prelude::*};

    use super::*;

    #[test]
    fn the_examples_of_the_standard_have_their_digests() {
        let two_blocks = b"abcdbcdecdefdefgefghfghighijhijkijkljklmklmnlmnomnopnopq";
        let digests = hash_all(&[b"abc", &vec![b'a'; 1_000_000], two_blocks]);
        assert_eq!(
            digests.iter().map(hex::encode).collect::<Vec<_>>(),
            [
                "ba7816bf8f01cfea414140de5dae2223b00361a396177a9cb410ff61f20015ad",
                "cdc76e5c9914fb9281a1c7e284d73e67f1809a48a497200e046d39ccc7112cd0",
                "248d6a61d20638b8e5c026930c3e6039a33ce45964ff2167f6ecedd419db06c1",
            ]
        );
    }

    #[test]
    fn every_pair_of_short_lengths_agrees_with_ring() {
        let bytes: Vec<u8> = (0..400_u32).map(|at| (at * at % 251) as u8).collect();
        for (first, second) in (0..200).flat_map(|first| (0..200).map(move |it| (first, it))) {
            let messages = [&bytes[..first], &bytes[7..][..second]];
            assert_eq!(hash_all(&messages), one_by_one(&messages), "{first} and {second} bytes");
        }
    }

    #[test]
    fn every_count_of_equally_long_messages_agrees_with_ring() {
        let bytes: Vec<u8> = (0..400_u32).map(|at| (at * at % 251) as u8).collect();
        for (count, length) in (0..40).flat_map(|count| (0..200).map(move |it| (count, it))) {
            let messages: Vec<_> = bytes.windows(200).take(count).map(|it| &it[..length]).collect();
            assert_eq!(hash_all(&messages), one_by_one(&messages), "{count} of {length} bytes");
        }
    }

    proptest! {
        #[test]
        fn any_batch_agrees_with_ring(
            messages in collection::vec(collection::vec(any::<u8>(), 0..1500), 0..50),
        ) {
            let messages: Vec<&[u8]> = messages.iter().map(Vec::as_slice).collect();
            prop_assert_eq!(hash_all(&messages), one_by_one(&messages));
        }
    }
}
