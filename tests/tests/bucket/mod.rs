//! Stores in a bucket.

mod server;
