//! Recovers as much as possible from an object's file, whatever state it is in.

use bytes::Bytes;

use super::{
    BAD_SECTOR, HEADER_BYTES, Header, Part, Span,
    sectors::{self, CONTENT_BYTES, Geometry, SECTOR_BYTES, SectorChecksums},
};
use crate::{Error, ObjectName, erasure};

const NO_HEADER: Error = Error::Damaged("the header is lost");

/// An object, or what is left of it.
#[derive(Clone, Debug)]
pub struct Restored {
    pub(crate) header: Header,
    /// It has zeros in the sectors that are lost.
    pub(crate) payload: Bytes,
    /// Whether every byte of the file was as it should be.
    pub(crate) was_sound: bool,
    /// The lost sectors that held some of the payload.
    lost: Vec<usize>,
}

impl Restored {
    /// Fails only if the header is lost, or of a newer format.
    pub(crate) fn from_file(name: ObjectName, file: &[u8]) -> Result<Self, Error> {
        let checksums = SectorChecksums::of(name);
        let header = match Header::parse(name, file) {
            Err(Error::Damaged(_)) => None,
            parsed => Some(parsed?),
        };
        let (geometry, length) = match header {
            Some(header) => (header.geometry(), header.file_length()),
            None => {
                let mut sectors = file.chunks(SECTOR_BYTES).enumerate();
                let sound = sectors.find_map(|(number, sector)| checksums.check(number, sector));
                let (_, geometry) = sound.filter(|(_, it)| it.parity > 0).ok_or(NO_HEADER)?;
                (geometry, geometry.sectors() * SECTOR_BYTES)
            }
        };
        let content = |number: usize| {
            let start = number * SECTOR_BYTES;
            let checked =
                checksums.check(number, file.get(start..length.min(start + SECTOR_BYTES))?);
            checked.filter(|(_, stated)| *stated == geometry).map(|(content, _)| content)
        };
        let found: Vec<_> = (0..geometry.sectors()).map(content).collect();

        let rebuilt = rebuild(geometry, &found);
        if !rebuilt.is_empty() {
            let mut mended = found.clone();
            rebuilt.iter().for_each(|(number, content)| mended[*number] = Some(content));
            let restored = Self::join(name, header, geometry, &mended);
            let is_right = |it: &Self| !it.is_whole() || it.header.describes(&it.payload);
            if let Some(restored) = restored.filter(is_right) {
                return Ok(restored);
            }
        }
        let was_sound = header.is_some() && file.len() == length && !found.contains(&None);
        Ok(Self { was_sound, ..Self::join(name, header, geometry, &found).ok_or(NO_HEADER)? })
    }

    /// Takes a header, its payload and any padding, if they agree with each other.
    pub(crate) fn from_shard(name: ObjectName, shard: Bytes) -> Option<Self> {
        let header = Header::parse(name, &shard).ok()?;
        let payload = shard.slice_ref(shard[HEADER_BYTES..].get(..header.payload_length)?);
        let is_right = header.describes(&payload);
        is_right.then_some(Self { header, payload, was_sound: false, lost: Vec::new() })
    }

    fn join(
        name: ObjectName,
        header: Option<Header>,
        geometry: Geometry,
        sectors: &[Option<&[u8]>],
    ) -> Option<Self> {
        let parse = |number: usize, at| Header::parse(name, sectors[number]?.get(at..)?).ok();
        let header = header
            .or_else(|| parse(0, 0))
            .or_else(|| parse(geometry.data - 1, CONTENT_BYTES - HEADER_BYTES))
            .filter(|header| header.geometry() == geometry)?;
        let (mut body, mut lost) = (vec![0; HEADER_BYTES + header.payload_length], Vec::new());
        let wanted = sectors::holding(&(0..header.payload_length));
        for (number, room) in wanted.zip(body.chunks_mut(CONTENT_BYTES)) {
            match sectors[number] {
                Some(content) => room.copy_from_slice(content.get(..room.len())?),
                None => lost.push(number),
            }
        }
        let payload = Bytes::from(body).slice(HEADER_BYTES..);
        Some(Self { header, payload, was_sound: false, lost })
    }

    /// The object's name.
    pub fn name(&self) -> ObjectName {
        self.header.name
    }

    /// The whole payload, with zeros in the sectors that are lost.
    pub fn part(&self) -> Part {
        self.header.part(self.payload.clone())
    }

    /// The bytes of its file. If it is whole, they are those that it was created with.
    pub fn encode(&self) -> Result<Vec<u8>, Error> {
        super::encode(&self.header, &[&self.payload])
    }

    /// Whether nothing of its payload is lost.
    pub fn is_whole(&self) -> bool {
        self.lost.is_empty()
    }

    /// A span of the payload, unless some of it is lost.
    pub(crate) fn get(&self, span: Span) -> Result<Part, Error> {
        let range = self.header.locate(span)?;
        let sectors = sectors::holding(&range);
        if self.lost.iter().any(|number| sectors.contains(number)) {
            return Err(BAD_SECTOR);
        }
        Ok(self.header.part(self.payload.slice(range)))
    }
}

/// The missing sectors of data in each group that has enough left, with their numbers.
fn rebuild(geometry: Geometry, sectors: &[Option<&[u8]>]) -> Vec<(usize, Vec<u8>)> {
    let mut rebuilt = Vec::new();
    for (data, parity) in geometry.groups() {
        let numbers: Vec<usize> = data.clone().collect();
        let [data, parity] =
            [data, parity].map(|group| group.map(|number| sectors[number]).collect::<Vec<_>>());
        let decoded = erasure::decode(&data, &parity).unwrap_or_default();
        rebuilt.extend(decoded.into_iter().map(|(position, content)| (numbers[position], content)));
    }
    rebuilt
}
