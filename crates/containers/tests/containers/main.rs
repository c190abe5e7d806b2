//! Tests of the public API, in one binary so that they link once.

#![cfg(test)]

mod caches;
mod catalog;
mod large;
mod memory;
mod objects;
mod parity;
mod scrub;
mod serve;
mod spares;
mod store;
mod stripes;
mod support;
mod tags;
