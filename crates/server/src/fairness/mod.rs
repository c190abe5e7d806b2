//! Shares threads, memory and connections among tenants, so that none can crowd the others out.
//!
//! A [`SlotPool`] and the [`Workers`] make a tenant wait for its turn, and a [`Pool`] refuses it at
//! once. Nothing here knows about the core, the store or gRPC.

mod admission;
mod fair_queue;
mod party;
mod pool;
mod slot_pool;
mod workers;

pub(crate) use self::{
    admission::Admission,
    party::{Party, RemotePeer},
    pool::{Pool, Share},
    slot_pool::{SessionSlot, SlotPool, Waiters},
    workers::Workers,
};
