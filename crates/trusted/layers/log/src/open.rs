//! Reads a log from the host, also one that has lost entries.

use alloc::sync::Arc;

use prost::Message;
use sealstore_boundary::Host;
use sealstore_format::{ErrorCode, ObjectId, Result, require, unless_damaged};
use sealstore_keys::Keys;
use sealstore_proto::internal::{Checkpoint, ObjectKind, OpenMode};

use crate::{
    entry::{self, Position},
    log::{Condition, Log, LogOptions, TagSource},
    state::LogState,
};

const FOLLOWER_RETRIES: usize = 2;
const CHECKPOINTS_TRIED: u32 = 4;

impl Log {
    /// Reads the log, and brings the host's caches up to it. If the log has lost entries that this
    /// needs, it opens only for its owner to repair it.
    pub fn open(
        host: &Host,
        keys: Keys,
        anchor: &[u8],
        options: LogOptions,
        tags: Arc<dyn TagSource>,
    ) -> Result<Self> {
        let keys = Arc::new(keys);
        let with = |state| Self::new(host, &keys, state, options, &tags);
        // A writer beside this core may be deleting the entries that it has set out to read.
        let retries = if options.mode == OpenMode::ReadOnly { FOLLOWER_RETRIES } else { 0 };
        let mut with_gap = None;
        for _ in 0..=retries {
            with_gap = None;
            let Some(log) = unless_damaged(LogState::load(host, &keys, anchor))?.map(with) else {
                continue;
            };
            if options.takes_over {
                log.take_over()?;
            }
            if unless_damaged(log.catch_caches_up_fully())?.is_some() {
                // Before the first session, the host has to learn where the log ends, and the core
                // what damage is still to be repaired.
                if !log.is_read_only() {
                    log.look_for_damage(false);
                }
                return Ok(log);
            }
            with_gap = Some(log);
        }
        let (log, unproven) = match with_gap {
            Some(log) => (log, 0),
            None => {
                LogState::salvage(host, &keys, anchor).map(|(state, lost)| (with(state), lost))?
            }
        };
        log.set_condition(Condition::Broken { unproven });
        log.suspects.add_records();
        Ok(log)
    }
}

impl LogState {
    /// Reads the log from its latest checkpoint to its end. It fails at a gap.
    pub(crate) fn load(host: &Host, keys: &Keys, anchor: &[u8]) -> Result<Self> {
        let anchor = Position::decrypt_anchor(keys, anchor)?;
        // The newest entry is not believed yet: whatever it says, the chain has to lead up to it.
        let last = entry::last_sequence(host)?;
        let base = entry::newest_readable(host, keys, last)?.map_or(0, |newest| newest.body.base);
        let mut state = Self::restore(host, keys, anchor, base)?;
        // A missing entry fails here, so that the log is never continued from before a gap.
        for sequence in state.head().sequence + 1..=last {
            state.apply(keys, &entry::read(host, keys, sequence)?)?;
        }
        require(state.matches_header(keys, state.head().sequence), ErrorCode::Damaged)?;
        Ok(state)
    }

    /// Reads the entries that are left, and counts those that are lost. It fails if none is lost.
    fn salvage(host: &Host, keys: &Keys, anchor: &[u8]) -> Result<(Self, u64)> {
        let (anchor, last) = (Position::decrypt_anchor(keys, anchor)?, entry::last_sequence(host)?);
        let newest = entry::newest_readable(host, keys, last)?.ok_or(ErrorCode::Damaged)?;
        let (base, mut lost) = (newest.body.base, 0);
        let mut state = Self::new(keys, anchor)?;
        match unless_damaged(Self::restore(host, keys, anchor, base))? {
            Some(restored) => state = restored,
            None => state.skip_to(base.saturating_sub(1)),
        }
        for sequence in state.head().sequence + 1..=last {
            let is_applied = match unless_damaged(entry::read(host, keys, sequence))? {
                Some(entry) if lost == 0 => state.apply(keys, &entry).map(|()| true)?,
                Some(entry) => unless_damaged(state.apply_past_gap(keys, &entry))?.is_some(),
                None => false,
            };
            lost += u64::from(!is_applied);
        }
        require(lost > 0 && state.matches_header(keys, last), ErrorCode::Damaged)?;
        state.skip_to(last);
        state.recorded.base = state.recorded.base.max(base);
        Ok((state, lost))
    }

    /// Whether neither the key header nor a log that ends at `last` is older than the other says.
    fn matches_header(&self, keys: &Keys, last: u64) -> bool {
        last >= self.anchor.sequence && self.recorded.header_serial <= keys.header.body().serial
    }

    /// The latest state that is stored whole, of a log that can be read from `base` on.
    fn restore(host: &Host, keys: &Keys, anchor: Position, base: u64) -> Result<Self> {
        let checkpoints = host.newest(ObjectKind::Checkpoint, CHECKPOINTS_TRIED)?.into_iter();
        let restored = checkpoints
            .filter(|&id| id >= ObjectId::numbered(base))
            .find_map(|id| Self::read_checkpoint(host, keys, anchor, id).ok());
        match (restored, base.checked_sub(1)) {
            (Some(state), _) => Ok(state),
            (None, None) => Self::new(keys, anchor),
            (None, Some(before)) => {
                let summary = entry::read(host, keys, base)?.body.summary;
                Self::from_checkpoint(keys, anchor, before, summary.ok_or(ErrorCode::Damaged)?)
            }
        }
    }

    fn read_checkpoint(host: &Host, keys: &Keys, anchor: Position, id: ObjectId) -> Result<Self> {
        let part = host.read_whole(ObjectKind::Checkpoint, id)?;
        // Nothing else vouches for a checkpoint, so an older key is not enough.
        require(part.key_generation == keys.newest().0, ErrorCode::Damaged)?;
        let plaintext = keys.decrypt_object(ObjectKind::Checkpoint, id, &part)?;
        let checkpoint = Checkpoint::decode(plaintext).map_err(|_| ErrorCode::Damaged)?;
        Self::from_checkpoint(keys, anchor, id.number()?, checkpoint)
    }
}
