//! The hashes behind the sketches. Changing one orphans every stored sketch.

/// The rolling hash covers this many bytes: older ones have been shifted out.
pub(crate) const WINDOW: usize = u32::BITS as usize;

static GEAR: [u32; 256] = constants(0);

/// Moves the Gear hash's window on by one byte.
#[inline(always)]
pub(crate) fn roll(hash: u32, byte: u8) -> u32 {
    (hash << 1).wrapping_add(GEAR[usize::from(byte)])
}

/// One step of SplitMix64: a bijection in which every input bit affects every output bit.
pub(crate) const fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// A table of arbitrary numbers, different for each `table`.
pub(crate) const fn constants<const N: usize>(table: u64) -> [u32; N] {
    let mut values = [0; N];
    let mut index = 0;
    while index < N {
        values[index] = mix(table << 32 | index as u64) as u32;
        index += 1;
    }
    values
}
