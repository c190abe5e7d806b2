//! Imports of restic repositories.
