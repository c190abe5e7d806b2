//! A stripe with one parity object. That is the XOR of its members, so one can be added or taken
//! out without reading the others.

use super::format::{shard, shard_length};
use crate::{ObjectId, envelope::Restored, erasure};

pub(super) struct Sum {
    pub(super) members: Vec<ObjectId>,
    pub(super) parity: Vec<u8>,
}

impl Sum {
    /// Adds a container, which must not be a member yet.
    pub(super) fn add(&mut self, container: &Restored) {
        self.members.push(container.name().id);
        self.apply(container);
    }

    /// Takes out a container, which must be a member.
    pub(super) fn remove(&mut self, member: &Restored) {
        self.members.retain(|&id| id != member.name().id);
        self.apply(member);
    }

    /// Cuts the parity down to what members of at most `longest` bytes need. Returns nothing if the
    /// rest was not zeros, since the parity then does not match its members.
    pub(super) fn cut_to(mut self, longest: usize) -> Option<Self> {
        let rest = self.parity.split_off(shard_length(longest).min(self.parity.len()));
        rest.iter().all(|&byte| byte == 0).then_some(self)
    }

    fn apply(&mut self, container: &Restored) {
        let length = shard_length(container.payload.len());
        self.parity.resize(self.parity.len().max(length), 0);
        erasure::xor_into(&mut self.parity, &shard(container, length));
    }
}
