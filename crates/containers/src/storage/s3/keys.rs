//! Maps object names to keys, and back.
//!
//! S3 lists keys only in ascending order, and a store wants the greatest ids first.
//! So a key holds its id's complement.

use crate::{ObjectId, ObjectKind, ObjectName};

/// The start of every key of a kind, and the digit before which a slash stands. Some servers keep
/// each level in a folder, and list a large one slowly.
pub(crate) fn layout(kind: ObjectKind) -> (&'static str, Option<usize>) {
    match kind {
        ObjectKind::KeyHeader => ("keys/headers/", None),
        ObjectKind::SealedKeys => ("keys/sealed/", None),
        ObjectKind::LogEntry => ("log/", Some(30)),
        ObjectKind::Checkpoint => ("checkpoints/", None),
        ObjectKind::Container => ("containers/", Some(2)),
        ObjectKind::Stripe => ("stripes/", Some(2)),
        ObjectKind::Replica => ("replica/", None),
        ObjectKind::SpareKeyHeader => ("spares/headers/", None),
        ObjectKind::SpareSealedKeys => ("spares/sealed/", None),
        ObjectKind::SpareLogEntry => ("spares/log/", Some(30)),
        ObjectKind::Suspect => ("suspects/", None),
        ObjectKind::Lease => ("claims/", None),
        ObjectKind::CopyNote => ("copies/", None),
        ObjectKind::CatalogCopy => ("catalog/", None),
    }
}

pub(crate) fn key(name: ObjectName) -> String {
    let ((start, slash), mut digits) = (layout(name.kind), format!("{:032x}", !name.id.0));
    slash.into_iter().for_each(|at| digits.insert(at, '/'));
    format!("{start}{digits}")
}

/// Accepts only the exact text that [`key`] gives, so that what is listed can be read.
pub(crate) fn parse(kind: ObjectKind, text: &str) -> Option<ObjectId> {
    let digits = text.strip_prefix(layout(kind).0)?.replace('/', "");
    let id = ObjectId(!u128::from_str_radix(&digits, 16).ok()?);
    (key(ObjectName { kind, id }) == text).then_some(id)
}
