//! Decides when a fault strikes, and remembers which have.
//!
//! Each round allows only a few kinds. With all at once, nearly any error would have an excuse, and
//! work would seldom get far enough to reach its later stages.

use std::{cell::RefCell, collections::BTreeMap, fmt};

use super::{
    dice,
    tally::{self, Fault},
    trace::note,
};

#[derive(Default)]
struct Faults {
    /// The chance of each kind that is allowed now, at each place where it could strike.
    chances: BTreeMap<Fault, f64>,
    /// How many more may strike in this round.
    left: u32,
    /// Those since the last audit.
    struck: BTreeMap<Fault, u64>,
    /// One of those has cut a key rotation short, and the core has stopped writing.
    has_halted: bool,
    /// A fault that strikes once its targets have begun with each of these texts in turn.
    aimed: Option<(Fault, &'static [&'static str])>,
}

thread_local! {
    static FAULTS: RefCell<Faults> = RefCell::default();
}

/// Lets up to `most` faults strike, each kind with its own chance.
pub(crate) fn allow(chances: BTreeMap<Fault, f64>, most: u32) {
    note!("round with {:?}", chances.keys());
    FAULTS.with_borrow_mut(|faults| (faults.chances, faults.left) = (chances, most));
}

pub(crate) fn stop() {
    note!("faults stop");
    FAULTS.with_borrow_mut(|faults| faults.chances.clear());
}

pub(crate) fn is_allowed(fault: Fault) -> bool {
    FAULTS.with_borrow(|faults| faults.chances.contains_key(&fault))
}

/// Whether it is time for this kind. A caller that then finds a target calls [`inject`].
pub(crate) fn is_due(fault: Fault) -> bool {
    let chance = FAULTS.with_borrow(|it| it.chances.get(&fault).copied().filter(|_| it.left > 0));
    chance.is_some_and(dice::chance)
}

/// Records a fault that the caller brings about.
pub(crate) fn inject(fault: Fault, target: impl fmt::Display) {
    note!("FAULT {fault:?}: {target}");
    FAULTS.with_borrow_mut(|faults| {
        faults.left = faults.left.saturating_sub(1);
        *faults.struck.entry(fault).or_default() += 1;
    });
}

/// Whether this kind strikes `target` now. If so, the caller must bring it about.
pub(crate) fn strikes(fault: Fault, target: impl fmt::Display) -> bool {
    (is_due(fault) || is_aimed_at(fault, &target)) && {
        inject(fault, target);
        true
    }
}

/// Has one fault strike at the target that begins with the last of `cues`, after the others.
#[cfg(test)]
pub(crate) fn aim(fault: Fault, cues: &'static [&'static str]) {
    FAULTS.with_borrow_mut(|faults| faults.aimed = Some((fault, cues)));
}

fn is_aimed_at(fault: Fault, target: &impl fmt::Display) -> bool {
    FAULTS.with_borrow_mut(|faults| match faults.aimed {
        Some((kind, [cue, rest @ ..])) if kind == fault && target.to_string().starts_with(cue) => {
            faults.aimed = Some((kind, rest));
            rest.is_empty()
        }
        _ => false,
    })
}

/// Whether any of these has struck since the last audit.
pub(crate) fn has_struck(kinds: &[Fault]) -> bool {
    FAULTS.with_borrow(|faults| kinds.iter().any(|kind| faults.struck.contains_key(kind)))
}

/// Whether this kind has struck at any time in the run.
pub(crate) fn has_ever_struck(fault: Fault) -> bool {
    has_struck(&[fault]) || tally::update(|tally| tally.faults.contains_key(&fault))
}

pub(crate) fn note_halt() {
    FAULTS.with_borrow_mut(|faults| faults.has_halted = true);
}

/// Whether a core has stopped writing since the last audit.
pub(crate) fn has_halted() -> bool {
    FAULTS.with_borrow(|faults| faults.has_halted)
}

/// Counts the faults since the last audit, now that another has passed. They excuse nothing more.
pub(crate) fn count_as_checked() {
    FAULTS.with_borrow_mut(|faults| faults.has_halted = false);
    for (fault, count) in FAULTS.with_borrow_mut(|faults| std::mem::take(&mut faults.struck)) {
        tally::update(|tally| *tally.faults.entry(fault).or_default() += count);
    }
}
