//! The client's end of the inner TLS, which the host carries and cannot read.

use std::{
    io::{BufRead, ErrorKind, Write},
    sync::Arc,
};

use rustls::{ClientConnection, pki_types::CertificateDer, sign::CertifiedKey};
use sealstore_authority::certificate::CORE_NAME;
use sealstore_common::tunnel::MAX_TUNNEL_BYTES;
use sealstore_proto::framing::Deframer;

use super::tls_config;
use crate::{Error, Result};

const RECORD_BYTES: usize = 16 << 10;
const RECORD_OVERHEAD: usize = 22;
const RECORDS_A_MESSAGE: usize = MAX_TUNNEL_BYTES / (RECORD_BYTES + RECORD_OVERHEAD);

pub(super) struct InnerTls(ClientConnection);

impl InnerTls {
    /// The plaintext whose records fit in one message of the tunnel.
    pub(super) const MESSAGE_BYTES: usize = RECORDS_A_MESSAGE * RECORD_BYTES;

    /// A session that trusts only the attested certificate `core`.
    pub(super) fn new(
        core: CertificateDer<'static>,
        credentials: Arc<CertifiedKey>,
    ) -> Result<Self> {
        let config = tls_config::inner_config(core, credentials)?;
        let name = CORE_NAME.try_into().map_err(Error::protocol)?;
        let mut tls = ClientConnection::new(Arc::new(config), name).map_err(Error::protocol)?;
        tls.set_buffer_limit(None);
        Ok(Self(tls))
    }

    /// Returns the records to send.
    pub(super) fn encrypt(&mut self, plaintext: &[u8]) -> Result<Vec<u8>> {
        let mut records = Vec::with_capacity(plaintext.len() + RECORDS_A_MESSAGE * RECORD_OVERHEAD);
        // Encrypt one record at a time, so that each is still in the CPU's cache when it is copied
        // out.
        for plaintext in plaintext.chunks(RECORD_BYTES) {
            self.0.writer().write_all(plaintext).map_err(Error::protocol)?;
            self.take_records(&mut records)?;
        }
        Ok(records)
    }

    /// Gives the plaintext of `records` to `replies`, and returns the records to send in answer.
    pub(super) fn decrypt(
        &mut self,
        mut records: &[u8],
        replies: &mut Deframer,
    ) -> Result<Vec<u8>> {
        while !records.is_empty() {
            if self.0.read_tls(&mut records).map_err(Error::protocol)? == 0 {
                break;
            }
            self.0.process_new_packets().map_err(|error| {
                tls_config::explain(&error).unwrap_or_else(|| Error::protocol(error))
            })?;
            let mut reader = self.0.reader();
            loop {
                let length = match reader.fill_buf() {
                    Ok([]) => break,
                    Ok(plaintext) => {
                        replies.push(plaintext).map_err(Error::protocol)?;
                        plaintext.len()
                    }
                    Err(error) if error.kind() == ErrorKind::WouldBlock => break,
                    Err(error) => return Err(Error::protocol(error)),
                };
                reader.consume(length);
            }
        }
        let mut answer = Vec::new();
        self.take_records(&mut answer).map(|()| answer)
    }

    fn take_records(&mut self, records: &mut Vec<u8>) -> Result<()> {
        while self.0.wants_write() {
            self.0.write_tls(records).map_err(Error::protocol)?;
        }
        Ok(())
    }
}
