//! Connects to a bucket, in the way that its use and its content call for.

use std::sync::Arc;

use super::Bucket;
use crate::{OpenError, Storage, commit_marker::RestorePoint, copies::ObjectLock};
#[cfg(feature = "s3")]
use crate::{
    copies::{LOCKED_ADVICE, LockedCopy},
    environment::RealEnvironment,
    storage::{S3Storage, holds_a_store},
};

type ForUpdates = (Arc<dyn Storage>, Arc<dyn ObjectLock>);

impl Bucket {
    /// Reaches the bucket. A locked copy is read through its versions, and refuses changes.
    pub(crate) fn connect(&self) -> Result<Arc<dyn Storage>, OpenError> {
        self.substitute.clone().map_or_else(|| self.connect_to_server(false), Ok)
    }

    /// Like [`connect`](Self::connect), but refuses a prefix that holds something other than a
    /// store.
    pub(crate) fn connect_to_create(&self) -> Result<Arc<dyn Storage>, OpenError> {
        self.substitute.clone().map_or_else(|| self.connect_to_server(true), Ok)
    }
}

#[cfg(feature = "s3")]
impl Bucket {
    pub(super) fn is_locked_copy(&self) -> Result<bool, OpenError> {
        Ok(self.substitute.is_none() && self.open_versions()?.is_locked())
    }

    pub(super) fn locked_points(&self) -> Result<Option<Vec<RestorePoint>>, OpenError> {
        if self.substitute.is_some() {
            return Ok(None);
        }
        self.open_versions()?.proved_points().map_err(OpenError::Copy)
    }

    pub(super) fn connect_for_updates(&self) -> Result<ForUpdates, OpenError> {
        if self.at.is_some() {
            return Err(OpenError::Bucket(LOCKED_ADVICE.into()));
        }
        let copy = LockedCopy::for_updates(self.client()?).map_err(OpenError::from_bucket)?;
        self.check_usable(&copy)?;
        copy.bucket().adapt_to_server().map_err(OpenError::from_bucket)?;
        let copy = Arc::new(copy);
        Ok((copy.clone(), copy))
    }

    fn connect_to_server(&self, may_create: bool) -> Result<Arc<dyn Storage>, OpenError> {
        let copy = self.open_versions()?;
        if may_create {
            self.check_usable(&copy)?;
        }
        Ok(if copy.reads_versions() { Arc::new(copy) } else { copy.bucket().clone() })
    }

    fn open_versions(&self) -> Result<LockedCopy, OpenError> {
        LockedCopy::open(self.client()?, false, self.at).map_err(OpenError::from_bucket)
    }

    fn client(&self) -> Result<S3Storage, OpenError> {
        S3Storage::new(&self.name, &self.prefix, self.to_string(), &self.variables())
    }

    fn check_usable(&self, copy: &LockedCopy) -> Result<(), OpenError> {
        if !copy.reads_versions()
            && !holds_a_store(&RealEnvironment, copy)?
            && copy.bucket().holds_foreign_keys()?
        {
            return Err(OpenError::NotEmpty(self.to_string().into()));
        }
        Ok(())
    }
}

#[cfg(not(feature = "s3"))]
impl Bucket {
    pub(super) fn is_locked_copy(&self) -> Result<bool, OpenError> {
        Ok(false)
    }

    pub(super) fn locked_points(&self) -> Result<Option<Vec<RestorePoint>>, OpenError> {
        Ok(None)
    }

    pub(super) fn connect_for_updates(&self) -> Result<ForUpdates, OpenError> {
        Err(unsupported())
    }

    fn connect_to_server(&self, _may_create: bool) -> Result<Arc<dyn Storage>, OpenError> {
        Err(unsupported())
    }
}

#[cfg(not(feature = "s3"))]
fn unsupported() -> OpenError {
    OpenError::Bucket("this build has no S3 support: build it with the feature `s3`".into())
}
