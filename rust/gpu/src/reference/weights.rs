//! Weights on the device, as the file has them, in slices that are unpacked one at a time.

use std::ops::Range;
use std::rc::Rc;

use burn_backend::DType;
use cubecl::Device;
use cubecl::bytes::Bytes;
use cuca_graph::{Result, Weight};

use super::SLICE;
use super::formats::{BLOCKS, Reader};
use super::tensor::{Tensor, failure};
use crate::cubecl_ext::waiting::block_on;

/// Bytes in one upload, give or take a slice.
const UPLOAD: usize = 64 << 20;

pub struct Matrix {
    reader: Rc<Reader>,
    cols: usize,
    /// A factor for each row, [1, 1, rows].
    scales: Option<Tensor>,
    /// Rows, and their words as [`Reader::unpack`] takes them.
    slices: Vec<(Range<usize>, Tensor)>,
}

impl Matrix {
    /// No slice crosses a multiple of `part` rows. `uploaded` is told of each upload's rows.
    pub fn upload(
        device: &Device,
        weight: &Weight,
        part: usize,
        reader: Rc<Reader>,
        mut uploaded: impl FnMut(usize) -> Result<()>,
    ) -> Result<Self> {
        let (client, format) = (device.client(), weight.format);
        let most = (SLICE / weight.cols).clamp(1, part);
        let parts = (0..weight.rows).step_by(part);
        let ranges: Vec<_> =
            parts.flat_map(|first| super::runs(first..first + part, most)).collect();
        let runs = |rows: usize| (rows * weight.cols / format.block).div_ceil(BLOCKS);
        let alignment = client.properties().memory.alignment as usize;
        let stride = |rows: usize| (runs(rows) * BLOCKS * format.bytes).next_multiple_of(alignment);
        let mut slices = Vec::new();
        for ranges in ranges.chunks(UPLOAD.div_ceil(stride(most))) {
            let (mut bytes, mut places) = (Vec::new(), Vec::new());
            for rows in ranges {
                let start = bytes.len();
                rows.clone().for_each(|row| bytes.extend_from_slice(weight.row(row)));
                bytes.resize(start + stride(rows.len()), 0);
                places.push(start as u64..bytes.len() as u64);
            }
            let size = bytes.len() as u64;
            let buffer = client.memory_persistent_allocation(bytes, |bytes| {
                client.create(Bytes::from_bytes_vec(bytes))
            });
            block_on(client.sync_buffers([&buffer])).map_err(failure)?;
            for (rows, place) in ranges.iter().zip(places) {
                let handle = buffer.clone().offset_start(place.start).offset_end(size - place.end);
                let shape = [1, runs(rows.len()), format.bytes];
                slices.push((rows.clone(), Tensor::from_handle(device, handle, DType::U32, shape)));
            }
            uploaded(ranges.iter().map(Range::len).sum())?;
        }
        let factors = (0..weight.rows).map(|row| weight.scale(row));
        let scales =
            weight.is_scaled().then(|| Tensor::floats(device, [1, 1, weight.rows], factors));
        Ok(Self { reader, cols: weight.cols, scales, slices })
    }

    /// `x · Wᵀ` for these rows of `W`: the whole of it, or one part.
    pub fn multiply(&self, x: &Tensor, rows: Range<usize>) -> Tensor {
        let slices = self.slices.iter().filter(|(own, _)| rows.contains(&own.start));
        let products = slices.map(|(own, words)| {
            x.dot(&self.reader.unpack(words).reshape([1, own.len(), self.cols]))
        });
        let y = Tensor::join(2, rows.len(), products);
        self.scales.iter().fold(y, |y, scales| y * &scales.slice(2, rows.clone()))
    }
}
