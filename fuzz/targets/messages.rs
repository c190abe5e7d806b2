//! See `src/messages.rs`.
#![cfg_attr(fuzzing, no_main)]

sealstore_fuzz::target!(messages);
