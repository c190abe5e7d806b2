//! Restores over what is already there, with each option.
