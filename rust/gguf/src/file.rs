//! A model's file, or its set of shards, mapped and seen as one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use cuca_graph::{Bytes, Error, Format, Result};

use crate::cursor::within;
use crate::header::{Header, Source};
use crate::mapping::Mapping;
use crate::{Checked, Metadata, limits, mistakes, quoted};

#[derive(Clone)]
pub struct Tensor {
    pub format: &'static Format,
    /// One to four extents, none 0, columns last. The columns are whole blocks.
    pub shape: Vec<usize>,
    /// Exactly the tensor's data, aligned to 8 bytes or more.
    pub bytes: Bytes,
}

/// What a file is opened as. One that holds something else is refused.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// Or a vocabulary.
    Model,
    Adapter,
    Projector,
}

pub struct Gguf {
    path: PathBuf,
    metadata: Metadata,
    tensors: BTreeMap<String, Tensor>,
    /// One for each shard.
    mappings: Vec<Arc<Mapping>>,
}

/// One file of a set, of which it is number `index` (from 0) of `count`.
struct Shard {
    mapping: Arc<Mapping>,
    header: Header,
    index: usize,
    count: usize,
}

impl Gguf {
    /// Any shard of a split set stands for the whole set.
    pub fn open(path: &Path, role: Role) -> Result<Self> {
        let given = Shard::open(path).map_err(blame(path))?;
        let mut file = Self {
            path: path.to_owned(),
            metadata: Metadata::default(),
            tensors: BTreeMap::new(),
            mappings: vec![],
        };
        if given.count == 1 {
            file.add(given).map_err(blame(path))?;
        } else {
            for (index, path) in given.set(path).map_err(blame(path))?.iter().enumerate() {
                let shard = Shard::open_member(path, index, given.count);
                shard.and_then(|shard| file.add(shard)).map_err(blame(path))?;
            }
        }
        file.check_whole(role).map_err(blame(path))?;
        Ok(file)
    }

    fn add(&mut self, Shard { mapping, header, index, .. }: Shard) -> Checked<()> {
        within("tensors", (self.tensors.len() + header.entries.len()) as u64, limits::TENSORS)?;
        for entry in header.entries {
            if self.tensors.contains_key(&entry.name) {
                return Err(format!("is damaged: the tensor {} comes twice", quoted(&entry.name)));
            }
            let at = |offset| (header.data_start + offset) as usize;
            let bytes = Bytes::new(mapping.clone(), at(entry.range.start)..at(entry.range.end));
            let tensor = Tensor { format: entry.format, shape: entry.shape, bytes };
            self.tensors.insert(entry.name, tensor);
        }
        if index == 0 {
            self.metadata = header.metadata;
        }
        self.mappings.push(mapping);
        Ok(())
    }

    fn check_whole(&self, role: Role) -> Checked<()> {
        let found = self.tensors.len() as u64;
        match self.metadata.unsigned("split.tensors.count")? {
            Some(declared) if declared != found => Err(format!(
                "is part of a set that declares {declared} tensors but holds {found}: are the \
                 shards of one model?"
            )),
            _ => mistakes::check_role(&self.metadata, role),
        }
    }

    /// Fails if a shard has changed since it was opened, so that what was read from it is suspect.
    pub fn check_unchanged(&self) -> Result<()> {
        self.mappings.iter().try_for_each(|mapping| mapping.check().map_err(blame(&mapping.path)))
    }

    /// The path that was opened.
    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    pub fn tensor(&self, name: &str) -> Option<&Tensor> {
        self.tensors.get(name)
    }

    pub fn tensors(&self) -> impl Iterator<Item = (&str, &Tensor)> {
        self.tensors.iter().map(|(name, tensor)| (name.as_str(), tensor))
    }
}

/// Makes the error for a problem with the file at `path`.
pub(crate) fn blame(path: &Path) -> impl Fn(String) -> Error {
    move |problem| Error::ModelFile(format!("{} {problem}", path.display()))
}

impl Shard {
    fn open(path: &Path) -> Checked<Self> {
        let mapping = Arc::new(Mapping::open(path)?);
        let header = Header::read(&(mapping.clone() as Source))?;
        header.check_size((*mapping).as_ref().len() as u64)?;
        // A set that was merged again keeps its keys, with a count of 0.
        let count = header.metadata.unsigned("split.count")?.unwrap_or(1).max(1);
        let count = within("shards", count, limits::SHARDS)?;
        let index = header.metadata.unsigned("split.no")?.unwrap_or(0);
        if index >= count as u64 {
            return Err(format!("is damaged: its `split.no` is {index}, in a set of {count}"));
        }
        Ok(Self { mapping, header, index: index as usize, count })
    }

    fn open_member(path: &Path, index: usize, count: usize) -> Checked<Self> {
        let place = |index: usize, count| format!("shard {} of {count}", index + 1);
        if !path.exists() {
            return Err(format!(
                "is missing: the model is incomplete without {}",
                place(index, count)
            ));
        }
        let shard = Self::open(path)?;
        if (shard.index, shard.count) != (index, count) {
            let found = place(shard.index, shard.count);
            return Err(format!("should be {}, but is {found}", place(index, count)));
        }
        Ok(shard)
    }

    /// The paths of all shards, going by this one's name or else by the file that it links to.
    fn set(&self, path: &Path) -> Checked<Vec<PathBuf>> {
        let suffix = |index: usize| format!("-{:05}-of-{:05}.gguf", index + 1, self.count);
        let beside = |path: &Path| -> Option<Vec<PathBuf>> {
            let stem = path.file_name()?.to_str()?.strip_suffix(&suffix(self.index))?;
            let sibling = |index| path.with_file_name(format!("{stem}{}", suffix(index)));
            Some((0..self.count).map(sibling).collect())
        };
        beside(path).or_else(|| beside(&path.canonicalize().ok()?)).ok_or_else(|| {
            let suffix = suffix(self.index);
            format!("is one shard of a set: its name must end in `{suffix}` to find the others")
        })
    }
}
