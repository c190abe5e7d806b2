//! Small sketches that find a similar chunk.
//!
//! A [`Sketch`] is a few [`SuperFeature`]s. Two chunks that share one probably share most of their
//! content, and unrelated chunks almost never do. So a map from super-feature to chunk finds a base
//! for delta compression without comparing any data.
//!
//! Sketches are the same on every platform. This crate never allocates, and uses AVX2 only where
//! `sealstore-cpu` allows it, so it runs in an enclave. It never hides anything either: a sketch reveals
//! facts about its chunk, and a collision is easy to forge. Key or encrypt a sketch before it
//! leaves, and treat a match as a hint.
//!
//! ```
//! use std::collections::HashMap;
//! use sealstore_similarity::Method;
//!
//! let monday: String = (0..900).map(|n| format!("order {n}: {} paid\n", n * n)).collect();
//! let tuesday = monday.replace("order 450:", "refund 450:");
//!
//! let mut index = HashMap::new();
//! for feature in Method::Odess.sketch(monday.as_bytes()).unwrap().features() {
//!     index.insert(feature, "monday");
//! }
//!
//! let sketch = Method::Odess.sketch(tuesday.as_bytes()).unwrap();
//! let base = sketch.features().iter().find_map(|feature| index.get(feature));
//! assert_eq!(base, Some(&"monday"));
//! ```

#![no_std]

mod finesse;
mod hash;
mod odess;
mod sampling;
mod sketch;

pub use sketch::{Method, Sketch, SuperFeature};
