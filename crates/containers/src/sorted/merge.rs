//! Joins sorted sources of entries into one.

use std::{io, iter};

use super::{Entries, Entry};

/// For each key, the entry of the first source that has one. It ends after an error.
pub(crate) fn newest_of(sources: Vec<Entries<'_>>) -> impl Iterator<Item = io::Result<Entry>> {
    let mut sources: Vec<_> = sources.into_iter().map(Iterator::peekable).collect();
    iter::from_fn(move || {
        // An error counts as less than any key, so it comes out at once.
        let heads = sources.iter_mut().enumerate().filter_map(|(place, source)| {
            Some((source.peek()?.as_ref().ok().map(|(key, _)| key), place))
        });
        let (_, place) = heads.min()?;
        let entry = sources[place].next()?;
        match &entry {
            Ok((key, _)) => sources.iter_mut().for_each(|source| {
                source.next_if(|hidden| hidden.as_ref().is_ok_and(|(other, _)| other == key));
            }),
            Err(_) => sources.clear(),
        }
        Some(entry)
    })
}
