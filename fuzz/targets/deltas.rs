//! See `src/deltas.rs`.
#![cfg_attr(fuzzing, no_main)]

sealstore_fuzz::target!(deltas);
