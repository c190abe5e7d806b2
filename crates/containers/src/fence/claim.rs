//! A claim says who may write to a bucket. Claims are numbered, and only the newest counts.

use std::time::Duration;

use crate::{
    Error, ObjectId, ObjectKind, ObjectName, Storage,
    encoding::{Fields, append_checksum, strip_checksum},
    envelope::MAX_FILE_BYTES,
    environment::Environment,
};

const MAGIC: [u8; 8] = *b"SEALCLM\n";
const VERSION: u16 = 1;
const HOLDER_BYTES: usize = 96;
/// The byte that is 1 in a released claim has this value in a brief holder's others.
const BRIEF: u8 = 2;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Claim {
    /// Random, and the same in all claims of one opening.
    pub(super) opening: u128,
    /// Stands for the holder's cache folder, which only one process at a time can lock.
    pub(super) seat: u128,
    /// How long others wait for the next claim before they take over.
    pub(super) lease: Duration,
    /// The holder has closed the store.
    pub(super) is_released: bool,
    /// It has, and no log entry of any writer can still be on its way.
    pub(super) is_settled: bool,
    /// The holder ends by itself, so others wait for it.
    pub(super) is_brief: bool,
    /// For people to read.
    pub(super) holder: String,
    /// A key header that must be stored before anyone writes again.
    pub(super) header: Option<(ObjectId, Vec<u8>)>,
}

pub(super) fn name(number: u128) -> ObjectName {
    ObjectName { kind: ObjectKind::Claim, id: ObjectId(number) }
}

impl Claim {
    pub(super) fn new(environment: &dyn Environment, seat: u128, lease: Duration) -> Self {
        Self {
            opening: environment.random(),
            seat,
            lease,
            is_released: false,
            is_settled: false,
            is_brief: false,
            holder: environment.process_name(),
            header: None,
        }
    }

    pub(super) fn encode(&self) -> Vec<u8> {
        let mut holder = self.holder.clone().into_bytes();
        holder.resize(HOLDER_BYTES, 0);
        let state =
            if self.is_brief && !self.is_released { BRIEF } else { self.is_released.into() };
        let mut bytes = [
            &MAGIC[..],
            &VERSION.to_le_bytes(),
            &[state, self.is_settled.into()],
            &u32::try_from(self.lease.as_millis()).unwrap_or(u32::MAX).to_le_bytes(),
            &self.opening.to_le_bytes(),
            &self.seat.to_le_bytes(),
            &holder,
        ]
        .concat();
        if let Some((id, file)) = &self.header {
            bytes.extend(id.0.to_le_bytes().iter().chain(file));
        }
        append_checksum(0, &mut bytes);
        bytes
    }

    /// Nothing, if it is damaged.
    pub(super) fn read(storage: &dyn Storage, number: u128) -> Result<Option<Self>, Error> {
        let bytes = storage.read(name(number), 0, MAX_FILE_BYTES)?;
        let body = strip_checksum(0, &bytes).and_then(|body| body.strip_prefix(&MAGIC));
        let mut fields = Fields(body.unwrap_or_default());
        match fields.u16() {
            Some(version) if version > VERSION => Err(Error::NewerFormat),
            _ => Ok(Self::parse(fields)),
        }
    }

    fn parse(mut fields: Fields) -> Option<Self> {
        let [state, settled]: [u8; 2] = fields.array()?;
        let (is_released, is_brief, is_settled) = (state == 1, state == BRIEF, settled == 1);
        let lease = Duration::from_millis(fields.u32()?.into());
        let (opening, seat) = (fields.array()?, fields.array()?);
        let holder = fields.array::<HOLDER_BYTES>()?.into_iter();
        let holder = holder.filter(|byte| matches!(byte, b' '..=b'~')).map(char::from).collect();
        let header = fields.array().map(|id| (ObjectId(u128::from_le_bytes(id)), fields.0.into()));
        let [opening, seat] = [opening, seat].map(u128::from_le_bytes);
        Some(Self { opening, seat, lease, is_released, is_settled, is_brief, holder, header })
    }
}
