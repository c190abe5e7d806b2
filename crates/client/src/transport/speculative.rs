//! The client's end of a speculative channel, which carries key requests outside the inner TLS
//! under masks that the key service can compute in advance.

use bytes::Bytes;
use sealstore_authority::masks::{Masks, Nonce};
use sealstore_proto::v1::{self, keys_reply::Kind};

use super::link::Link;
use crate::{Error, Result, random::random_bytes};

/// All that a client keeps of a channel between uploads. It is never saved to disk, because an
/// older copy of it would reuse masks.
#[derive(Clone, Copy)]
pub(crate) struct ChannelPosition {
    nonce: Nonce,
    /// Neither end has used any page of masks from this one on.
    counter: u64,
}

pub(crate) struct SpeculativeChannel {
    pub(crate) position: ChannelPosition,
    /// The masks, while the channel is open.
    pub(crate) masks: Option<Masks>,
}

impl SpeculativeChannel {
    pub(crate) fn new(position: Option<ChannelPosition>) -> Result<Self> {
        let fresh = || random_bytes().map(|nonce| ChannelPosition { nonce, counter: 0 });
        Ok(Self { position: position.map_or_else(fresh, Ok)?, masks: None })
    }

    pub(crate) fn opening(&self, admission: v1::Admission) -> v1::OpenChannel {
        let ChannelPosition { nonce, counter } = self.position;
        v1::OpenChannel { admission: Some(admission), nonce: nonce.to_vec().into(), counter }
    }

    pub(crate) fn open(&mut self, key: &[u8]) -> Result<()> {
        let key = key.try_into().map_err(Error::protocol)?;
        self.masks = Some(Masks::new(&key, self.position.nonce, self.position.counter)?);
        Ok(())
    }

    pub(crate) async fn exchange(&mut self, link: &Link, requests: &[u8]) -> Result<Option<Kind>> {
        let Some(masks) = &mut self.masks else { return Ok(Some(Kind::IsClosed(true))) };
        let ChannelPosition { nonce, counter } = self.position;
        let answer_at = Masks::after(counter, requests.len());
        // The answer's pages count as used even if it never comes.
        self.position.counter = Masks::after(answer_at, requests.len());
        masks.skip_to(counter);
        let (nonce, masked) = (nonce.to_vec().into(), masks.mask(requests)?.into());
        Ok(match link.masked_keys(v1::MaskedRequest { nonce, counter, masked }).await?.kind {
            Some(Kind::Keys(masked)) => Some(Kind::Keys(Bytes::from_owner(
                masks.unmask(answer_at, &masked).map_err(Error::protocol)?,
            ))),
            // Any other answer is not authenticated, so the host could have made it up. It can only
            // cause a wait or a reopening.
            wait @ Some(Kind::RetrySeconds(_)) => wait,
            _ => Some(Kind::IsClosed(true)),
        })
    }
}
