//! The help of each command.
