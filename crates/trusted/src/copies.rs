//! What the host says of the store's copies. Replication has no key, so none of it is proved.

use alloc::vec::Vec;

use prost::Message;
use sealstore_boundary::Host;
use sealstore_proto::{
    internal::{ListObjects, ObjectName, ObjectRead, host_reply::Reply, host_request::Call},
    v1::CopyStatus,
};

/// The host's kind of object for these notes. No object of the core's has it.
const NOTE_KIND: i32 = 14;
const MAX_COPIES: usize = 64;
const MAX_NAME_BYTES: usize = 4096;

/// The notes. The status of the store itself must not fail for want of them, so those that cannot
/// be read count as one copy that was never updated.
pub(crate) fn noted(host: &Host) -> Vec<CopyStatus> {
    let unreadable = || CopyStatus { name: "(unreadable note)".into(), ..Default::default() };
    let list = ListObjects { kind: NOTE_KIND, limit: MAX_COPIES as u32, ..Default::default() };
    let Ok(Reply::Ids(listed)) = host.call(Call::List(list)) else {
        return alloc::vec![unreadable()];
    };
    // The id 0 holds what replication keeps for itself.
    let ids = listed.ids.into_iter().filter(|id| id.iter().any(|&byte| byte != 0));
    let read = |id| {
        let read = ObjectRead { name: Some(ObjectName { kind: NOTE_KIND, id }), range: None };
        CopyStatus::decode(host.read(alloc::vec![read]).ok()?.pop()?.payload).ok()
    };
    let notes = ids.take(MAX_COPIES).map(read);
    let notes = Vec::from_iter(notes.map(|it| it.filter(|it| it.name.len() <= MAX_NAME_BYTES)));
    let lost = notes.contains(&None).then(unreadable);
    notes.into_iter().flatten().chain(lost).collect()
}
