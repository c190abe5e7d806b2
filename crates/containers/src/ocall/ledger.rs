//! The files in which upkeep keeps its encrypted ledger from one run to the next.
//!
//! The core says where each page lies, and checks all that it reads. So nothing here can do worse
//! than cost it a full pass.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use parking_lot::Mutex;
use sealstore_proto::internal::{ReadLedger, SaveLedger, WriteLedger};

use crate::{
    Error,
    access::Access,
    environment::{OpenFile, OpenMode},
    io_errors::{AtPath, if_present},
};

const PAGES_FILE: &str = "ledger.pages";
const ROOT_FILE: &str = "ledger.root";
const NEXT_ROOT_FILE: &str = "ledger.next";
/// Anything longer would not fit in a reply.
const MAX_READ_BYTES: u64 = 24 << 20;
const MAX_OFFSET: u64 = 1 << 44;

pub(crate) struct LedgerFiles {
    access: Arc<Access>,
    /// The file of pages, which is opened anew for each run.
    pages: Mutex<Option<Box<dyn OpenFile>>>,
}

impl LedgerFiles {
    pub(crate) fn new(access: Arc<Access>) -> Self {
        Self { access, pages: Mutex::default() }
    }

    /// Reads a page or the root. What is missing or cut short reads as empty.
    pub(super) fn read(&self, call: &ReadLedger) -> Result<Vec<u8>, Error> {
        let Some(range) = call.page else { return Ok(self.read_root()?.unwrap_or_default()) };
        let page = self.with_pages(|file| read_range(file, range.offset, range.length));
        Ok(if_present(page)?.unwrap_or_default())
    }

    pub(super) fn write(&self, call: &WriteLedger) -> Result<(), Error> {
        self.access.check_writer()?;
        if call.offset > MAX_OFFSET {
            return Err(Error::BadRequest("a page lies too far into the ledger"));
        }
        Ok(self.with_pages(|file| file.write_all_at(&call.page, call.offset))?)
    }

    /// Makes the pages durable and then replaces the root, or with no root deletes the ledger.
    pub(super) fn save(&self, call: &SaveLedger) -> Result<(), Error> {
        self.access.check_writer()?;
        let (files, next) = (&self.access.files, self.path(NEXT_ROOT_FILE));
        if call.root.is_empty() {
            self.close();
            for name in [ROOT_FILE, PAGES_FILE] {
                files.remove_if_present(&self.path(name))?;
            }
            return Ok(());
        }
        self.with_pages(|file| file.sync())?;
        let file = files.open(&next, OpenMode::Truncate).at(&next)?;
        file.write_all_at(&call.root, 0).and_then(|()| file.sync()).at(&next)?;
        files.rename(&next, &self.path(ROOT_FILE))?;
        Ok(files.sync_folder(&self.access.index_folder())?)
    }

    /// Lets go of the open file, which another process may replace before the next run.
    pub(super) fn close(&self) {
        *self.pages.lock() = None;
    }

    fn read_root(&self) -> io::Result<Option<Vec<u8>>> {
        self.close();
        let file = if_present(self.access.files.open(&self.path(ROOT_FILE), OpenMode::Read))?;
        file.map(|file| read_range(&*file, 0, file.metadata()?.length)).transpose()
    }

    fn with_pages<T>(&self, work: impl FnOnce(&dyn OpenFile) -> io::Result<T>) -> io::Result<T> {
        let path = self.path(PAGES_FILE);
        match &mut *self.pages.lock() {
            Some(file) => work(&**file),
            closed => work(&**closed.insert(self.open_pages(&path)?)),
        }
        .at(&path)
    }

    fn open_pages(&self, path: &Path) -> io::Result<Box<dyn OpenFile>> {
        let mode = if self.access.is_writer { OpenMode::Create } else { OpenMode::Read };
        self.access.files.open(path, mode).at(path)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.access.index_folder().join(name)
    }
}

fn read_range(file: &dyn OpenFile, offset: u64, length: u64) -> io::Result<Vec<u8>> {
    if length > MAX_READ_BYTES || offset.saturating_add(length) > file.metadata()?.length {
        return Ok(Vec::new());
    }
    let mut bytes = vec![0; length as usize];
    file.read_exact_at(&mut bytes, offset).map(|()| bytes)
}
