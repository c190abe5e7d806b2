//! Tests of the public API, in one binary so that they link once.

#![cfg(test)]

mod catalog;
mod objects;
mod serve;
mod store;
mod support;
mod tags;
