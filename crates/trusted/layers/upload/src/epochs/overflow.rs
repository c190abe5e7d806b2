//! The frequency-hiding scheme's table at the host. Each value is encrypted for its epoch and slot.

use alloc::vec::Vec;

use sealstore_boundary::Host;
use sealstore_counting::{Outside, Slot, Spent};
use sealstore_format::{RealmId, Result};
use sealstore_keys::Keys;
use sealstore_proto::internal::{CountTable, WriteCounts};

/// Keeps a call far below the boundary's limit, also with many decoys.
const SLOTS_PER_CALL: usize = 8192;

pub(crate) struct Overflow<'a> {
    pub(super) host: &'a Host,
    pub(super) keys: &'a Keys,
    pub(super) realm: RealmId,
    /// Whether this epoch has cleared the table, which its first write does.
    pub(super) is_begun: &'a mut bool,
    pub(super) randoms: Vec<u64>,
}

impl Overflow<'_> {
    /// A value is a salt, a part number, and under those the slot and the counts.
    fn encrypt(&mut self, values: &[(Slot, Vec<u8>)]) -> Result<WriteCounts> {
        let (table, salt) = (CountTable::Overflow, self.host.random::<32>()?);
        let cipher = self.keys.counts_cipher(table, self.realm, &salt)?;
        let clear = !core::mem::replace(self.is_begun, true);
        let mut write = WriteCounts { table: table.into(), clear, ..Default::default() };
        for (part, (Slot(slot), counts)) in (0u32..).zip(values) {
            let encrypted = cipher.encrypt(part, [&slot.to_le_bytes()[..], counts].concat())?;
            write.slots.push(*slot);
            write.values.push([&salt[..], &part.to_le_bytes(), &encrypted].concat().into());
        }
        Ok(write)
    }

    fn decrypt(&self, Slot(slot): Slot, value: &[u8]) -> Option<Vec<u8>> {
        let (salt, rest) = value.split_first_chunk::<32>()?;
        let (part, encrypted) = rest.split_first_chunk()?;
        let cipher = self.keys.counts_cipher(CountTable::Overflow, self.realm, salt).ok()?;
        let opened = cipher.decrypt(u32::from_le_bytes(*part), encrypted).ok()?;
        opened.strip_prefix(&slot.to_le_bytes()).map(Into::into)
    }
}

impl Outside for Overflow<'_> {
    /// A value that is not authentic is as good as none.
    fn read(&mut self, slots: &[Slot]) -> Result<Vec<Option<Vec<u8>>>, Spent> {
        let mut found = Vec::with_capacity(slots.len());
        for batch in slots.chunks(SLOTS_PER_CALL) {
            let asked = batch.iter().map(|slot| slot.0).collect();
            let values = self.host.read_counts(CountTable::Overflow, asked).map_err(|_| Spent)?;
            found.extend(batch.iter().zip(values).map(|(&slot, value)| self.decrypt(slot, &value)));
        }
        Ok(found)
    }

    /// A write that failed leaves older counts there, so it ends the epoch.
    fn write(&mut self, values: Vec<(Slot, Vec<u8>)>) -> Result<(), Spent> {
        values.chunks(SLOTS_PER_CALL).try_for_each(|batch| {
            self.encrypt(batch).and_then(|write| self.host.write_counts(write)).map_err(|_| Spent)
        })
    }

    fn random(&mut self) -> Result<u64, Spent> {
        if self.randoms.is_empty() {
            let bytes = self.host.random::<512>().map_err(|_| Spent)?;
            self.randoms.extend(bytes.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it)));
        }
        self.randoms.pop().ok_or(Spent)
    }
}
