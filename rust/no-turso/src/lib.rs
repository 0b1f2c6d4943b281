//! The names that `cubecl-environment` imports from `turso`, without the database engine.
//!
//! That engine is a third of a GPU build's crates, and refuses to open on Windows and on network file
//! systems. Here no database ever opens, so CubeCL keeps its kernels in memory, from where
//! `cubecl_ext/cache.rs` saves them. This crate takes the engine's place through `[patch.crates-io]`.

use std::fmt;

type Result<T> = std::result::Result<T, Error>;

#[derive(Debug)]
pub enum Error {
    Error(String),
    Busy(String),
    BusySnapshot(String),
    IoError(std::io::ErrorKind, &'static str),
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(self, f)
    }
}

pub struct Builder;

impl Builder {
    pub fn new_local(_: &str) -> Self {
        Self
    }

    pub fn experimental_multiprocess_wal(self, _: bool) -> Self {
        self
    }

    pub fn experimental_vacuum(self, _: bool) -> Self {
        self
    }

    pub fn read_only(self, _: bool) -> Self {
        self
    }

    pub async fn build(self) -> Result<Database> {
        Err(Error::Error("this build has no database engine".into()))
    }
}

/// No value of this type exists, nor of those that only a database could give.
#[derive(Debug)]
enum Never {}

#[derive(Debug)]
pub struct Database(Never);
#[derive(Debug)]
pub struct Connection(Never);
pub struct Rows(Never);
pub struct Row(Never);

impl Database {
    pub fn connect(&self) -> Result<Connection> {
        match self.0 {}
    }
}

impl Connection {
    pub fn busy_timeout(&self, _: std::time::Duration) -> Result<()> {
        match self.0 {}
    }

    pub async fn execute<P>(&self, _: impl AsRef<str>, _: P) -> Result<u64> {
        match self.0 {}
    }

    pub async fn query<P>(&self, _: impl AsRef<str>, _: P) -> Result<Rows> {
        match self.0 {}
    }

    pub async fn pragma_query(&self, _: &str, _: impl FnMut(&Row) -> Result<()>) -> Result<()> {
        match self.0 {}
    }

    pub async fn transaction_with_behavior(
        &mut self,
        _: transaction::TransactionBehavior,
    ) -> Result<transaction::Transaction> {
        match self.0 {}
    }
}

impl Rows {
    pub async fn next(&mut self) -> Result<Option<Row>> {
        match self.0 {}
    }
}

impl Row {
    pub fn get<T>(&self, _: usize) -> Result<T> {
        match self.0 {}
    }
}

pub mod transaction {
    use super::{Connection, Result};

    pub enum TransactionBehavior {
        Deferred,
        Immediate,
    }

    pub struct Transaction(Connection);

    impl Transaction {
        pub async fn commit(self) -> Result<()> {
            match self.0.0 {}
        }
    }

    impl std::ops::Deref for Transaction {
        type Target = Connection;

        fn deref(&self) -> &Connection {
            &self.0
        }
    }
}
