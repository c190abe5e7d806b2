//! What the stored formats share: little-endian fields and trailing checksums.

/// The size of a stored CRC-32.
pub(crate) const CHECKSUM_BYTES: usize = 4;

/// Reads fields off the front of untrusted bytes. Each method gives `None` past the end.
pub(crate) struct Fields<'a>(pub(crate) &'a [u8]);

impl Fields<'_> {
    pub(crate) fn array<const N: usize>(&mut self) -> Option<[u8; N]> {
        let (field, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*field)
    }

    pub(crate) fn u16(&mut self) -> Option<u16> {
        self.array().map(u16::from_le_bytes)
    }

    pub(crate) fn u32(&mut self) -> Option<u32> {
        self.array().map(u32::from_le_bytes)
    }

    pub(crate) fn u64(&mut self) -> Option<u64> {
        self.array().map(u64::from_le_bytes)
    }
}

/// The CRC-32 of `bytes`, started from `seed`. A seed ties the bytes to their place.
pub(crate) fn checksum(seed: u32, bytes: &[u8]) -> [u8; CHECKSUM_BYTES] {
    let mut hasher = crc32fast::Hasher::new_with_initial(seed);
    hasher.update(bytes);
    hasher.finalize().to_le_bytes()
}

pub(crate) fn append_checksum(seed: u32, bytes: &mut Vec<u8>) {
    bytes.extend(checksum(seed, bytes));
}

/// What precedes a trailing checksum, if it matches.
pub(crate) fn strip_checksum(seed: u32, bytes: &[u8]) -> Option<&[u8]> {
    let (content, stored) = bytes.split_last_chunk()?;
    #[cfg(any(fuzzing, clippy))]
    if crate::fuzzing::IGNORES_CHECKSUMS.load(std::sync::atomic::Ordering::SeqCst) {
        return Some(content);
    }
    (checksum(seed, content) == *stored).then_some(content)
}
