//! Whether a store has stripes, and how wide they are.

/// How a store's containers are protected against the loss of whole files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Striping {
    /// They are not.
    Off,
    /// Of each stripe's files, any `parity` may be lost. It costs about `parity / containers` in
    /// space, and a rebuild reads `containers` files.
    On {
        /// The containers in a stripe, from 1 to [`MAX_CONTAINERS`](Self::MAX_CONTAINERS).
        containers: u8,
        /// The parity objects in a stripe, from 1 to [`MAX_PARITY`](Self::MAX_PARITY).
        parity: u8,
    },
}

impl Striping {
    /// The most containers in a stripe. Making or using one holds them all in memory.
    pub const MAX_CONTAINERS: u8 = 32;
    /// The most parity objects in a stripe.
    pub const MAX_PARITY: u8 = 8;

    /// What upkeep gives a large folder that has no setting. It costs about 3%.
    pub(crate) const DEFAULT: Self = Self::On { containers: 32, parity: 1 };

    /// How many containers a full stripe has.
    pub(crate) fn containers(self) -> usize {
        self.encode()[0].into()
    }

    /// How many parity objects a stripe has.
    pub(crate) fn parity(self) -> usize {
        self.encode()[1].into()
    }

    pub(crate) fn encode(self) -> [u8; 2] {
        match self {
            Self::Off => [0, 0],
            Self::On { containers, parity } => [containers, parity],
        }
    }

    pub(crate) fn decode(bytes: &[u8]) -> Option<Self> {
        match *bytes {
            [0, 0] => Some(Self::Off),
            [containers @ 1..=Self::MAX_CONTAINERS, parity @ 1..=Self::MAX_PARITY] => {
                Some(Self::On { containers, parity })
            }
            _ => None,
        }
    }
}
