//! Products with weights: preparing the activations, and cutting the work into tasks.

mod banding;
mod few;
pub mod float;
mod generic;
#[cfg(target_arch = "aarch64")]
mod i8mm;
mod integer;
mod layout;
mod matrix;
mod panel;
mod reader;
mod rounding;
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code))]
pub mod tiled;
mod tuned;
#[cfg(target_arch = "x86_64")]
mod vnni;

use std::ops::Range;

use banding::Banding;
use cuca_graph::format::CHUNK;
use cuca_graph::{Gate, Result};
pub use matrix::Matrix;
pub use rounding::Rounding;
use rounding::WORDS;
use tiled::{BAND, Band};

use crate::math::{Norm, join, normed, update};
use crate::memory::{Buffer, PanelScratch, Parts, Scratch, Table, piece};
use crate::output::Output;
use crate::pool::Pool;
use crate::simd::{Simd, WIDEST, vectorized};

/// Panels in a tile.
const PANELS: usize = 2;
/// The most rows and tokens in a task, whose sums and activations then stay in the second-level cache.
const TASK_ROWS: usize = 128;
const TASK_TOKENS: usize = 264;
/// So that a thread that falls behind leaves the others something to take over.
const TASKS_A_THREAD: usize = 4;
/// The fewest multiplications that are worth a task.
const TASK_WORK: usize = 32 << 10;
/// Up to this many tokens a product, each thread prepares the activations that it needs: that is
/// quicker than waiting for each other once more.
const FEW_TOKENS: usize = 2;

/// Which rows of a matrix.
#[derive(Clone, PartialEq)]
pub enum RowList<'a> {
    Run(Range<usize>),
    Listed(&'a [usize]),
}

impl RowList<'_> {
    #[inline(always)]
    fn len(&self) -> usize {
        match self {
            Self::Run(run) => run.len(),
            Self::Listed(list) => list.len(),
        }
    }

    #[inline(always)]
    fn get(&self, index: usize) -> usize {
        match self {
            Self::Run(run) => run.start + index,
            Self::Listed(list) => list[index],
        }
    }

    fn part(&self, part: Range<usize>) -> Self {
        match self {
            Self::Run(run) => Self::Run(run.start + part.start..run.start + part.end),
            Self::Listed(list) => Self::Listed(&list[part]),
        }
    }
}

/// The left side of a product: a row a token.
#[derive(Clone)]
pub struct Inputs<'a> {
    pub table: Table<'a>,
    pub rows: RowList<'a>,
}

impl<'a> Inputs<'a> {
    #[inline(always)]
    fn count(&self) -> usize {
        self.rows.len()
    }

    #[inline(always)]
    fn row(&self, index: usize) -> &'a [f32] {
        self.table.row(self.rows.get(index))
    }

    fn columns(&self, start: usize, width: usize) -> Self {
        Self { table: self.table.columns(start, width), rows: self.rows.clone() }
    }
}

/// A matrix from `first_row` on, with the bias of those rows.
pub struct Side<'a, S: Simd> {
    pub matrix: &'a Matrix<S>,
    pub first_row: usize,
    pub bias: Option<&'a [f32]>,
}

/// Some tokens times `width` rows of a weight, or of a gate and an up weight.
pub struct Product<'a, S: Simd> {
    pub main: Side<'a, S>,
    pub up: Option<(Side<'a, S>, Gate)>,
    pub width: usize,
    pub tokens: RowList<'a>,
    /// The row and the column of the output where its results start.
    pub place: (usize, usize),
}

impl<S: Simd> Product<'_, S> {
    fn sides(&self) -> impl Iterator<Item = &Side<'_, S>> {
        [&self.main].into_iter().chain(self.up.as_ref().map(|up| &up.0))
    }

    /// Whether tiles multiply any of it.
    fn is_tiled(&self) -> bool {
        self.sides().any(|side| side.matrix.is_tiled(self.tokens.len()))
    }
}

/// `rows` activations, and the forms that the weights want of them. A prepared row holds those forms
/// side by side.
struct Preparation<'a> {
    x: Table<'a>,
    norm: Option<Norm<'a>>,
    forms: Vec<(Option<Rounding>, Range<usize>)>,
    stride: usize,
}

