//! Writes a snapshot into a directory, and nowhere else.
//!
//! Every system call names one component inside a directory that this restore opened without
//! following links. No existing file is ever written to: it is replaced by a new inode.

mod content;
mod create;
mod file;
mod metadata;
mod restorer;
mod salvage;
mod sync;
#[cfg(test)]
mod tests;

pub(crate) use restorer::restore;
