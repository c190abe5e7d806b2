//! See `src/identities.rs`.
#![cfg_attr(fuzzing, no_main)]

sealstore_fuzz::target!(identities);
