//! Opens a log, also one that has lost entries.

use alloc::sync::Arc;

use sealstore_boundary::Host;
use sealstore_format::{ErrorCode, Result, require, unless_damaged};
use sealstore_keys::Keys;
use sealstore_proto::internal::OpenMode;

use crate::{
    entry::{self, Position},
    log::{Condition, Log, LogOptions, TagSource},
    state::State,
};

const FOLLOWER_RETRIES: usize = 2;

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
        let mut unfollowed = None;
        for _ in 0..=retries {
            unfollowed = None;
            let Some(log) = unless_damaged(State::load(host, &keys, anchor))?.map(with) else {
                continue;
            };
            if options.takes_over {
                log.take_over()?;
            }
            if unless_damaged(log.catch_caches_up_fully())?.is_some() {
                // Before the first session, a writer's host has to know where the log ends, and what
                // damage an earlier opening has left to repair.
                if !log.is_read_only() {
                    log.look_for_damage(false);
                }
                return Ok(log);
            }
            unfollowed = Some(log);
        }
        let (log, unproven) = match unfollowed {
            Some(log) => (log, 0),
            None => salvage(host, &keys, anchor).map(|(state, lost)| (with(state), lost))?,
        };
        log.set_condition(Condition::Broken { unproven });
        log.suspects.add_records();
        Ok(log)
    }
}

/// Reads the entries that are left, and counts those that are lost. It fails if none is.
fn salvage(host: &Host, keys: &Keys, anchor: &[u8]) -> Result<(State, u64)> {
    let (anchor, last) = (Position::decrypt_anchor(keys, anchor)?, entry::last_sequence(host)?);
    let read = |sequence| unless_damaged(entry::read(host, keys, sequence));
    let newest = entry::newest_readable(host, keys, last)?.ok_or(ErrorCode::Damaged)?;
    let (base, mut lost) = (newest.body.base, 0);
    let mut state = match unless_damaged(State::restore(host, keys, anchor, base))? {
        Some(state) => state,
        None => {
            let mut blank = State::new(keys, anchor)?;
            blank.skip_to(base.saturating_sub(1));
            blank
        }
    };
    for sequence in state.head().sequence + 1..=last {
        let is_applied = match read(sequence)? {
            Some(entry) if lost == 0 => state.apply(keys, &entry).map(|()| true)?,
            Some(entry) => unless_damaged(state.apply_past_gap(keys, &entry))?.is_some(),
            None => false,
        };
        lost += u64::from(!is_applied);
    }
    let is_current = last >= anchor.sequence && state.header_serial <= keys.header.body().serial;
    require(lost > 0 && is_current, ErrorCode::Damaged)?;
    state.skip_to(last);
    state.base = state.base.max(base);
    Ok((state, lost))
}
