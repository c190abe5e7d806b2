//! Random bytes from the operating system.

use ring::rand::{SecureRandom, SystemRandom};

use crate::{Error, Result};

pub(crate) fn random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    SystemRandom::new()
        .fill(&mut bytes)
        .map_err(|_| Error::invalid("the system gave no randomness"))?;
    Ok(bytes)
}
