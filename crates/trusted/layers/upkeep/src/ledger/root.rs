//! What the ledger knows of one recipe that must be kept: a snapshot's, a volume's or an upload's.

use sealstore_format::{Link, Parser, Result, WireWriter};

use super::paged::Value;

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
