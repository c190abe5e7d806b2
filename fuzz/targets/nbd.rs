//! See `src/nbd.rs`.
#![cfg_attr(fuzzing, no_main)]

sealstore_fuzz::target!(nbd);
