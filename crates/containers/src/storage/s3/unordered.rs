//! Lists on a server that does not keep its keys in order.
//!
//! `rclone serve s3` lists by the time of writing, and starts after a key only if that exists. A
//! short listing there would give the oldest log entry for the newest, and look right.

use std::{collections::BTreeSet, sync::atomic::Ordering::Relaxed};

use object_store::list::{PaginatedListOptions, PaginatedListStore};

use super::{PAGE_KEYS, S3Storage, keys};
use crate::{Error, ObjectId, ObjectKind, ObjectName};

impl S3Storage {
    /// Tests whether the server lists in order, which shows only if some key begins with `start`.
    pub(crate) fn test_order(&self, start: &str) -> Result<(), Error> {
        // No key of a store comes after this one.
        let end = format!("{start}~");
        let (listed, _) = self.page(start, Some(&end), None, 1)?;
        self.is_unordered.fetch_or(listed.iter().any(|listed| listed.key < end), Relaxed);
        Ok(())
    }

    /// Reads whole folders, and sorts them here. Such a server walks all that is under a prefix for
    /// each page, so a kind that has subfolders is listed one subfolder at a time.
    pub(super) fn list_unordered(
        &self,
        kind: ObjectKind,
        below: Option<ObjectId>,
        limit: usize,
    ) -> Result<Vec<ObjectId>, Error> {
        let (start, slash) = keys::layout(kind);
        let after = below.map(|id| keys::key(ObjectName { kind, id })).unwrap_or_default();
        let folders = match slash {
            Some(_) => self.names_in(start)?,
            None => [start.to_owned()].into(),
        };
        let is_wanted = |folder: &&String| {
            folder.ends_with('/') && (**folder > after || after.starts_with(*folder))
        };
        let mut ids = Vec::new();
        for folder in folders.iter().filter(is_wanted) {
            if ids.len() >= limit {
                break;
            }
            let later = self.names_in(folder)?.into_iter().filter(|key| *key > after);
            ids.extend(later.filter_map(|key| keys::parse(kind, &key)));
        }
        ids.truncate(limit);
        Ok(ids)
    }

    /// The keys in a folder, and its subfolders with a slash at their end.
    fn names_in(&self, folder: &str) -> Result<BTreeSet<String>, Error> {
        let (mut names, mut token) = (BTreeSet::new(), None);
        loop {
            let page = self.request(|client| {
                let start = format!("{}{folder}", self.prefix);
                let options = PaginatedListOptions {
                    delimiter: Some("/".into()),
                    page_token: token.clone(),
                    max_keys: Some(PAGE_KEYS),
                    ..Default::default()
                };
                async move { client.list_paginated(Some(&start), options).await }
            })?;
            let files = page.result.objects.iter().map(|object| object.location.to_string());
            let folders = page.result.common_prefixes.iter().map(|folder| format!("{folder}/"));
            let own = |name: String| Some(name.strip_prefix(&self.prefix)?.to_owned());
            names.extend(files.chain(folders).filter_map(own));
            if page.page_token.is_none() || page.page_token == token {
                return Ok(names);
            }
            token = page.page_token;
        }
    }
}
