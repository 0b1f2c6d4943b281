//! CubeCL's configuration, and its database of compiled kernels.
//!
//! CubeCL keys each kernel by the linker's build id, so one build never gets another's code. It
//! keeps no checksums, and damaged code can crash a driver. So we store a checksum beside each
//! entry, and drop whatever has no checksum before a database is used.

use std::collections::HashSet;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::{Mutex, Once, PoisonError, RwLock, RwLockReadGuard};
use std::time::SystemTime;

use cubecl::config::{CubeClRuntimeConfig, RuntimeConfig};
use cubecl::hash::StableHasher;
use cubecl::records::RecordLevel;
use cubecl_environment::persistence::{Access, Database, Insertion, Origin};

use crate::device::Choice;

/// The namespace whose keys are the hashes of sound entries.
const CHECKSUMS: &str = "cuca/checksums/1";
/// Databases kept in the folder: there is one for each backend and build.
const KEPT: usize = 12;
/// A database that has grown past this many bytes is started afresh.
const LARGEST: u64 = 256 << 20;

/// The database, or none, that the latest load asked for, whether or not it could be used.
type Selection = Option<Option<PathBuf>>;

static SELECTED: RwLock<Selection> = RwLock::new(None);
/// The database in use, and when its files had last changed at the latest checksums.
static IN_USE: Mutex<Option<(PathBuf, Option<SystemTime>)>> = Mutex::new(None);

/// Points CubeCL, which has one database a process, at the one for this device under `folder`.
/// A switch makes it forget its kernels, so none happens while the guard lives.
pub fn select(folder: Option<&Path>, choice: &Choice) -> RwLockReadGuard<'static, Selection> {
    configure();
    let wanted = Some(folder.and_then(|folder| database_path(folder, choice)));
    loop {
        let selected = SELECTED.read().unwrap_or_else(PoisonError::into_inner);
        if *selected == wanted {
            return selected;
        }
        drop(selected);
        let mut selected = SELECTED.write().unwrap_or_else(PoisonError::into_inner);
        if *selected != wanted {
            switch(wanted.clone().flatten());
            selected.clone_from(&wanted);
        }
    }
}

/// Stores checksums of the kernels that were compiled since the last call.
pub fn store_checksums() {
    let mut in_use = IN_USE.lock().unwrap_or_else(PoisonError::into_inner);
    let Some((path, changed)) = in_use.as_mut() else { return };
    if last_change(path) != *changed {
        with_database(path, |database| {
            let checksums = unverified(database)?.into_iter().map(|entry| entry.checksum);
            checksums.for_each(|checksum| {
                drop(database.insert(CHECKSUMS, &checksum, &[], Origin::Local))
            });
            Some(())
        });
        *changed = last_change(path);
    }
}

/// Set in code, so that CubeCL reads no `cubecl.toml` and writes no log.
pub fn configure() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let mut config = CubeClRuntimeConfig::default();
        config.compilation.cache = true;
        config.environment.records.level = RecordLevel::Off;
        CubeClRuntimeConfig::try_set(config);
    });
}

fn database_path(folder: &Path, choice: &Choice) -> Option<PathBuf> {
    // Without a build id, CubeCL would take any build's kernels for this one's.
    let build = StableHasher::hash_one(&buildid::build_id()?) as u64;
    // On CUDA, CubeCL also finds a kernel by its generated source, so builds can share a database.
    let key = choice.compiler.clone().unwrap_or_else(|| format!("{build:016x}"));
    std::path::absolute(folder.join("kernels").join(format!("{}-{key}.db", choice.backend))).ok()
}

fn switch(path: Option<PathBuf>) {
    store_checksums();
    let path = path.filter(|path| prepare(path).is_some());
    cubecl::environment::load(path.as_deref().unwrap_or(Path::new(":memory:")));
    *IN_USE.lock().unwrap_or_else(PoisonError::into_inner) = path.map(|path| {
        let changed = last_change(&path);
        (path, changed)
    });
}

/// Leaves a sound database at `path`, unless its folder cannot be written.
fn prepare(path: &Path) -> Option<()> {
    let folder = path.parent()?;
    fs::create_dir_all(folder).ok()?;
    // Another process must not take a database that is being made for a damaged one.
    let lock = File::create(folder.join("lock")).ok()?;
    lock.lock().ok()?;
    remove_oldest(folder, path);
    let bytes: u64 = files(path).filter_map(|file| Some(file.metadata().ok()?.len())).sum();
    if bytes > LARGEST || with_database(path, drop_unverified).is_none() {
        remove(path);
        with_database(path, drop_unverified)?;
    }
    Some(())
}

/// `None` where the database does not open, or is so damaged that its reader panics.
fn with_database(path: &Path, work: fn(&Database) -> Option<()>) -> Option<()> {
    std::panic::catch_unwind(|| work(&Database::open_at(path, Access::ReadWrite).ok()?)).ok()?
}

fn drop_unverified(database: &Database) -> Option<()> {
    // `Database` hides its errors. This write shows them, and dates the file for `remove_oldest`.
    let now = format!("{:?}", SystemTime::now());
    (database.replace(CHECKSUMS, b"used", now.as_bytes(), Origin::Local) == Insertion::Stored)
        .then_some(())?;
    unverified(database)?.iter().try_for_each(|entry| {
        database.purge_key(&entry.namespace, &entry.key);
        database.get(&entry.namespace, &entry.key).is_none().then_some(())
    })
}

struct Entry {
    namespace: String,
    key: Vec<u8>,
    checksum: Vec<u8>,
}

/// `None` where some entries cannot be read.
fn unverified(database: &Database) -> Option<Vec<Entry>> {
    let mut checksums = HashSet::new();
    database.scan(CHECKSUMS, &mut |key, _| checksums.extend([key.to_vec()]));
    let (mut entries, summaries) = (Vec::new(), database.summary());
    for summary in summaries.iter().filter(|summary| summary.namespace != CHECKSUMS) {
        let (namespace, mut read) = (&summary.namespace, 0);
        database.scan(namespace, &mut |key, value| {
            read += 1;
            let checksum = StableHasher::hash_one(&(namespace, key, value)).to_le_bytes().to_vec();
            if !checksums.contains(&checksum) {
                entries.push(Entry { namespace: namespace.clone(), key: key.to_vec(), checksum });
            }
        });
        (read >= summary.entries).then_some(())?;
    }
    (!summaries.is_empty()).then_some(entries)
}

/// A database, its write-ahead log and that log's index.
fn files(path: &Path) -> impl Iterator<Item = PathBuf> {
    ["db", "db-wal", "db-tshm"].into_iter().map(|extension| path.with_extension(extension))
}

fn last_change(path: &Path) -> Option<SystemTime> {
    files(path).take(2).filter_map(|file| file.metadata().ok()?.modified().ok()).max()
}

fn remove(path: &Path) {
    files(path).for_each(|file| drop(fs::remove_file(file)));
}

fn remove_oldest(folder: &Path, spared: &Path) {
    let paths = fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_other = |path: &PathBuf| path != spared && path.extension().is_some_and(|e| e == "db");
    let mut others: Vec<_> = paths.filter(is_other).collect();
    others.sort_by_cached_key(|path| last_change(path));
    others.iter().rev().skip(KEPT - 1).for_each(|path| remove(path));
}
