//! See `src/containers.rs`.
#![cfg_attr(fuzzing, no_main)]

sealstore_fuzz::target!(containers);
