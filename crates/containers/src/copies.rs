//! What a store and its copies know of each other, and how a copy lies in a bucket.
