//! Records what a host sees of deduplication, and measures what that gives away.
//!
//! A [`Recorder`] stands at the OCall boundary of a scratch store. What it saw becomes a [`View`],
//! which has the measures.
//!
//! ```
//! use sealstore_leakage::{ChunkNumber, View};
//!
//! // Three chunks were sent 5, 1 and 1 times, and the host saw each of those.
//! let seen = [(0, 5), (1, 1), (2, 1)].map(|(chunk, times)| (ChunkNumber(chunk), times));
//! let view = View::new(vec![5, 1, 1], seen);
//! assert_eq!(view.crowd(0), 1);
//! assert_eq!(view.identified(), 2.0);
//! ```

#![forbid(unsafe_code)]

mod recorder;
mod view;

pub use recorder::{Recorder, Recording};
pub use view::{ChunkNumber, View};
