//! Where a store is.

mod connect;

use std::{
    fmt,
    path::{Path, PathBuf},
    str::FromStr,
    sync::Arc,
    time::SystemTime,
};

use jiff::Timestamp;

use crate::{
    LocationError, OpenError, Storage,
    commit_marker::{RestorePoint, RestorePoints},
    copies::ObjectLock,
    environment::{Environment, RealEnvironment},
    folder, folder_name,
    io_errors::AtPath,
    storage::LocalStorage,
};

const SCHEME: &str = "s3://";

/// Where a store is: a folder, or `s3://BUCKET/PREFIX`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Location {
    /// A folder on this machine.
    Folder(PathBuf),
    /// A bucket on an S3-compatible server, or a part of one.
    Bucket(Bucket),
}

/// A bucket and a prefix in it. The `AWS_` variables name the server and the credentials.
#[derive(Clone)]
pub struct Bucket {
    name: String,
    /// Empty, or ends in a slash.
    prefix: String,
    /// The time at which it is read, if the address ends in `@TIME`.
    at: Option<Timestamp>,
    variables: Option<Vec<(String, String)>>,
    substitute: Option<Arc<dyn Storage>>,
}

impl Location {
    /// Like parsing a text, but a folder's name need not be UTF-8.
    pub fn from_path(path: &Path) -> Result<Self, LocationError> {
        path.to_str().map_or_else(|| Self::checked_folder(path), str::parse)
    }

    fn checked_folder(path: &Path) -> Result<Self, LocationError> {
        let text = path.to_string_lossy();
        match folder_name::objection(&text) {
            Some(problem) => Err(LocationError { text: text.into(), problem }),
            None => Ok(Self::Folder(path.into())),
        }
    }

    /// Refuses a folder whose name looks like a remote address, as parsing does. Converting a path
    /// with `From` cannot fail, so whatever makes a store asks this first.
    pub fn check(&self) -> Result<(), LocationError> {
        self.folder().map_or(Ok(()), |folder| Self::checked_folder(folder).map(drop))
    }

    /// The names by which a client can know this place again, also once the disk that holds it is
    /// no longer mounted. Any two paths to one folder have the last name in common.
    pub fn names(&self) -> Vec<PathBuf> {
        match self {
            Self::Folder(folder) => folder_name::names(folder),
            // A copy on another server may have the same bucket and prefix as its source.
            Self::Bucket(bucket) if bucket.variables.is_some() => {
                vec![format!("{bucket} ({})", bucket.cache_name()).into()]
            }
            Self::Bucket(bucket) => vec![bucket.to_string().into()],
        }
    }

    /// The folder, if it is one.
    pub fn folder(&self) -> Option<&Path> {
        match self {
            Self::Folder(folder) => Some(folder),
            Self::Bucket(_) => None,
        }
    }

    /// Whether a store is here, of any version. For a bucket, this waits for its server.
    pub fn has_store(&self) -> Result<bool, OpenError> {
        match self {
            Self::Folder(folder) => Ok(folder::has_store(&RealEnvironment, folder)),
            Self::Bucket(bucket) => {
                crate::storage::holds_a_store(&RealEnvironment, &*bucket.connect()?)
            }
        }
    }

    /// Whether the store here is a copy that replication keeps, and that no writer
    /// has opened since. For a bucket, this waits for its server.
    pub fn is_copy(&self) -> Result<bool, OpenError> {
        RestorePoints(&*self.open_storage()?).is_copy().map_err(OpenError::Copy)
    }

    /// Whether a copy under Object Lock is here. For a bucket, this waits for its server.
    pub fn is_locked_copy(&self) -> Result<bool, OpenError> {
        match self {
            Self::Folder(_) => Ok(false),
            Self::Bucket(bucket) => bucket.is_locked_copy(),
        }
    }

    /// If a locked copy is here, all its restore points, oldest first by its server's clock. A
    /// point that a thief has added hides none of them.
    pub fn locked_points(&self) -> Result<Option<Vec<RestorePoint>>, OpenError> {
        match self {
            Self::Folder(_) => Ok(None),
            Self::Bucket(bucket) => bucket.locked_points(),
        }
    }

    /// The host and the port of a bucket's server, if its variables name one.
    pub fn server(&self) -> Option<String> {
        let Self::Bucket(bucket) = self else { return None };
        let variables = bucket.variables();
        let names = ["AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT"];
        let url = names.into_iter().find_map(|name| variables.get(name))?;
        let authority = url.split_once("://").map_or(&**url, |it| it.1).split('/').next()?;
        authority.rsplit('@').next().map(str::to_lowercase)
    }

