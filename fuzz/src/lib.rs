//! What the fuzz targets do with their input.
//!
//! The other crates' entry points for this exist only under `cargo fuzz` and clippy, and so does
//! all here but a stub for each target.
#![allow(clippy::unwrap_used, clippy::expect_used, clippy::panic, reason = "a panic is a finding")]

macro_rules! when_fuzzing {
    ($($item:item)*) => { $(#[cfg(any(fuzzing, clippy))] $item)* };
}

when_fuzzing! {
    pub mod containers;
    pub mod deltas;
    mod host;
    pub mod identities;
    mod input;
    pub mod messages;
    pub mod records;
    mod site;
    pub mod trees;

    pub use input::{Parser, run, write_seeds};
}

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
