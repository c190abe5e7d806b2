//! What the clients do during a round, and the model of what they have been promised.

pub(crate) mod backups;
pub(crate) mod data;
pub(crate) mod edits;
pub(crate) mod model;
pub(crate) mod reading;
pub(crate) mod replica;
pub(crate) mod upkeep;
pub(crate) mod volumes;
pub(crate) mod worker;
