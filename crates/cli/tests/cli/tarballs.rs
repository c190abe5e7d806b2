//! Archives that GNU tar writes and reads.
