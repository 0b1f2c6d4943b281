//! One file's metadata and tensor table, checked against each other and the file's size.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use cuca_graph::format::FORMATS;
use cuca_graph::{Format, Result};

use crate::cursor::{Cursor, INCOMPLETE, within};
use crate::file::blame;
use crate::{Checked, Metadata, Role, limits, mistakes, quoted};

pub type Source = Arc<dyn AsRef<[u8]> + Send + Sync>;

pub struct Entry {
    pub name: String,
    pub format: &'static Format,
    /// Columns last.
    pub shape: Vec<usize>,
    /// Bytes from the start of the data, which [`Header::data_start`] gives.
    pub range: Range<u64>,
}

pub struct Header {
    pub metadata: Metadata,
    /// In the order of their data.
    pub entries: Vec<Entry>,
    pub data_start: u64,
    alignment: u64,
}

impl Header {
    /// The header of a file of `size` bytes, from its `start` alone: `None` if that is too
    /// short to hold it.
    pub fn from_start(name: &Path, start: Vec<u8>, size: u64, role: Role) -> Result<Option<Self>> {
        let is_part = (start.len() as u64) < size;
        let header = match Self::read(&(Arc::new(start) as Source)) {
            Err(problem) if is_part && problem.starts_with(INCOMPLETE) => return Ok(None),
            header => header.map_err(blame(name))?,
        };
        let sound = header.check_size(size).and(mistakes::check_role(&header.metadata, role));
        sound.map(|()| Some(header)).map_err(blame(name))
    }

    pub(crate) fn read(source: &Source) -> Checked<Self> {
        let bytes = (**source).as_ref();
        if !bytes.starts_with(b"GGUF") {
            return Err(mistakes::not_gguf(bytes));
        }
        let mut cursor = Cursor::new(bytes);
        cursor.take(4)?;
        mistakes::check_version(cursor.u32()?)?;
        let tensors = cursor.count("tensors", limits::TENSORS)?;
        let keys = cursor.count("metadata keys", limits::KEYS)?;

        cursor.part = "metadata";
        let metadata = Metadata::read(&mut cursor, keys, source)?;
        let alignment = metadata.unsigned("general.alignment")?.unwrap_or(32);
        if !alignment.is_power_of_two() || !(8..=limits::ALIGNMENT).contains(&alignment) {
            let most = limits::ALIGNMENT;
            return Err(format!(
                "is damaged: its alignment, {alignment}, is not a power of two from 8 to {most}"
            ));
        }

        cursor.part = "tensor table";
        let entries = (0..tensors).map(|_| Entry::read(&mut cursor, alignment));
        let mut entries = entries.collect::<Checked<Vec<_>>>()?;
        entries.sort_by_key(|entry| entry.range.start);
        if let Some(pair) = entries.windows(2).find(|p| p[0].range.end > p[1].range.start) {
            let (first, second) = (quoted(&pair[0].name), quoted(&pair[1].name));
            return Err(format!("is damaged: the tensors {first} and {second} overlap"));
        }
        let data_start = (cursor.at as u64).next_multiple_of(alignment);
        Ok(Self { metadata, entries, data_start, alignment })
    }

    /// Writers pad the last tensor wholly or not at all, so a size between the two was cut.
    pub(crate) fn check_size(&self, size: u64) -> Checked<()> {
        let Some(last) = self.entries.last() else { return Ok(()) };
        let end = self.data_start + last.range.end;
        let padded = end.next_multiple_of(self.alignment);
        if size != end && size < padded {
            return Err(format!(
                "is incomplete: it has {size} of the {padded} bytes that its tensors need; \
                 download it again"
            ));
        }
        Ok(())
    }
}

impl Entry {
    fn read(cursor: &mut Cursor, alignment: u64) -> Checked<Self> {
        let name = cursor.name()?;
        let damaged = |why: String| Err(format!("is damaged: the tensor {} {why}", quoted(name)));
        let rank = within("dimensions in a tensor", cursor.u32()?.into(), limits::DIMENSIONS)?;
        let mut shape = vec![1; rank.max(1)];
        for extent in shape.iter_mut().rev().take(rank) {
            *extent = cursor.count("items along a tensor", limits::EXTENT)?;
        }
        let id = cursor.u32()?;
        // A drafter's `d2t` lists the model's ids of its tokens.
        let ids = (name == "d2t" && id == Format::IDS.id).then_some(&Format::IDS);
        let format = Format::by_id(id).or(ids).ok_or_else(|| unknown_format(name, id))?;
        let offset = cursor.u64()?;

        let (rows, cols) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        if cols % format.block != 0 {
            let Format { name, block, .. } = format;
            return damaged(format!("has rows of {cols}, but {name} comes in blocks of {block}"));
        }
        let row_bytes = format.row_bytes(cols) as u64;
        let size = rows.iter().fold(row_bytes, |size, &rows| size.saturating_mul(rows as u64));
        if !(1..=limits::TENSOR_BYTES).contains(&size) {
            return damaged(format!("has the impossible shape {shape:?}"));
        }
        if offset > limits::TENSOR_BYTES || offset % alignment != 0 {
            return damaged(format!("has the offset {offset}, with an alignment of {alignment}"));
        }
        Ok(Self { name: name.to_owned(), format, shape, range: offset..offset + size })
    }
}

fn unknown_format(tensor: &str, id: u32) -> String {
    let known: Vec<_> = FORMATS.iter().map(|format| format.name).collect();
    let name = mistakes::unsupported_format(id).map_or(String::new(), |name| format!("{name}, "));
    format!(
        "stores the tensor {} in an unsupported format ({name}type {id}); the supported formats \
         are {}",
        quoted(tensor),
        known.join(", ")
    )
}
