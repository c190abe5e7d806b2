//! Runs the real binary as a user would, embedded and through `serve` on loopback.
#![cfg(test)]

mod checking;
mod errors;
mod harness;
mod keys;
mod options;
mod policy;
mod retention;
mod serving;
mod streams;
mod tenants;
mod trees;
mod upkeep;
