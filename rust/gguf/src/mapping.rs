//! A mapped file that notices when another program changes it.
//!
//! A map shows whatever is written to its file later, so results count only if [`Mapping::check`]
//! passes after they were computed. Renaming another file over it, or deleting it, changes nothing.

use std::fs::{self, File, Metadata};
use std::hash::{DefaultHasher, Hasher};
use std::io;
#[cfg(unix)]
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use memmap2::Mmap;

use crate::Checked;
#[cfg(unix)]
use crate::sigbus::Guard;

/// Where a mapped file cannot be cut short, there is nothing to guard against.
#[cfg(not(unix))]
struct Guard;

#[cfg(not(unix))]
impl Guard {
    fn new(_: &[u8]) -> Self {
        Self
    }

    fn has_faulted(&self) -> bool {
        false
    }
}

pub struct Mapping {
    pub path: PathBuf,
    /// Before `map`, so that it is dropped first.
    guard: Guard,
    map: Mmap,
    file: File,
    opened: Metadata,
    fingerprint: u64,
    /// The [`status_time`] at which the fingerprint last held.
    verified: Mutex<(i64, i64)>,
}

/// When the file, its name or its permissions last changed. No program can set it back.
fn status_time(metadata: &Metadata) -> (i64, i64) {
    #[cfg(unix)]
    return (metadata.ctime(), metadata.ctime_nsec());
    #[cfg(not(unix))]
    return (metadata.len() as i64, 0);
}

/// A hash of 16 pieces that are spread over the file.
fn fingerprint(bytes: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    for part in bytes.chunks(bytes.len().div_ceil(16).max(1)) {
        hasher.write(&part[part.len().saturating_sub(4096)..]);
    }
    hasher.finish()
}

impl Mapping {
    pub fn open(path: &Path) -> Checked<Self> {
        let unreadable = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => "does not exist".to_owned(),
            _ => format!("cannot be read: {error}"),
        };
        // Asked before opening, since opening a pipe would wait for its writer.
        if !fs::metadata(path).map_err(unreadable)?.is_file() {
            return Err("is not a regular file".into());
        }
        let file = File::open(path).map_err(unreadable)?;
        let opened = file.metadata().map_err(unreadable)?;
        // SAFETY: the map is read-only, but no system can keep another program from writing the
        // file. Its bytes are then other weights, of which any are valid, and `check` withholds the
        // results. The guard keeps the range readable if the file is cut short.
        let map = unsafe { Mmap::map(&file) }.map_err(unreadable)?;
        let guard = Guard::new(&map);
        let (fingerprint, verified) = (fingerprint(&map), Mutex::new(status_time(&opened)));
        Ok(Self { path: path.to_owned(), guard, map, file, opened, fingerprint, verified })
    }

    /// Fails if the bytes may no longer be those that were opened. It takes one system call.
    pub fn check(&self) -> Checked<()> {
        // A network's file system may fail here while the map is sound. If it is not, it faults.
        let changed = self.file.metadata().is_ok_and(|now| self.differs(&now));
        let problem = if changed {
            "was overwritten while it was in use: load the model again. To replace a file that is \
             in use, rename the new one over it"
        } else if self.guard.has_faulted() {
            "could no longer be read while it was in use: load the model again"
        } else {
            return Ok(());
        };
        Err(problem.into())
    }

    fn differs(&self, now: &Metadata) -> bool {
        if (now.len(), now.modified().ok()) != (self.opened.len(), self.opened.modified().ok()) {
            return true;
        }
        // `cp -p` can leave both as they were. So does a rename, so only the bytes can tell.
        let mut verified = self.verified.lock().unwrap_or_else(PoisonError::into_inner);
        if *verified != status_time(now) && fingerprint(&self.map) != self.fingerprint {
            return true;
        }
        *verified = status_time(now);
        false
    }
}

impl AsRef<[u8]> for Mapping {
    fn as_ref(&self) -> &[u8] {
        &self.map
    }
}