    /// The same bucket as it was at `time`, by its server's clock. A folder has no such past.
    pub fn at(&self, time: SystemTime) -> Option<Self> {
        let Self::Bucket(bucket) = self else { return None };
        Some(Self::Bucket(Bucket { at: Some(time.try_into().ok()?), ..bucket.clone() }))
    }

    /// The same place as it is now, if this names an earlier time.
    pub fn present(&self) -> Option<Self> {
        let Self::Bucket(bucket @ Bucket { at: Some(_), .. }) = self else { return None };
        Some(Self::Bucket(Bucket { at: None, ..bucket.clone() }))
    }

    /// The same place for replication to write to, which needs no conditional puts and may change
    /// a locked copy, and its Object Lock if it is a bucket. Never serve a store from it.
    pub fn for_updates(&self) -> Result<(Self, Option<Arc<dyn ObjectLock>>), OpenError> {
        match self {
            Self::Bucket(bucket) if bucket.substitute.is_none() => {
                let (storage, lock) = bucket.connect_for_updates()?;
                Ok((Self::Bucket(bucket.clone().on(storage)), Some(lock)))
            }
            _ => Ok((self.clone(), None)),
        }
    }

    /// The same place. A folder's path becomes absolute, with links followed as far as it exists.
    #[must_use]
    pub fn resolved(&self) -> Self {
        self.folder().map_or_else(|| self.clone(), |folder| Self::Folder(resolved(folder)))
    }

    /// Whether `other` is this place or lies within it, as far as their names tell.
    pub fn contains(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::Folder(outer), Self::Folder(inner)) => {
                resolved(inner).starts_with(resolved(outer))
            }
            (Self::Bucket(outer), Self::Bucket(inner)) => {
                (&outer.name, &outer.variables) == (&inner.name, &inner.variables)
                    && inner.prefix.starts_with(&outer.prefix)
            }
            _ => false,
        }
    }

    /// The objects of the store that is here, with no key, no lock and no lease.
    pub fn open_storage(&self) -> Result<Arc<dyn Storage>, OpenError> {
        self.open_storage_in(&RealEnvironment)
    }

    /// Like [`open_storage`](Self::open_storage), with the files of `environment`.
    pub fn open_storage_in(
        &self,
        environment: &dyn Environment,
    ) -> Result<Arc<dyn Storage>, OpenError> {
        match self {
            Self::Folder(dir) => {
                let dir = folder::find(environment, dir)?;
                Ok(Arc::new(LocalStorage::new(&dir).on(environment.files())))
            }
            Self::Bucket(bucket) => {
                let storage = bucket.connect()?;
                match crate::storage::holds_a_store(environment, &*storage)? {
                    true => Ok(storage),
                    false => Err(OpenError::NotAStore(bucket.to_string().into())),
                }
            }
        }
    }

    /// Like [`open_storage`](Self::open_storage), but first turns a missing or empty location
    /// into a store with no objects.
    pub fn open_or_create_storage(&self) -> Result<Arc<dyn Storage>, OpenError> {
        self.open_or_create_storage_in(&RealEnvironment)
    }

    pub(crate) fn open_or_create_storage_in(
        &self,
        environment: &dyn Environment,
    ) -> Result<Arc<dyn Storage>, OpenError> {
        self.check()?;
        match self {
            Self::Folder(dir) => match self.open_storage_in(environment) {
                Err(OpenError::NotAStore(_)) => {
                    let dir = std::path::absolute(dir).at(dir)?;
                    folder::check_vacant(environment, &dir)?;
                    folder::create_durably(&*environment.files(), &dir)?;
                    drop(folder::Lock::take(environment, &dir, false)?);
                    self.open_storage_in(environment)
                }
                opened => opened,
            },
            Self::Bucket(bucket) => bucket.connect_to_create(),
        }
    }
}

