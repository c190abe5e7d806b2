//! Keeps any number of items until they can be printed, without holding them all in memory.

use std::{
    io::{self, BufRead, BufReader, Seek, SeekFrom, Write},
    marker::PhantomData,
};

use serde::{Serialize, de::DeserializeOwned};
use tempfile::SpooledTempFile;

/// Beyond this, the items go to a file with no name under `$TMPDIR`.
const MEMORY_BYTES: usize = 1 << 20;

pub(crate) struct Spool<T> {
    /// A line of JSON for each item.
    file: SpooledTempFile,
    /// Where the last whole line ends.
    end: u64,
    items: PhantomData<T>,
}

impl<T> Default for Spool<T> {
    fn default() -> Self {
        Self { file: SpooledTempFile::new(MEMORY_BYTES), end: 0, items: PhantomData }
    }
}

impl<T: Serialize + DeserializeOwned> Spool<T> {
    /// If this fails, the other items are still there.
    pub(crate) fn push(&mut self, item: &T) -> io::Result<()> {
        let mut line = serde_json::to_vec(item)?;
        line.push(b'\n');
        self.file.seek(SeekFrom::Start(self.end))?;
        self.file.write_all(&line)?;
        self.end += line.len() as u64;
        Ok(())
    }

    /// The items, in the order in which they came.
    pub(crate) fn into_items(mut self) -> io::Result<impl Iterator<Item = io::Result<T>>> {
        self.file.rewind()?;
        let lines = BufReader::new(io::Read::take(self.file, self.end)).lines();
        Ok(lines.map(|line| Ok(serde_json::from_str(&line?)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn many_items_leave_the_memory_and_all_come_back_in_order() {
        let items = || (0..5000).map(|number| format!("line\n{number:0500}"));
        let mut spool = Spool::default();
        items().try_for_each(|item| spool.push(&item)).unwrap();
        assert!(spool.file.is_rolled());
        assert!(spool.into_items().unwrap().map(Result::unwrap).eq(items()));
    }
}
