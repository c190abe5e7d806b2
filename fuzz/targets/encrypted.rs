//! See `src/messages/encrypted.rs`.
#![cfg_attr(fuzzing, no_main)]

sealstore_fuzz::target!(encrypted);
