//! The names and numbers of this machine's users and groups.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::Arc;

use nix::unistd::{Gid, Group, Uid, User};

use crate::Entry;

/// A snapshot may hold any number of owners, so the memory for their lookups needs a limit.
const MAX_REMEMBERED: usize = 1 << 16;

/// Remembers each lookup for one operation, since a lookup may ask a directory server.
#[derive(Default)]
pub(crate) struct Accounts {
    user_names: HashMap<u32, Option<Arc<str>>>,
    group_names: HashMap<u32, Option<Arc<str>>>,
    uids: HashMap<Arc<str>, Option<u32>>,
    gids: HashMap<Arc<str>, Option<u32>>,
}

impl Accounts {
    /// Gives `entry` the names that its owner's and its group's numbers have here.
    pub(crate) fn add_names(&mut self, entry: &mut Entry) {
        entry.user = remembered(&mut self.user_names, &entry.uid, |&uid| {
            Some(User::from_uid(Uid::from_raw(uid)).ok()??.name.into())
        });
        entry.group = remembered(&mut self.group_names, &entry.gid, |&gid| {
            Some(Group::from_gid(Gid::from_raw(gid)).ok()??.name.into())
        });
    }

    /// The numbers that the entry's owner and group have here. A name that this machine does not
    /// know keeps its recorded number, as in tar.
    pub(crate) fn local_owner(&mut self, entry: &Entry) -> (u32, u32) {
        let uid = entry.user.as_ref().and_then(|name| self.uid_of(name));
        let gid = entry.group.as_ref().and_then(|name| self.gid_of(name));
        (uid.unwrap_or(entry.uid), gid.unwrap_or(entry.gid))
    }

    pub(crate) fn uid_of(&mut self, name: &Arc<str>) -> Option<u32> {
        remembered(&mut self.uids, name, |name| Some(User::from_name(name).ok()??.uid.as_raw()))
    }

    pub(crate) fn gid_of(&mut self, name: &Arc<str>) -> Option<u32> {
        remembered(&mut self.gids, name, |name| Some(Group::from_name(name).ok()??.gid.as_raw()))
    }
}

fn remembered<K: Clone + Eq + Hash, V: Clone>(
    known: &mut HashMap<K, V>,
    key: &K,
    look_up: impl FnOnce(&K) -> V,
) -> V {
    if let Some(value) = known.get(key) {
        return value.clone();
    }
    if known.len() >= MAX_REMEMBERED {
        known.clear();
    }
    known.entry(key.clone()).or_insert_with(|| look_up(key)).clone()
}
