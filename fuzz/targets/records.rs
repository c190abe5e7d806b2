//! See `src/records.rs`.
#![cfg_attr(fuzzing, no_main)]

sealstore_fuzz::target!(records);
