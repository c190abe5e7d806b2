//! The fields of a fixed header, in the v7, ustar, star and GNU layouts.

use std::ops::Range;

use super::BLOCK_BYTES;

pub(super) const MODE: Range<usize> = 100..108;
pub(super) const UID: Range<usize> = 108..116;
pub(super) const GID: Range<usize> = 116..124;
pub(super) const SIZE: Range<usize> = 124..136;
pub(super) const MTIME: Range<usize> = 136..148;
pub(super) const USER: Range<usize> = 265..297;
pub(super) const GROUP: Range<usize> = 297..329;
pub(super) const MAJOR: Range<usize> = 329..337;
pub(super) const MINOR: Range<usize> = 337..345;
const NAME: Range<usize> = 0..100;
const CHECKSUM: Range<usize> = 148..156;
const TYPE: usize = 156;
const TARGET: Range<usize> = 157..257;
const MAGIC: Range<usize> = 257..263;
const PREFIX: Range<usize> = 345..500;

/// A block whose checksum is right.
pub(super) struct Header(pub [u8; BLOCK_BYTES]);

impl Header {
    pub(super) fn parse(block: &[u8]) -> Option<Self> {
        let block: [u8; BLOCK_BYTES] = block.try_into().ok()?;
        let recorded: i32 = number(&block[CHECKSUM])?;
        let mut summed = block;
        summed[CHECKSUM].fill(b' ');
        let unsigned: i32 = summed.iter().map(|&byte| i32::from(byte)).sum();
        // Old versions of Sun's and HP's tar added the bytes up as signed.
        let signed = || summed.iter().map(|&byte| i32::from(byte as i8)).sum::<i32>();
        (recorded == unsigned || recorded == signed()).then_some(Self(block))
    }

    pub(super) fn type_flag(&self) -> u8 {
        self.0[TYPE]
    }

    pub(super) fn name(&self) -> Vec<u8> {
        // GNU's layout has times where ustar has the start of a long name.
        match self.text(PREFIX) {
            prefix @ [_, ..] if self.is_ustar() => [prefix, b"/", self.text(NAME)].concat(),
            _ => self.text(NAME).to_vec(),
        }
    }

    pub(super) fn target(&self) -> &[u8] {
        self.text(TARGET)
    }

    pub(super) fn is_ustar(&self) -> bool {
        self.0[MAGIC] == *b"ustar\0"
    }

    pub(super) fn text(&self, field: Range<usize>) -> &[u8] {
        until_nul(self.field(field))
    }

    pub(super) fn number<T: TryFrom<i128>>(&self, field: Range<usize>) -> Option<T> {
        number(self.field(field))
    }

    /// A v7 header ends before the magic number, and the rest of its block means nothing.
    fn field(&self, field: Range<usize>) -> &[u8] {
        let is_v7 = !self.0[MAGIC].starts_with(b"ustar");
        if is_v7 && field.start >= MAGIC.start { &[] } else { &self.0[field] }
    }
}

pub(super) fn until_nul(bytes: &[u8]) -> &[u8] {
    bytes.split(|&byte| byte == 0).next().unwrap_or_default()
}

/// A numeric field of up to 12 bytes, in octal or in GNU's base 256. A blank one is 0, since some
/// writers leave the fields blank that they have no use for.
pub(super) fn number<T: TryFrom<i128>>(field: &[u8]) -> Option<T> {
    let base_256 = |high: i128, low: &[u8]| low.iter().fold(high, |n, &it| n << 8 | i128::from(it));
    let value = match field {
        [0x80, low @ ..] => base_256(0, low),
        [0xff, low @ ..] => base_256(-1, low),
        _ => {
            // Some old writers let the NUL that ends one field spill into the next.
            let text = until_nul(field.strip_prefix(b"\0").unwrap_or(field)).trim_ascii_start();
            let mut digits = text.iter().take_while(|byte| !byte.is_ascii_whitespace());
            digits.try_fold(0, |n, &it| Some(n << 3 | i128::from(char::from(it).to_digit(8)?)))?
        }
    };
    value.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::number;

    #[test]
    fn reads_each_way_to_write_a_number() {
        let cases: [(&[u8], _); 9] = [
            (b"0000644\0", Some(0o644)),
            (b"   644 \0", Some(0o644)),
            (b"\x00000644 ", Some(0o644)),
            (b"777777777777", Some(0o777_777_777_777)),
            (b"        ", Some(0)),
            (b"\x80\0\0\0\0\0\x01\0", Some(256)),
            (b"\xff\xff\xff\xff\xff\xff\xff\xfe", Some(-2)),
            (b"\x80\x01\0\0\0\0\0\0\0\0\0\0", None),
            (b"0000649\0", None),
        ];
        for (field, value) in cases {
            assert_eq!(number::<i64>(field), value, "{field:?}");
        }
    }
}