impl<'a> Preparation<'a> {
    fn new<S: Simd>(x: Table<'a>, norm: Option<Norm<'a>>, products: &[Product<S>]) -> Self {
        let mut this = Self { x, norm, forms: vec![], stride: 0 };
        for side in products.iter().flat_map(Product::sides) {
            let rounding = side.matrix.rounding();
            if this.forms.iter().all(|form| form.0 != rounding) {
                let len = rounding.map_or(x.width, |_| x.width / CHUNK * WORDS);
                this.forms.push((rounding, this.stride..this.stride + len));
                this.stride += len.next_multiple_of(WIDEST);
            }
        }
        // An odd number of cache lines spreads the rows over all of the cache's sets.
        this.stride |= WIDEST;
        this
    }

    #[inline(never)]
    fn prepare<S: Simd>(&self, simd: S, row: usize, out: &mut [f32], spare: &mut Buffer) {
        vectorized!(simd, {
            let mut x = self.x.row(row);
            if self.norm.is_some() {
                let spare = spare.room(x.len());
                normed(simd, self.norm, x, spare);
                x = spare;
            }
            for (rounding, place) in &self.forms {
                let out = &mut out[place.clone()];
                match rounding {
                    Some(rounding) => rounding.round(simd, x, bytemuck::cast_slice_mut(out)),
                    None => out.copy_from_slice(x),
                }
            }
        })
    }

    /// One of the forms of the `prepared` rows.
    fn table<'b>(&self, prepared: &'b [f32], rounding: Option<Rounding>) -> Table<'b> {
        let form = self.forms.iter().find(|form| form.0 == rounding);
        let place = &form.expect("every weight's form is prepared").1;
        Table { data: &prepared[place.start..], stride: self.stride, width: place.len() }
    }

    /// Sets `sums`, [tokens, stride], to the prepared `tokens` times `rows` of a side, with its bias.
    fn multiply<S: Simd>(
        &self,
        side: &Side<S>,
        (rows, more): (&Range<usize>, bool),
        (prepared, tokens): (&[f32], &RowList),
        bands: Option<&[Band]>,
        (sums, stride): (&mut [f32], usize),
        scratch: &mut PanelScratch,
    ) {
        let x =
            Inputs { table: self.table(prepared, side.matrix.rounding()), rows: tokens.clone() };
        let first = side.first_row;
        side.matrix.multiply(
            (first + rows.start..first + rows.end, more),
            (x, bands),
            sums,
            stride,
            scratch,
        );
        if side.matrix.weight.is_scaled() {
            let scales = &mut [0.0; TASK_ROWS][..rows.len()];
            for (scale, row) in scales.iter_mut().zip(rows.clone()) {
                *scale = side.matrix.weight.scale(first + row);
            }
            for sums in sums.chunks_mut(stride) {
                update!(sum, scale in sums, scales => sum * scale);
            }
        }
        if let Some(bias) = side.bias {
            for sums in sums.chunks_mut(stride) {
                update!(sum, bias in sums, bias[rows.clone()] => sum + bias);
            }
        }
    }
}

/// How a product is cut: its tasks count from `first`, through the rows and then the tokens.
struct Cut {
    first: usize,
    rows: usize,
    tokens: usize,
}

/// The cuts, and the number of tasks.
fn cut<S: Simd>(products: &[Product<S>], depth: usize, threads: usize) -> (Vec<Cut>, usize) {
    // Long tasks reuse most. Where they are too few to even out, shorter runs of tokens cost less
    // than fewer rows, since a row of activations is read again for every task.
    let all_rows = |tokens: usize| -> usize {
        products.iter().map(|product| product.width * product.tokens.len().div_ceil(tokens)).sum()
    };
    let wanted_tasks = if threads == 1 { 1 } else { TASKS_A_THREAD * threads };
    let enough = all_rows(TASK_TOKENS) >= wanted_tasks * TASK_ROWS;
    let most_tokens = if enough { TASK_TOKENS } else { TASK_TOKENS / 2 };
    let most_rows = all_rows(most_tokens) / wanted_tasks;
    let mut count = 0;
    let cuts = products.iter().map(|product| {
        let tokens = product.tokens.len().div_ceil(product.tokens.len().div_ceil(most_tokens));
        // At least a cache line of each output row, so that threads do not share one.
        let unit = if tokens == 1 { WIDEST } else { WIDEST.max(PANELS * S::LANES) };
        // With few tokens, short tasks keep the prefetched rows close. Tiles get twice the tasks, since
        // their speed differs more between threads.
        let wanted = if tokens < 16 { 0 } else { most_rows >> u32::from(product.is_tiled()) };
        let rows = wanted.max(TASK_WORK / (depth * tokens)).clamp(unit, TASK_ROWS) / unit * unit;
        let tokens = tokens.next_multiple_of(if product.is_tiled() { BAND } else { S::TOKENS });
        let cut = Cut { first: count, rows, tokens };
        count += product.width.div_ceil(rows) * product.tokens.len().div_ceil(cut.tokens);
        cut
    });
    (cuts.collect(), count)
}

