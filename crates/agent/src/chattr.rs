//! The flags of a file or a directory that `chattr` sets, and their letters.

/// Each flag that a snapshot keeps, with its letter in `chattr`. The others, such as `e`, say how
/// one file system has laid the file out, and mean nothing for a copy.
pub(crate) const LETTERS: [(u32, char); 16] = [
    (0x1, 's'),
    (0x2, 'u'),
    (0x4, 'c'),
    (0x8, 'S'),
    (IMMUTABLE, 'i'),
    (APPEND_ONLY, 'a'),
    (0x40, 'd'),
    (0x80, 'A'),
    (0x400, 'm'),
    (0x4000, 'j'),
    (0x8000, 't'),
    (0x1_0000, 'D'),
    (0x2_0000, 'T'),
    (0x80_0000, 'C'),
    (0x200_0000, 'x'),
    (0x2000_0000, 'P'),
];
pub(crate) const IMMUTABLE: u32 = 0x10;
pub(crate) const APPEND_ONLY: u32 = 0x20;

/// The letters of `flags`, such as `ia`.
pub(crate) fn letters(flags: u32) -> String {
    LETTERS.iter().filter(|(flag, _)| flags & flag != 0).map(|(_, letter)| letter).collect()
}
