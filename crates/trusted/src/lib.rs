//! The trusted core of sealstore: all that sees plaintext or keys.

#![no_std]
#![forbid(unsafe_code)]

extern crate alloc;

mod platform;

pub use platform::{Platform, PlatformError, SealingKey};
