//! How much the host may learn from deduplication, and the limits of those settings.

use core::{num::NonZeroU32, time::Duration};

pub use sealstore_counting::{Access, Bound, Eviction, Method};
use sealstore_proto::v1::{self, privacy};

use crate::{Invalid, require};

const PADDINGS: core::ops::RangeInclusive<u32> = 1 << 10..=256 << 10;
const COUNTERS: core::ops::RangeInclusive<u32> = 1 << 8..=1 << 22;

/// Which equal chunks may share a stored copy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Scheme {
    /// All of them.
    #[default]
    Exact,
    /// Those of one tenant.
    PerTenant,
    /// Those of one epoch, which ends at the first of these limits. It needs one of them.
    Epoch {
        /// How many chunks uploads may send in it.
        chunks: Option<u64>,
        /// How long it may last, in whole seconds by the host's clock.
        time: Option<Duration>,
    },
    /// A limited number of them.
    Counted {
        /// How they are counted.
        method: Method,
        /// The chunks whose counts the core holds, or the columns of its sketch: 256 to 4,194,304.
        counters: u32,
    },
}

/// How much the host may learn. The default saves the most space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Privacy {
    /// Which equal chunks may share a stored copy.
    pub scheme: Scheme,
    /// Pads each new frame to a multiple of this many bytes, 1 KiB to 256 KiB.
    pub frame_padding: Option<NonZeroU32>,
}

impl From<Scheme> for Privacy {
    fn from(scheme: Scheme) -> Self {
        Self { scheme, frame_padding: None }
    }
}

impl Privacy {
    /// Checks that all settings are within their limits.
    pub fn check(&self) -> Result<(), Invalid> {
        require(
            self.frame_padding.is_none_or(|bytes| PADDINGS.contains(&bytes.get())),
            "frames are padded to a multiple of 1 KiB to 256 KiB",
        )?;
        match self.scheme {
            Scheme::Exact | Scheme::PerTenant => Ok(()),
            Scheme::Epoch { chunks, time } => require(
                (chunks.is_some() || time.is_some())
                    && chunks != Some(0)
                    && time.is_none_or(|time| time.as_secs() > 0),
                "an epoch needs a limit of at least one chunk or one second",
            ),
            Scheme::Counted { method, counters } => {
                require(COUNTERS.contains(&counters), "there are 256 to 4,194,304 counters")?;
                let is_within = match method {
                    Method::FrequencyHiding { access: Access::KAnonymous(k), .. } => {
                        (2..=32).contains(&k)
                    }
                    _ => true,
                };
                require(is_within, "k-anonymous access takes a k from 2 to 32")
            }
        }
    }
}

const EVICTIONS: [(Eviction, privacy::Eviction); 4] = [
    (Eviction::Random, privacy::Eviction::Random),
    (Eviction::LeastRecent, privacy::Eviction::LeastRecent),
    (Eviction::LeastFrequent, privacy::Eviction::LeastFrequent),
    (Eviction::LeastExternal, privacy::Eviction::LeastExternal),
];

/// Reads the settings of a policy. What this version does not know is refused, never weakened.
pub fn from_wire(wire: Option<v1::Privacy>) -> Result<Privacy, Invalid> {
    let wire = wire.unwrap_or_default();
    let privacy = scheme_of(&wire)
        .map(|scheme| Privacy { scheme, frame_padding: NonZeroU32::new(wire.frame_padding) })
        .filter(|privacy| to_wire(privacy).unwrap_or_default() == wire)
        .ok_or(Invalid("the privacy settings are unknown, or do not fit together"))?;
    privacy.check().map(|()| privacy)
}