fn resolved(path: &Path) -> PathBuf {
    let path = std::path::absolute(path).unwrap_or_else(|_| path.into());
    let resolve =
        |known: &Path| Some(known.canonicalize().ok()?.join(path.strip_prefix(known).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_else(|| path.clone()).components().collect()
}

impl Bucket {
    /// Takes the `AWS_` variables from here, and none from the process's environment.
    #[must_use]
    pub fn with_variables(self, variables: impl IntoIterator<Item = (String, String)>) -> Self {
        Self { variables: Some(variables.into_iter().collect()), ..self }
    }

    /// Uses `storage` in place of the server, for sealstore's own tests and its simulator.
    #[doc(hidden)]
    #[must_use]
    pub fn on(self, storage: Arc<dyn Storage>) -> Self {
        Self { substitute: Some(storage), ..self }
    }

    /// A name for its local caches. Two stores that shared one would only cost each other time.
    pub(crate) fn cache_name(&self) -> String {
        let mut place = self.variables();
        place.retain(|name, _| name.starts_with("AWS_ENDPOINT"));
        let at = self.at.map(|at| at.to_string());
        let place: String = place.into_values().chain([self.prefix.clone()]).chain(at).collect();
        format!("{}-{:08x}", self.name, crc32fast::hash(place.as_bytes()))
    }

    /// The `AWS_` variables. The last value of each counts, and an empty one counts as unset.
    fn variables(&self) -> std::collections::BTreeMap<String, String> {
        let own = || {
            let text = |text: std::ffi::OsString| text.into_string().ok();
            std::env::vars_os().filter_map(|(name, value)| text(name).zip(text(value))).collect()
        };
        let all = self.variables.clone().unwrap_or_else(own).into_iter();
        all.filter(|(name, value)| name.starts_with("AWS_") && !value.is_empty()).collect()
    }
}

impl FromStr for Location {
    type Err = LocationError;

    fn from_str(text: &str) -> Result<Self, LocationError> {
        let refuse = |problem| Err(LocationError { text: text.into(), problem });
        let Some(rest) = text.strip_prefix(SCHEME) else {
            return Self::checked_folder(text.as_ref());
        };
        let (rest, at) = match rest.split_once('@').map(|(rest, at)| (rest, at.parse())) {
            None => (rest, None),
            Some((rest, Ok(at))) => (rest, Some(at)),
            Some(_) => return refuse("only a time such as 2026-03-01T09:00:00Z may follow an @"),
        };
        let is_plain = |part: &str| {
            !matches!(part, "" | "." | "..")
                && part.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte))
        };
        let (name, prefix) = rest.split_once('/').unwrap_or((rest, ""));
        if !is_plain(name) {
            return refuse(
                "a bucket's name has only letters, digits and -_.; name its server in AWS_ENDPOINT_URL",
            );
        }
        if !prefix.split_terminator('/').all(is_plain) {
            return refuse("a prefix has only letters, digits and -_. between single slashes");
        }
        let prefix = prefix.split_terminator('/').flat_map(|part| [part, "/"]).collect();
        Ok(Self::Bucket(Bucket {
            name: name.into(),
            prefix,
            at,
            variables: None,
            substitute: None,
        }))
    }
}

impl<P: AsRef<Path> + ?Sized> From<&P> for Location {
    fn from(folder: &P) -> Self {
        Self::Folder(folder.as_ref().into())
    }
}

impl From<PathBuf> for Location {
    fn from(folder: PathBuf) -> Self {
        Self::Folder(folder)
    }
}

impl fmt::Display for Location {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Folder(folder) => folder.display().fmt(f),
            Self::Bucket(bucket) => bucket.fmt(f),
        }
    }
}

impl fmt::Display for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(format!("{SCHEME}{}/{}", self.name, self.prefix).trim_end_matches('/'))?;
        self.at.map_or(Ok(()), |at| write!(f, "@{at}"))
    }
}

impl PartialEq for Bucket {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.prefix, self.at, &self.variables)
            == (&other.name, &other.prefix, other.at, &other.variables)
    }
}

impl Eq for Bucket {}

/// This leaves out the variables, which hold secrets.
impl fmt::Debug for Bucket {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn locations_read_back_and_mistakes_are_refused() {
        let shown = |text: &str| text.parse::<Location>().map(|it| it.to_string());
        for text in [
            "s3://b",
            "s3://b/x@2026-03-01T09:00:00.25Z",
            "s3://b.c/x/y_1",
            "/srv/s3://b",
            "./s3:x",
            "a b",
        ] {
            assert_eq!(shown(text).as_deref(), Ok(text));
        }
        assert_eq!(shown("s3://b/x/").as_deref(), Ok("s3://b/x"));
        for text in [
            "",
            "s3://b@noon",
            "s3://",
            "s3:/b",
            "S3://b",
            "gs://b",
            "s3://b//x",
            "s3://b/..",
            "s3://h:9/b",
        ] {
            assert!(shown(text).is_err(), "{text}");
        }
    }
}
