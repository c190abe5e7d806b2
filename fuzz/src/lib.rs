//! What the fuzz targets do with their input.
//!
//! The other crates' entry points for this exist only under `cargo fuzz` and clippy, and so does
//! all here but a stub for each target.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a panic is a finding")]

// No macro repeats the condition, since rustfmt would not find the modules in it.
#[cfg(any(fuzzing, clippy))]
pub mod containers;
#[cfg(any(fuzzing, clippy))]
pub mod deltas;
#[cfg(any(fuzzing, clippy))]
mod host;
#[cfg(any(fuzzing, clippy))]
pub mod identities;
#[cfg(any(fuzzing, clippy))]
mod input;
#[cfg(any(fuzzing, clippy))]
pub mod messages;
#[cfg(any(fuzzing, clippy))]
pub mod nbd;
#[cfg(any(fuzzing, clippy))]
pub mod records;
#[cfg(any(fuzzing, clippy))]
mod site;
#[cfg(any(fuzzing, clippy))]
pub mod trees;

#[cfg(any(fuzzing, clippy))]
pub use self::{
    input::{Parser, run, write_seeds},
    messages::encrypted,
};

/// Makes a fuzz target of the `PARSERS` in a module.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        #[cfg(fuzzing)]
        libfuzzer_sys::fuzz_target!(
            init: $crate::write_seeds(stringify!($name), $crate::$name::PARSERS),
            |input: &[u8]| {
                $crate::run($crate::$name::PARSERS, input);
            }
        );

        #[cfg(not(fuzzing))]
        fn main() -> Result<(), &'static str> {
            Err(concat!("run `cargo fuzz run --sanitizer none ", stringify!($name), "`"))
        }
    };
}