fn scheme_of(wire: &v1::Privacy) -> Option<Scheme> {
    let references = NonZeroU32::new(wire.max_references);
    let method = match wire.scheme() {
        privacy::Scheme::Exact => return Some(Scheme::Exact),
        privacy::Scheme::PerTenant => return Some(Scheme::PerTenant),
        privacy::Scheme::Epoch => {
            let time = wire.epoch_seconds.map(Duration::from_secs);
            return Some(Scheme::Epoch { chunks: wire.epoch_chunks, time });
        }
        privacy::Scheme::Bounded => Method::Bounded { max_references: references? },
        privacy::Scheme::Estimated => {
            let budget = NonZeroU32::new(wire.budget_percent).map(Bound::BudgetPercent);
            Method::Estimated(references.map(Bound::References).or(budget)?)
        }
        privacy::Scheme::FrequencyHiding => Method::FrequencyHiding {
            max_references: references?,
            access: match wire.access() {
                privacy::Access::Direct => Access::Direct,
                privacy::Access::KAnonymous => Access::KAnonymous(wire.anonymity.try_into().ok()?),
                privacy::Access::Bucket => Access::Bucket,
            },
            eviction: EVICTIONS.iter().find(|row| row.1 == wire.eviction())?.0,
        },
    };
    Some(Scheme::Counted { method, counters: wire.counters })
}

/// The settings as a policy holds them; nothing for the default.
pub fn to_wire(privacy: &Privacy) -> Option<v1::Privacy> {
    let frame_padding = privacy.frame_padding.map_or(0, NonZeroU32::get);
    let mut wire = v1::Privacy { frame_padding, ..Default::default() };
    match privacy.scheme {
        Scheme::Exact => {}
        Scheme::PerTenant => wire.set_scheme(privacy::Scheme::PerTenant),
        Scheme::Epoch { chunks, time } => {
            wire.set_scheme(privacy::Scheme::Epoch);
            (wire.epoch_chunks, wire.epoch_seconds) = (chunks, time.map(|time| time.as_secs()));
        }
        Scheme::Counted { method, counters } => {
            wire.counters = counters;
            set_method(&mut wire, method);
        }
    }
    (wire != v1::Privacy::default()).then_some(wire)
}

fn set_method(wire: &mut v1::Privacy, method: Method) {
    match method {
        Method::Bounded { max_references } => {
            wire.set_scheme(privacy::Scheme::Bounded);
            wire.max_references = max_references.get();
        }
        Method::Estimated(bound) => {
            wire.set_scheme(privacy::Scheme::Estimated);
            match bound {
                Bound::References(most) => wire.max_references = most.get(),
                Bound::BudgetPercent(percent) => wire.budget_percent = percent.get(),
            }
        }
        Method::FrequencyHiding { max_references, access, eviction } => {
            wire.set_scheme(privacy::Scheme::FrequencyHiding);
            wire.max_references = max_references.get();
            wire.set_access(match access {
                Access::Direct => privacy::Access::Direct,
                Access::KAnonymous(_) => privacy::Access::KAnonymous,
                Access::Bucket => privacy::Access::Bucket,
            });
            wire.anonymity = if let Access::KAnonymous(k) = access { k.into() } else { 0 };
            EVICTIONS.iter().filter(|it| it.0 == eviction).for_each(|it| wire.set_eviction(it.1));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_that_are_unknown_or_out_of_place_are_refused() {
        let scheme = privacy::Scheme::Bounded.into();
        let good = v1::Privacy { scheme, max_references: 3, counters: 256, ..Default::default() };
        assert_eq!(from_wire(Some(good)).map(|privacy| to_wire(&privacy)), Ok(Some(good)));
        for bad in [
            v1::Privacy { scheme: 99, ..Default::default() },
            v1::Privacy { scheme: privacy::Scheme::Epoch.into(), ..Default::default() },
            v1::Privacy { max_references: 0, ..good },
            v1::Privacy { counters: u32::MAX, ..good },
            v1::Privacy { epoch_chunks: Some(1), ..good },
            v1::Privacy { frame_padding: 1, ..good },
            v1::Privacy { scheme: privacy::Scheme::FrequencyHiding.into(), eviction: 9, ..good },
        ] {
            assert!(from_wire(Some(bad)).is_err(), "{bad:?}");
        }
    }
}
