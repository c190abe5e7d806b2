//! Restores over what is already there.
