//! The key with which an unshielded daemon seals. It is kept away from the store, so that a
//! stolen disk is only ciphertext.

use std::{
    fs::{self, DirBuilder, File, Permissions},
    io::{self, Write},
    os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt},
    path::Path,
};

use bytes::Bytes;
use ring::rand::{SecureRandom, SystemRandom};
use sealstore_ecall::{BackendKind, MachineKey};
use zeroize::Zeroizing;

use crate::error::DaemonError;

const FILE_NAME: &str = "machine.key";

/// Creates sealstore's home folder, for its user alone, if it does not exist.
pub fn create_home(home: &Path) -> Result<(), DaemonError> {
    if home.is_dir() {
        return Ok(());
    }
    let created = DirBuilder::new().recursive(true).mode(0o700).create(home).and_then(|()| {
        // The keys in the folder must survive a power cut, so its own entry is synced too. A parent
        // folder that this user cannot open is skipped.
        let folders = home.canonicalize()?;
        folders
            .ancestors()
            .filter_map(|folder| File::open(folder).ok())
            .take(3)
            .try_for_each(|folder| folder.sync_all())
    });
    created.map_err(|error| DaemonError::Home { path: home.into(), error })
}

pub(crate) fn machine_key(home: &Path) -> Result<MachineKey, DaemonError> {
    machine_secret(home).map(|key| MachineKey::from_bytes(*key))
}

/// The secret that a core of this kind mixes into its sealing keys. Only the SGX simulator needs
/// one, because anyone can compute its sealing keys.
pub(crate) fn extra_sealing_key(kind: BackendKind, home: &Path) -> Result<Bytes, DaemonError> {
    match kind {
        BackendKind::Simulator => machine_secret(home).map(Bytes::from_owner),
        _ => Ok(Bytes::new()),
    }
}

fn machine_secret(home: &Path) -> Result<Zeroizing<[u8; 32]>, DaemonError> {
    create_home(home)?;
    let path = home.join(FILE_NAME);
    secret_in(&path).map_err(|error| DaemonError::Home { path, error })
}

/// The 32 random bytes in a file, which is made if it is missing.
pub(crate) fn secret_in(path: &Path) -> io::Result<Zeroizing<[u8; 32]>> {
    let bytes = read_or_create(path, || Ok(random()?.to_vec().into()))?;
    let secret = <[u8; 32]>::try_from(bytes.as_slice());
    secret.map(Into::into).map_err(|_| io::Error::other("it is not 64 hex digits"))
}

/// Reads a file of hex digits. If it is missing, it is first created with the bytes from `make`.
pub(crate) fn read_or_create(
    path: &Path,
    make: impl FnOnce() -> io::Result<Zeroizing<Vec<u8>>>,
) -> io::Result<Zeroizing<Vec<u8>>> {
    let text = match fs::read(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            create(path, &make()?).and_then(|()| fs::read(path))
        }
        read => read,
    };
    let bytes = hex::decode(Zeroizing::new(text?).trim_ascii());
    close_to_others(path)?;
    bytes.map(Into::into).map_err(|_| io::Error::other("it is not hex digits"))
}

/// Makes a key file private again, in case a copy or a restore has opened it to other users.
fn close_to_others(path: &Path) -> io::Result<()> {
    let mode = path.metadata()?.mode() & 0o777;
    if mode & 0o007 != 0 {
        let outcome = match fs::set_permissions(path, Permissions::from_mode(0o600)) {
            Ok(()) => "it is now 0600",
            Err(_) => "run `chmod 600` on it",
        };
        tracing::warn!(
            "{path:?} holds a key, and its mode {mode:04o} has opened it to other users; {outcome}"
        );
    }
    Ok(())
}

/// A random key that is never saved, for a daemon that seals nothing.
pub(crate) fn ephemeral_key() -> io::Result<MachineKey> {
    Ok(MachineKey::from_bytes(*random()?))
}

fn create(path: &Path, secret: &[u8]) -> io::Result<()> {
    let home = path.parent().unwrap_or(path);
    let mut file = tempfile::NamedTempFile::new_in(home)?;
    writeln!(file, "{}", *Zeroizing::new(hex::encode(secret)))?;
    file.as_file().sync_all()?;
    match file.persist_noclobber(path) {
        // If another process was quicker, its key is the one to use.
        Err(failed) if failed.error.kind() != io::ErrorKind::AlreadyExists => Err(failed.error),
        _ => File::open(home)?.sync_all(),
    }
}

fn random() -> io::Result<Zeroizing<[u8; 32]>> {
    let mut key = Zeroizing::new([0; 32]);
    SystemRandom::new()
        .fill(&mut *key)
        .map_err(|_| io::Error::other("the system gave no randomness"))?;
    Ok(key)
}
