//! See `src/trees.rs`.
#![cfg_attr(fuzzing, no_main)]

sealstore_fuzz::target!(trees);
