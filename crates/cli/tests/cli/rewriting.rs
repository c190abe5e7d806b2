//! `rewrite`.
