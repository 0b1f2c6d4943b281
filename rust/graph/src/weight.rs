use std::ops::{Deref, Range};
use std::sync::Arc;

use serde::Deserialize;

use crate::Format;

/// A range of shared, immutable bytes: as a rule, part of a mapped file.
#[derive(Clone)]
pub struct Bytes {
    owner: Arc<dyn AsRef<[u8]> + Send + Sync>,
    range: Range<usize>,
}

impl Bytes {
    pub fn new(owner: Arc<dyn AsRef<[u8]> + Send + Sync>, range: Range<usize>) -> Self {
        Self { owner, range }
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &(*self.owner).as_ref()[self.range.clone()]
    }
}

/// Which rows of a tensor make a weight: from row `start` on, the first `run` of every `stride`.
/// That cuts fused tensors apart, also where their parts alternate by head or by expert.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(deny_unknown_fields)]
pub struct RowSelection {
    pub start: usize,
    pub run: usize,
    pub stride: usize,
}

impl RowSelection {
    pub fn tensor_row(&self, row: usize) -> usize {
        self.start + row / self.run * self.stride + row % self.run
    }
}

/// Which columns of a tensor make a weight: from `start` on, of the tensor's `whole`.
#[derive(Clone, Copy, Debug, Deserialize, PartialEq, Eq)]
#[serde(deny_unknown_fields)]
pub struct Band {
    pub start: usize,
    pub whole: usize,
}

/// A matrix [rows, cols] as the file stores it. Experts are stacked along the rows.
#[derive(Clone)]
pub struct Weight {
    pub name: String,
    pub format: &'static Format,
    pub rows: usize,
    pub cols: usize,
    /// The whole tensor.
    pub bytes: Bytes,
    pub selection: RowSelection,
    /// Only in a graph [with sums](crate::Graph::has_sums), whose backends read it by [`Self::row`].
    pub band: Option<Band>,
    /// [`Format::codebook_len`] values.
    pub codebook: Arc<[i8]>,
    /// Factors on the tensor's values, each for an equal share of its bytes: none, one, or one for
    /// each expert. NVFP4 needs them, since its own scales have little range.
    pub scales: Arc<[f32]>,
    /// An embedding table that a GPU leaves in the file; the host gathers its rows.
    pub on_host: bool,
}

impl Weight {
    pub fn row_bytes(&self) -> usize {
        self.format.row_bytes(self.cols)
    }

    /// Bytes from one row of the tensor to the next.
    pub(crate) fn pitch(&self) -> usize {
        self.format.row_bytes(self.band.map_or(self.cols, |band| band.whole))
    }

    pub fn row(&self, row: usize) -> &[u8] {
        let skipped = self.band.map_or(0, |band| self.format.row_bytes(band.start));
        &self.bytes[self.selection.tensor_row(row) * self.pitch() + skipped..][..self.row_bytes()]
    }

    pub fn is_scaled(&self) -> bool {
        !self.scales.is_empty()
    }

    /// The factor on a row.
    pub fn scale(&self, row: usize) -> f32 {
        let Some(share) = self.bytes.len().checked_div(self.scales.len()) else { return 1.0 };
        self.scales[self.selection.tensor_row(row) * self.pitch() / share]
    }

    /// Fills `out` from a row's `column` on, which starts a block.
    pub fn dequantize_from(&self, row: usize, column: usize, out: &mut [f32]) {
        let bytes = &self.row(row)[self.format.row_bytes(column)..];
        self.format.dequantize(bytes, &self.codebook, out);
        let scale = self.scale(row);
        out.iter_mut().for_each(|value| *value *= scale);
    }

    pub fn dequantize_row(&self, row: usize, out: &mut [f32]) {
        self.dequantize_from(row, 0, out);
    }
}
