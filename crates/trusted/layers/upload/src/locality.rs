//! Decides for each batch whether its bases are worth reading now, after "ShieldReduce:
//! Fine-Grained Shielded Data Reduction". What is deferred is stored whole, for upkeep to encode.

use alloc::{sync::Arc, vec::Vec};

use hashbrown::HashMap;
use sealstore_format::{ObjectId, Result};
use sealstore_proto::internal::DeltaMode;
use sealstore_read::Record;
use spin::Mutex;

use crate::context::{UploadContext, UploadSettings};

/// The containers that an upload may go to before it has earned any, as when the cache is cold.
const CREDIT: f64 = 64.0;
/// A range that the client copies counts as one chunk for every so many bytes.
const CHUNK_BYTES: f64 = (16 << 10) as f64;
/// The selective mode reads a container only for this many bases.
const MIN_SELECTED_BASES: usize = 3;

/// Which bases a batch may use.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum BaseScope {
    Any,
    /// Only bases that need no read are used, and the others are given up.
    Selected,
    /// Only bases that need no read are used, and the others are deferred.
    Cached,
    /// All are deferred.
    Nothing,
}

impl BaseScope {
    pub(crate) fn defers(self) -> bool {
        matches!(self, Self::Cached | Self::Nothing)
    }
}

/// The containers that one upload has gone to, beyond the threshold for each of its chunks.
#[derive(Default)]
pub(crate) struct Locality(Mutex<f64>);

impl Locality {
    pub(crate) fn count_copied(&self, settings: &UploadSettings, bytes: u64) {
        self.spend(settings, bytes as f64 / CHUNK_BYTES, 0);
    }

    /// Judges a batch of `chunks` by its candidates for bases, and fetches those that it may use.
    /// Decoding frames here keeps that work out of the serial stage.
    pub(crate) fn judge(
        &self,
        cx: &UploadContext,
        chunks: usize,
        mut bases: Vec<Arc<Record>>,
    ) -> Result<BaseScope> {
        let (reader, settings) = (cx.chunks.reader(), &cx.settings);
        let may_defer = cx.log.totals().deferred_bytes < settings.backlog_bytes;
        let mut counts: HashMap<Option<ObjectId>, usize> = HashMap::new();
        bases.iter().for_each(|base| *counts.entry(container(base)).or_default() += 1);
        let is_scattered = counts.len() as f64 > settings.locality_threshold * chunks as f64;
        let mut scope = BaseScope::Any;
        match settings.delta_mode {
            DeltaMode::Threshold if may_defer && is_scattered => return Ok(BaseScope::Nothing),
            DeltaMode::Selective => {
                bases.retain(|base| counts.get(&container(base)) >= Some(&MIN_SELECTED_BASES));
                scope = BaseScope::Selected;
            }
            _ => {}
        }
        let needed = reader.with_bases(&bases)?;
        if settings.delta_mode == DeltaMode::Adaptive
            && may_defer
            && !self.spend(settings, chunks as f64, reader.cold_containers(&needed).len())
        {
            return Ok(BaseScope::Cached);
        }
        reader.prefetch(&needed).map(|()| scope)
    }

    fn spend(&self, settings: &UploadSettings, chunks: f64, containers: usize) -> bool {
        let mut debt = self.0.lock();
        *debt = (*debt - chunks * settings.locality_threshold).max(0.0);
        let is_allowed = *debt + containers as f64 <= CREDIT;
        if is_allowed {
            *debt += containers as f64;
        }
        is_allowed
    }
}

fn container(record: &Record) -> Option<ObjectId> {
    record.frame.place().map(|place| place.container)
}
