//! Reads what a signed enclave file says of itself.

use std::fs::File;
use std::io::Read;
use std::path::Path;

use crate::{BackendKind, LoadError, Role};

/// Each role's `ProdID` in `enclave/build`. They change whenever `enclave/boundary.edl` does.
const PRODUCT_IDS: [(u16, Role); 3] =
    [(0x5301, Role::Store), (0x5302, Role::Keys), (0x5303, Role::Prover)];
/// Far more than any enclave file; it bounds what a wrong path makes us read.
const MAX_FILE_BYTES: u64 = 256 << 20;

const METADATA_MAGIC: u64 = 0x86A8_0294_635D_0E4C;
/// The note's header and its name, "sgx_metadata", come before Intel's `metadata_t`.
const METADATA_IN_NOTE: usize = 12 + 13;
const SIGSTRUCT_IN_METADATA: usize = 64;
const DEBUG_ATTRIBUTE: u8 = 2;

/// The identity that a signed enclave file states.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct EnclaveInfo {
    /// MRENCLAVE.
    pub measurement: [u8; 32],
    /// ISVSVN.
    pub security_version: u16,
    /// Whether the signature lets a host start it in debug mode.
    pub debug: bool,
    /// Whether it was linked for the simulator or for hardware.
    pub kind: BackendKind,
    /// Which program it holds.
    pub role: Role,
}

/// Reads the identity of a signed enclave from its signature structure. Needs no SDK.
///
/// The processor refuses a file whose pages do not hash to the stated measurement, so no other
/// code can run under it. Only rebuilding the enclave shows what source it stands for.
pub fn measure(signed_enclave: &Path) -> Result<EnclaveInfo, LoadError> {
    read(signed_enclave).map(|(info, _)| info)
}

pub(crate) fn read(path: &Path) -> Result<(EnclaveInfo, Vec<u8>), LoadError> {
    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes))
        .map_err(|error| LoadError::Read { path: path.into(), error })?;
    let info = parse(&bytes).ok_or_else(|| LoadError::NotAnEnclave { path: path.into() })?;
    Ok((info, bytes))
}

fn parse(elf: &[u8]) -> Option<EnclaveInfo> {
    let metadata = section(elf, b".note.sgxmeta")?.get(METADATA_IN_NOTE..)?;
    let sigstruct = metadata.get(SIGSTRUCT_IN_METADATA..)?;
    if u64::from_le_bytes(field(metadata, 0)?) != METADATA_MAGIC {
        return None;
    }
    let product = u16::from_le_bytes(field(sigstruct, 1024)?);
    let (_, role) = PRODUCT_IDS.into_iter().find(|(id, _)| *id == product)?;
    let ([attributes], [enforced]) = (field(sigstruct, 928)?, field(sigstruct, 944)?);
    // Intel's loader tells the two kinds apart by the same symbol.
    let simulated = names(section(elf, b".dynstr")?).any(|name| name == b"g_global_data_sim");
    Some(EnclaveInfo {
        role,
        measurement: field(sigstruct, 960)?,
        security_version: u16::from_le_bytes(field(sigstruct, 1026)?),
        debug: (attributes | !enforced) & DEBUG_ATTRIBUTE != 0,
        kind: if simulated { BackendKind::Simulator } else { BackendKind::Hardware },
    })
}

/// Returns a section of a little-endian 64-bit ELF file.
fn section<'a>(elf: &'a [u8], name: &[u8]) -> Option<&'a [u8]> {
    if !elf.starts_with(b"\x7fELF\x02\x01") {
        return None;
    }
    let contents = |header| elf.get(size(header, 24)?..)?.get(..size(header, 32)?);
    let count = u16::from_le_bytes(field(elf, 60)?);
    let mut headers = elf.get(size(elf, 40)?..)?.chunks_exact(64).take(count.into());
    let table = contents(headers.clone().nth(u16::from_le_bytes(field(elf, 62)?).into())?)?;
    let name_of = |header| {
        let start = usize::try_from(u32::from_le_bytes(field(header, 0)?)).ok()?;
        names(table.get(start..)?).next()
    };
    contents(headers.find(|header| name_of(header) == Some(name))?)
}

fn names(table: &[u8]) -> impl Iterator<Item = &[u8]> {
    table.split(|&byte| byte == 0)
}

fn size(bytes: &[u8], at: usize) -> Option<usize> {
    u64::from_le_bytes(field(bytes, at)?).try_into().ok()
}

fn field<const N: usize>(bytes: &[u8], at: usize) -> Option<[u8; N]> {
    bytes.get(at..)?.first_chunk().copied()
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIGSTRUCT: usize = 64 + METADATA_IN_NOTE + SIGSTRUCT_IN_METADATA;

    fn file(symbols: &[u8]) -> Vec<u8> {
        let mut elf = vec![0; SIGSTRUCT + 1808];
        let mut headers = Vec::new();
        let mut describe = |name: u32, start: usize, length: usize| {
            let place = [start, length].map(|value| (value as u64).to_le_bytes()).concat();
            headers.extend([&name.to_le_bytes()[..], &[0; 20], &place, &[0; 24]].concat());
        };
        describe(1, 64, elf.len() - 64);
        for (name, table) in [(15, symbols), (0, b"\0.note.sgxmeta\0.dynstr\0")] {
            describe(name, elf.len(), table.len());
            elf.extend(table);
        }
        for (at, value) in [
            (0, &b"\x7fELF\x02\x01"[..]),
            (40, &(elf.len() as u64).to_le_bytes()),
            (60, &[3, 0, 2, 0]),
            (64 + METADATA_IN_NOTE, &METADATA_MAGIC.to_le_bytes()),
            (SIGSTRUCT + 944, &[0xff]),
            (SIGSTRUCT + 960, &[9; 32]),
            (SIGSTRUCT + 1024, &PRODUCT_IDS[0].0.to_le_bytes()),
            (SIGSTRUCT + 1026, &[5, 1]),
        ] {
            elf[at..][..value.len()].copy_from_slice(value);
        }
        [elf, headers].concat()
    }

    #[test]
    fn reads_the_identity() {
        let info = parse(&file(b"\0g_global_data\0")).unwrap();
        assert_eq!((info.measurement, info.security_version), ([9; 32], 261));
        assert_eq!((info.debug, info.kind), (false, BackendKind::Hardware));
        assert_eq!(parse(&file(b"\0g_global_data_sim\0")).unwrap().kind, BackendKind::Simulator);
    }

    #[test]
    fn debug_is_possible_when_it_is_set_or_not_enforced() {
        for at in [928, 944] {
            let mut elf = file(b"");
            elf[SIGSTRUCT + at] ^= DEBUG_ATTRIBUTE;
            assert!(parse(&elf).unwrap().debug);
        }
    }

    #[test]
    fn refuses_unsigned_foreign_and_cut_files() {
        let elf = file(b"");
        assert!((0..elf.len()).all(|length| parse(&elf[..length]).is_none()));
        // Every byte is damaged in turn, so that no offset or size can cause a panic.
        let fatal: Vec<_> = (0..elf.len())
            .filter(|&at| {
                let mut damaged = elf.clone();
                damaged[at] ^= 0xff;
                parse(&damaged).is_none()
            })
            .collect();
        assert!([0, 64 + METADATA_IN_NOTE, SIGSTRUCT + 1024].iter().all(|at| fatal.contains(at)));
    }
}
