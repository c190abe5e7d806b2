//! Tells a reader of a folder that the log has not grown, without listing thousands of entries.
//!
//! The core asks at the start of each session, and a command may have one for each snapshot.

use parking_lot::Mutex;

use crate::{Error, ObjectId, ObjectKind, ObjectName, Objects};

/// Only a listing finds the entries beyond a gap, so there is one after so many answers.
const MOST_ANSWERS: u32 = 64;

/// The newest entry of the last listing, and how often it has been the answer since.
#[derive(Default)]
pub(crate) struct NewestEntry(Mutex<Option<(ObjectId, u32)>>);

impl NewestEntry {
    /// What listing one log entry gives.
    pub(super) fn list(&self, objects: &Objects) -> Result<Vec<ObjectId>, Error> {
        let known = self.0.lock().as_mut().and_then(|(id, answers)| {
            *answers = answers.saturating_add(1);
            (*answers <= MOST_ANSWERS).then_some(*id)
        });
        if let Some(id) = known.filter(|&id| is_newest(objects, id).unwrap_or(false)) {
            return Ok(vec![id]);
        }
        let listed = objects.list(ObjectKind::LogEntry, None, 1)?;
        *self.0.lock() = listed.first().map(|&id| (id, 0));
        Ok(listed)
    }
}

fn is_newest(objects: &Objects, id: ObjectId) -> Result<bool, Error> {
    let has = |kind, id| Ok::<_, Error>(objects.file_size(ObjectName { kind, id })?.is_some());
    for next in [1, 2].map(|step| ObjectId(id.0.saturating_add(step))) {
        if has(ObjectKind::LogEntry, next)? || has(ObjectKind::SpareLogEntry, next)? {
            return Ok(false);
        }
    }
    // Shortening may have deleted the next ones, but it stores a checkpoint before it does.
    let checkpoint = objects.list(ObjectKind::Checkpoint, None, 1)?.pop();
    Ok(checkpoint <= Some(id) && has(ObjectKind::LogEntry, id)?)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Storage, StoreOptions, storage::LocalStorage};

    #[test]
    fn the_answer_follows_new_entries_shortening_and_in_time_a_gap() {
        let folder = tempfile::tempdir().unwrap();
        let storage = LocalStorage::new(folder.path());
        let objects =
            Objects::new(LocalStorage::read_only(folder.path()), &StoreOptions::default());
        let create = |kind, id| storage.create(ObjectName { kind, id: ObjectId(id) }, &[]).unwrap();
        let newest = NewestEntry::default();
        let answer = || newest.list(&objects).unwrap()[0].0;

        create(ObjectKind::LogEntry, 1);
        assert_eq!([answer(), answer()], [1, 1]);
        create(ObjectKind::SpareLogEntry, 2);
        assert_eq!(answer(), 2);
        create(ObjectKind::LogEntry, 2);
        create(ObjectKind::LogEntry, 9);
        create(ObjectKind::Checkpoint, 9);
        assert_eq!(answer(), 9);
        create(ObjectKind::LogEntry, 20);
        assert!((0..MOST_ANSWERS).all(|_| answer() == 9), "no listing is made");
        assert_eq!(answer(), 20);
    }
}
