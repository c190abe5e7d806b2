//! Imports the snapshots of a restic repository.
