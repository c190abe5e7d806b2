//! What the ledger knows of each recipe that must be kept: a snapshot's, a volume's or an upload's.

use alloc::{sync::Arc, vec::Vec};

use sealstore_format::{Link, Parser, Result, WireWriter};
use spin::Mutex;

use super::{
    paged::{Key, Paged, Value},
    queues::{Queue, Queues, Scan},
};

#[derive(Clone, Copy)]
pub(crate) struct Root {
    pub(crate) link: Link,
    /// Recipes that are next to each other in this order tend to share their containers.
    pub(crate) order: u64,
    /// A repair has found its snapshot damaged, so parts of it may be gone.
    pub(crate) is_damaged: bool,
    /// The chunks beneath it count its references.
    pub(crate) is_held: bool,
    /// Nothing needs it any more, but those references have yet to be taken back.
    pub(crate) is_purged: bool,
}

impl Root {
    pub(crate) fn new(link: Link, order: u64, is_damaged: bool) -> Self {
        Self { link, order, is_damaged, is_held: false, is_purged: false }
    }
}

/// The roots of all recipes that are kept, a snapshot's by its id.
pub(crate) struct Roots {
    pub(super) map: Mutex<Paged<Root>>,
    pub(super) queues: Arc<Queues>,
}

impl Roots {
    /// Notes a recipe that must be kept, unless its key is known already.
    pub(crate) fn add(&self, key: Key, root: Root) -> Result<()> {
        let mut roots = self.map.lock();
        if roots.with(key, |known| known.is_purged = false)?.is_none() {
            roots.replace(key, Some(root))?;
            self.queues.add(Queue::Unheld, roots.page_of(key));
        }
        Ok(())
    }

    pub(crate) fn has(&self, key: Key) -> Result<bool> {
        Ok(self.map.lock().get(key)?.is_some())
    }

    /// Notes that a recipe need not be kept any more.
    pub(crate) fn purge(&self, key: Key) -> Result<()> {
        self.change(key, |root| root.is_purged = true)?;
        self.queues.add(Queue::Purged, self.map.lock().page_of(key));
        Ok(())
    }

    pub(crate) fn change(&self, key: Key, change: impl FnOnce(&mut Root)) -> Result<()> {
        self.map.lock().with(key, change).map(drop)
    }

    pub(crate) fn remove(&self, key: Key) -> Result<()> {
        self.map.lock().replace(key, None).map(drop)
    }

    /// The next of the `wanted` roots that `scan` has not given yet, in their order.
    pub(crate) fn next(
        &self,
        scan: &mut Scan,
        wanted: impl Fn(&Root) -> bool,
    ) -> Result<Option<Vec<(Key, Root)>>> {
        self.queues
            .next_batch(&self.map, scan, |key, it| wanted(it).then_some((it.order, (key, *it))))
    }
}

impl Value for Root {
    fn bytes(&self) -> usize {
        size_of::<Self>()
    }

    fn write(&self, out: &mut WireWriter) {
        self.link.write_with_level(out);
        out.number(self.order);
        out.number(self.is_damaged);
        out.number(self.is_held);
        out.number(self.is_purged);
    }

    fn parse(parser: &mut Parser<'_>) -> Result<Self> {
        Ok(Self {
            link: Link::parse_with_level(parser)?,
            order: parser.number(u64::MAX)?,
            is_damaged: parser.flag()?,
            is_held: parser.flag()?,
            is_purged: parser.flag()?,
        })
    }
}
