//! The host's side of a key server's OCalls: it keeps the enclave's sealed files in a folder.

use std::{
    fs::{self, File},
    io::{self, Write},
    path::PathBuf,
};

use bytes::Bytes;
use prost::Message;
use sealstore_ecall::Host;
use sealstore_proto::internal::{
    self, HostFailure, HostReply, HostRequest, SealedFile, host_reply::Reply, host_request::Call,
};

/// Answers the key enclave's OCalls from a folder.
pub(crate) struct KeyServerHost(pub(crate) PathBuf);

impl Host for KeyServerHost {
    fn call(&self, request: Vec<u8>) -> Vec<u8> {
        let done = |()| Reply::Done(internal::Done {});
        let reply = match HostRequest::decode(Bytes::from(request)).ok().and_then(|it| it.call) {
            Some(Call::KeepSealed(keep)) => self.keep(keep.file(), &keep.sealed).map(done),
            Some(Call::ReadSealed(file)) => self.read(file.try_into().unwrap_or_default()),
            Some(Call::Pause(_)) => {
                std::thread::sleep(std::time::Duration::from_micros(50));
                Ok(done(()))
            }
            _ => Ok(Reply::Failure(HostFailure::BadRequest.into())),
        };
        let reply = reply.unwrap_or_else(|error| {
            tracing::error!("cannot use the files in {:?}: {error}", self.0);
            Reply::Failure(HostFailure::Io.into())
        });
        HostReply { reply: Some(reply) }.encode_to_vec()
    }
}

impl KeyServerHost {
    fn path(&self, file: SealedFile) -> PathBuf {
        self.0.join(match file {
            SealedFile::Secrets => "secrets.sealed",
            SealedFile::Counts => "counts.sealed",
        })
    }

    fn keep(&self, file: SealedFile, sealed: &[u8]) -> io::Result<()> {
        let mut new = tempfile::NamedTempFile::new_in(&self.0)?;
        new.write_all(sealed)?;
        new.as_file().sync_all()?;
        new.persist(self.path(file))?;
        File::open(&self.0)?.sync_all()
    }

    fn read(&self, file: SealedFile) -> io::Result<Reply> {
        let records = match fs::read(self.path(file)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Vec::new(),
            read => vec![read?.into()],
        };
        // The counts are out of date once the core has them, so a start after a crash must not
        // find them again.
        if file == SealedFile::Counts && !records.is_empty() {
            fs::remove_file(self.path(file))?;
            File::open(&self.0)?.sync_all()?;
        }
        Ok(Reply::Records(internal::CatalogRecords { records }))
    }
}
