//! Privacy schemes with limits so low that a small test reaches them.

use std::num::NonZeroU32;

use sealstore_client::{Access, Bound, Eviction, Method, Privacy, Scheme};

pub const MAX_REFERENCES: NonZeroU32 = NonZeroU32::new(3).unwrap();
pub const BOUNDED: Method = Method::Bounded { max_references: MAX_REFERENCES };
pub const ESTIMATED: Method = Method::Estimated(Bound::References(MAX_REFERENCES));

pub fn hiding(access: Access, eviction: Eviction) -> Method {
    Method::FrequencyHiding { max_references: MAX_REFERENCES, access, eviction }
}

pub fn counted(method: Method, counters: u32) -> Scheme {
    Scheme::Counted { method, counters }
}

/// Each scheme but the default. Their variants and the padding go by `seed`.
pub fn schemes(seed: u64) -> [Privacy; 5] {
    use Eviction::*;
    let seed = seed as usize;
    let access = [Access::Bucket, Access::Direct, Access::KAnonymous(3)][seed % 3];
    let eviction = [LeastExternal, Random, LeastRecent, LeastFrequent][seed % 4];
    let budget = Method::Estimated(Bound::BudgetPercent(NonZeroU32::new(50).unwrap()));
    let mut all = [
        Scheme::PerTenant,
        Scheme::Epoch { chunks: Some([24, 200][seed % 2]), time: None },
        counted(BOUNDED, 256),
        counted([ESTIMATED, budget][seed % 2], 256),
        counted(hiding(access, eviction), 256),
    ]
    .map(Privacy::from);
    all[seed % 5].frame_padding = NonZeroU32::new(4096);
    all
}
