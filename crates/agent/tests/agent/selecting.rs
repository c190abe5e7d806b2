//! What a backup takes from its sources.
