//! The speculative channel of "Accelerating Encrypted Deduplication via SGX": AES-256 in counter
//! mode, whose masks can be made before they are needed, and then HMAC-SHA256.
//!
//! The counter counts pages of masks. Each message begins a page, and no page may be used twice.

use alloc::{collections::VecDeque, vec, vec::Vec};

use ring::{aead, hmac};
use zeroize::Zeroizing;

use crate::{Invalid, Secret, require};

const PAGE_BYTES: usize = 4 << 10;
const MAC_BYTES: usize = 32;
/// A counter below this is far from any overflow.
const MAX_COUNTER: u64 = 1 << 56;

/// What a client picks to name its channel.
pub type Nonce = [u8; 12];

/// One end of a channel.
pub struct Masks {
    cipher: aead::LessSafeKey,
    mac: hmac::Key,
    nonce: Nonce,
    /// The first page that has not been used.
    counter: u64,
    /// The pages from there on that are made.
    ahead: VecDeque<Vec<u8>>,
}

impl Masks {
    /// One end of the channel with this key and nonce, whose next page is `counter`.
    pub fn new(key: &Secret, nonce: Nonce, counter: u64) -> Result<Self, Invalid> {
        require(counter < MAX_COUNTER, "a channel's counter is too high")?;
        let cipher = key.derive(&[b"sealstore masks v1"]);
        let cipher = aead::UnboundKey::new(&aead::AES_256_GCM, cipher.as_bytes());
        Ok(Self {
            cipher: aead::LessSafeKey::new(cipher.map_err(|_| Invalid("a key is unusable"))?),
            mac: key.derive(&[b"sealstore masked mac v1"]).mac_key(),
            nonce,
            counter,
            ahead: VecDeque::new(),
        })
    }

    /// The first page that has not been used.
    pub fn counter(&self) -> u64 {
        self.counter
    }

    /// The counter after a message of `length` bytes that begins at `counter`.
    pub fn after(counter: u64, length: usize) -> u64 {
        counter.saturating_add(length.div_ceil(PAGE_BYTES) as u64)
    }

    /// Masks `message` under the next pages, and appends its MAC.
    pub fn mask(&mut self, message: &[u8]) -> Result<Vec<u8>, Invalid> {
        let mut context = hmac::Context::with_key(&self.mac);
        context.update(&self.counter.to_be_bytes());
        let mut masked = Vec::with_capacity(message.len() + MAC_BYTES);
        masked.extend_from_slice(message);
        self.apply(&mut masked)?;
        context.update(&masked);
        masked.extend_from_slice(context.sign().as_ref());
        Ok(masked)
    }

    /// Checks and unmasks a message that begins at `counter`. One that fails changes nothing.
    pub fn unmask(
        &mut self,
        counter: u64,
        encrypted: &[u8],
    ) -> Result<Zeroizing<Vec<u8>>, Invalid> {
        const FORGED: Invalid = Invalid("a masked message was altered or replayed");
        let (masked, mac) = encrypted.split_last_chunk::<MAC_BYTES>().ok_or(FORGED)?;
        require((self.counter..MAX_COUNTER).contains(&counter) && !masked.is_empty(), FORGED.0)?;
        let mut message = Zeroizing::new([&counter.to_be_bytes(), masked].concat());
        hmac::verify(&self.mac, &message, mac).map_err(|_| FORGED)?;
        message.drain(..size_of::<u64>());
        self.skip_to(counter);
        self.apply(&mut message).map(|()| message)
    }

    /// Gives up the pages before `counter`.
    pub fn skip_to(&mut self, counter: u64) {
        let skipped = counter.saturating_sub(self.counter).min(self.ahead.len() as u64);
        self.ahead.drain(..skipped as usize);
        self.counter = self.counter.max(counter.min(MAX_COUNTER));
    }

    /// Makes one more page ahead, unless `most` are made. Returns whether it did.
    pub fn precompute(&mut self, most: usize) -> bool {
        let wanted = (self.ahead.len() < most).then_some(self.counter + self.ahead.len() as u64);
        wanted
            .and_then(|number| self.page(number).ok())
            .map(|it| self.ahead.push_back(it))
            .is_some()
    }

    /// Frees the pages that were made ahead.
    pub fn forget_masks(&mut self) {
        self.ahead = VecDeque::new();
    }

    fn apply(&mut self, bytes: &mut [u8]) -> Result<(), Invalid> {
        for part in bytes.chunks_mut(PAGE_BYTES) {
            let page = self.ahead.pop_front().map_or_else(|| self.page(self.counter), Ok)?;
            part.iter_mut().zip(&page).for_each(|(byte, mask)| *byte ^= mask);
            self.counter += 1;
        }
        Ok(())
    }

    /// ring has counter mode only inside GCM, so this encrypts zeros and drops the tag.
    fn page(&self, number: u64) -> Result<Vec<u8>, Invalid> {
        let mut nonce = self.nonce;
        nonce.iter_mut().zip(number.to_le_bytes()).for_each(|(byte, own)| *byte ^= own);
        let (nonce, mut page) = (aead::Nonce::assume_unique_for_key(nonce), vec![0; PAGE_BYTES]);
        let encrypted =
            self.cipher.seal_in_place_separate_tag(nonce, aead::Aad::empty(), &mut page);
        encrypted.map(|_tag| page).map_err(|_| Invalid("a mask cannot be made"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn end(key: u8) -> Masks {
        Masks::new(&[key; 32].into(), [3; 12], 0).unwrap()
    }

    #[test]
    fn masks_made_ahead_are_those_made_on_demand_and_none_recurs() {
        let (mut client, mut service, mut pages) = (end(1), end(1), Vec::new());
        while service.precompute(5) {}
        for (length, is_lost) in [(32, false), (5000, true), (4096, false), (20_000, false)] {
            let (counter, encrypted) = (client.counter(), client.mask(&vec![0; length]).unwrap());
            assert_eq!(client.counter(), Masks::after(counter, length));
            pages.extend(encrypted[..length].chunks(PAGE_BYTES).map(|page| page[..32].to_vec()));
            assert!(is_lost || *service.unmask(counter, &encrypted).unwrap() == vec![0; length]);
        }
        pages.sort();
        pages.dedup();
        assert_eq!(pages.len() as u64, client.counter());
    }

    #[test]
    fn what_is_altered_moved_replayed_or_another_channels_is_refused() {
        let (encrypted, mut service) = (end(1).mask(&[9; 64]).unwrap(), end(1));
        for place in [0, 63, 64, encrypted.len() - 1] {
            let mut altered = encrypted.clone();
            altered[place] ^= 1;
            assert!(service.unmask(0, &altered).is_err());
        }
        assert!(service.unmask(1, &encrypted).is_err() && end(2).unmask(0, &encrypted).is_err());
        assert!(service.unmask(0, &encrypted).is_ok() && service.unmask(0, &encrypted).is_err());
    }
}
