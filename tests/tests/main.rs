//! The client, the daemon and the trusted core, tested together over loopback.

#![allow(clippy::unwrap_used, clippy::panic)]

mod ambiguous_writes;
mod bucket;
mod durability;
mod encrypted;
mod exposed_keys;
mod history;
mod hostile_host;
mod impostors;
mod keys;
mod limits;
mod lost_index;
mod places;
mod platforms;
mod privacy;
mod protocol;
mod quotas;
mod reduction;
mod redundancy;
mod replication;
mod rollback;
mod round_trip;
mod secrecy;
mod shielded;
mod simulator;
mod tenants;
mod transports;
mod upkeep;
mod volumes;
