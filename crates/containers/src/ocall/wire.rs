//! Converts between the fields of OCall messages and this crate's types.

use bytes::Bytes;
use sealstore_proto::internal as proto;

use crate::{Error, Health, ObjectId, ObjectKind, ObjectName, Part, Tag};

pub(super) fn part(name: ObjectName, part: Part) -> proto::Part {
    proto::Part {
        id: id_bytes(name.id),
        key_generation: part.key_generation,
        salt: Bytes::copy_from_slice(&part.salt),
        payload: part.payload,
    }
}

pub(super) fn health(health: Health) -> proto::Health {
    match health {
        Health::Sound => proto::Health::Sound,
        Health::Mendable => proto::Health::Mendable,
        Health::Mended => proto::Health::Mended,
        Health::Damaged => proto::Health::Damaged,
        Health::Missing => proto::Health::Missing,
    }
}

pub(super) fn convert<T, U>(
    items: &[T],
    each: impl FnMut(&T) -> Result<U, Error>,
) -> Result<Vec<U>, Error> {
    items.iter().map(each).collect()
}

pub(super) fn array<const N: usize>(bytes: &[u8]) -> Result<[u8; N], Error> {
    bytes.try_into().map_err(|_| Error::BadRequest("an id or a salt has the wrong length"))
}

pub(super) fn id(bytes: &Bytes) -> Result<ObjectId, Error> {
    array(bytes).map(|bytes| ObjectId(u128::from_be_bytes(bytes)))
}

pub(super) fn id_bytes(id: ObjectId) -> Bytes {
    Bytes::copy_from_slice(&id.0.to_be_bytes())
}

pub(super) fn kind(number: i32) -> Result<ObjectKind, Error> {
    ObjectKind::from_number(number).ok_or(Error::BadRequest("not a known kind of object"))
}

pub(super) fn name(name: Option<&proto::ObjectName>) -> Result<ObjectName, Error> {
    let name = name.ok_or(Error::BadRequest("an object has no name"))?;
    Ok(ObjectName { kind: kind(name.kind)?, id: id(&name.id)? })
}

pub(super) fn tags(hashes: &[u64]) -> Vec<Tag> {
    hashes.iter().copied().map(Tag::new).collect()
}
