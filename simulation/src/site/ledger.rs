//! Has the host lie about the ledger that upkeep keeps with it. No lie may cost more than time.

use bytes::{Buf, Bytes};
use prost::{Message, encoding::decode_key};
use sealstore_containers::Store;
use sealstore_proto::internal::{
    CatalogRecords, HostRequest, ReadLedger, SaveLedger, host_reply::Reply, host_request::Call,
};

use crate::world::{dice, faults, tally::Fault};

/// The fields of `HostRequest` that read, write and save the ledger.
const LEDGER_FIELDS: std::ops::RangeInclusive<u32> = 50..=52;

/// All that one core has had the host write and save.
#[derive(Default)]
pub(super) struct LedgerHistory(Vec<Call>);

impl LedgerHistory {
    /// The call in `request`, if it concerns the ledger. No other is decoded, since some are long.
    pub(super) fn call_in(request: &[u8]) -> Option<Call> {
        let (field, _) = decode_key(&mut request.chunk()).ok()?;
        LEDGER_FIELDS.contains(&field).then(|| HostRequest::decode(request).ok()?.call)?
    }

    /// Notes a call, and says what the host does in place of answering it truly.
    pub(super) fn see(&mut self, call: Call) -> Lie {
        let Call::ReadLedger(ReadLedger { page }) = call else {
            self.0.push(call);
            return Lie::None;
        };
        let is_save = |call: &Call| matches!(call, Call::SaveLedger(it) if !it.root.is_empty());
        let saves = Vec::from_iter((0..self.0.len()).filter(|&at| is_save(&self.0[at])));
        if let (None, Some(&last)) = (page, dice::pick(&saves))
            && faults::strikes(Fault::StaleLedger, format_args!("back to call {last}"))
        {
            // The root alone may go back, and then leads to pages that have been overwritten.
            let first = if dice::chance(0.7) { 0 } else { last };
            return Lie::GoBack(self.0[first..=last].to_vec());
        }
        if !faults::strikes(Fault::ForgedLedger, format_args!("{page:?}")) {
            return Lie::None;
        }
        let mut forged = match dice::pick(&self.0) {
            Some(Call::WriteLedger(write)) => write.page.to_vec(),
            Some(Call::SaveLedger(SaveLedger { root })) => root.to_vec(),
            _ => Vec::new(),
        };
        match dice::range(0..4) {
            0 => forged.clear(),
            1 => forged.last_mut().into_iter().for_each(|byte| *byte ^= 1),
            _ => {}
        }
        Lie::Answer(forged.into())
    }
}

pub(super) enum Lie {
    None,
    /// It first makes these calls again, which takes the files back to an earlier save.
    GoBack(Vec<Call>),
    /// It answers with these bytes: nothing, a spoilt page, or a true one from another time or place.
    Answer(Bytes),
}

impl Lie {
    /// Returns the reply, unless the store is to give it.
    pub(super) fn tell(self, store: &Store) -> Option<Reply> {
        match self {
            Self::None => {}
            Self::GoBack(calls) => {
                calls.into_iter().for_each(|call| drop(store.serve_vectored(call.into())))
            }
            Self::Answer(page) => {
                return Some(Reply::Records(CatalogRecords { records: vec![page] }));
            }
        }
        None
    }
}