/// Runs products on the `count` rows of `x`, normed first. Their places in `out` must not overlap.
pub fn run<S: Simd>(
    simd: S,
    (pool, shared): (&mut Pool, &mut Buffer),
    (x, count): (Table, usize),
    norm: Option<Norm>,
    products: &[Product<S>],
    out: &Output,
) -> Result<()> {
    let preparation = Preparation::new(x, norm, products);
    let size = preparation.stride;
    let apart = count <= 64 && products.iter().all(|product| product.tokens.len() <= FEW_TOKENS);
    let (banding, floats) = (Banding::new(products, x.width), if apart { 0 } else { count * size });
    let (shared, bands) = shared.try_room(floats + banding.floats())?.split_at_mut(floats);
    if !apart {
        let rows = Parts::new(shared, size);
        pool.each(count, |row, scratch| {
            // SAFETY: a task has its own row.
            preparation.prepare(
                simd,
                row,
                unsafe { rows.part(row, 0..size) },
                &mut scratch.floats[0],
            );
        });
    }
    let bands = banding.fill(pool, |rounding| preparation.table(shared, Some(rounding)), bands);
    let (shared, (cuts, tasks)) = (&*shared, cut(products, x.width, pool.threads()));
    pool.run(tasks, &|tasks, scratch| {
        let Scratch { floats: [spare, own, sums, ups], panel } = scratch;
        let own = own.room(if apart { count * size } else { 0 });
        let mut ready = 0u64;
        while let Some(task) = tasks.next() {
            let index = cuts.partition_point(|cut| cut.first <= task) - 1;
            let (product, cut) = (&products[index], &cuts[index]);
            let (task, across) = (task - cut.first, product.width.div_ceil(cut.rows));
            let rows = piece(task % across, cut.rows, product.width);
            let block = piece(task / across, cut.tokens, product.tokens.len());
            let tokens = product.tokens.part(block.clone());
            if apart {
                for row in (0..tokens.len()).map(|index| tokens.get(index)) {
                    if ready >> row & 1 == 0 {
                        preparation.prepare(simd, row, &mut own[row * size..], spare);
                        ready |= 1 << row;
                    }
                }
            }
            let more = rows.end < product.width && tasks.continues();
            let x = (if apart { &*own } else { shared }, &tokens);
            let stride = rows.len().next_multiple_of(PANELS * S::LANES) | WIDEST;
            let whole = if product.is_tiled() { BAND } else { 1 };
            let sums = sums.room(tokens.len().next_multiple_of(whole) * stride);
            let bands = |side: usize| Some(&bands[banding.start(index, side, block.start)?..]);
            preparation.multiply(&product.main, (&rows, more), x, bands(0), (sums, stride), panel);
            if let Some((up, gate)) = &product.up {
                let ups = ups.room(sums.len());
                preparation.multiply(up, (&rows, more), x, bands(1), (ups, stride), panel);
                vectorized!(simd, {
                    for (gates, ups) in sums.chunks_mut(stride).zip(ups.chunks(stride)) {
                        join(*gate, &mut gates[..rows.len()], ups);
                    }
                });
            }
            let (row, column) = product.place;
            for (token, sums) in block.zip(sums.chunks_mut(stride)) {
                // SAFETY: tasks cut a product into disjoint parts, and products do not overlap.
                unsafe {
                    out.write(simd, row + token, column + rows.start, &mut sums[..rows.len()])
                };
            }
        }
    });
    Ok(())
}
