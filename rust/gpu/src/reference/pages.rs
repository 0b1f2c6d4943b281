//! A cache's keys or its values: halves, or 8-bit codes with a half for every 32 columns.

use burn_backend::DType;
use burn_backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend as Burn;
use cubecl::Device;
use cuca_graph::{Cache, Result};

use super::Store;
use super::tensor::Tensor;

const BLOCK: usize = 32;

pub struct Pages {
    heads: usize,
    size: usize,
    values: Store,
    scales: Option<Store>,
}

impl Pages {
    /// `size` is that of a key or of a value.
    pub fn new(device: &Device, cache: &Cache, size: usize, rows: usize) -> Result<Self> {
        let heads = cache.heads;
        let dtype = if cache.quantized { DType::I8 } else { DType::F16 };
        let scales = || Store::new(device, DType::F16, rows, heads * size.div_ceil(BLOCK));
        let (values, scales) = (
            Store::new(device, dtype, rows, heads * size)?,
            cache.quantized.then(scales).transpose()?,
        );
        Ok(Self { heads, size, values, scales })
    }

    /// From a value for each block of each head to one for each column.
    fn spread(&self, blocks: &Tensor) -> Tensor {
        let each = self.size.div_ceil(BLOCK);
        let owners =
            (0..self.heads * self.size).map(|at| at / self.size * each + at % self.size / BLOCK);
        blocks.select(2, &Tensor::indices(blocks.device(), owners))
    }

    /// The largest magnitude in each block of each head.
    fn peaks(&self, rows: &Tensor) -> Tensor {
        let (count, padded) = (rows.shape()[1], self.size.next_multiple_of(BLOCK));
        // A short last block repeats its last column.
        let columns = (0..self.heads * padded)
            .map(|at| at / padded * self.size + (at % padded).min(self.size - 1));
        let sizes = rows.map(Burn::float_abs).select(2, &Tensor::indices(rows.device(), columns));
        let blocks = self.heads * padded / BLOCK;
        sizes.reshape([count, blocks, BLOCK]).max().reshape([1, count, blocks])
    }

    pub fn get(&self, places: &Tensor) -> Tensor {
        let values = self.values.get(places).cast(DType::F32);
        match &self.scales {
            Some(scales) => values * &self.spread(&scales.get(places).cast(DType::F32)),
            None => values,
        }
    }

    pub fn set(&mut self, places: &Tensor, rows: &Tensor) {
        if self.scales.is_none() {
            return self.values.set(places, &rows.cast(DType::F16));
        }
        let peaks = self.peaks(rows);
        let codes = rows.clone() * 127.0 / &self.spread(&(peaks.clone() + 1e-30));
        self.values.set(places, &codes.map(Burn::float_round).cast(DType::I8));
        let halves = (peaks / 127.0).cast(DType::F16);
        self.scales.iter_mut().for_each(|scales| scales.set(places, &halves));
    }

    pub fn copy(&mut self, from: &Tensor, to: &Tensor) {
        for store in self.scales.iter_mut().chain([&mut self.values]) {
            store.set(to, &store.get(from));
        }
    }
}
