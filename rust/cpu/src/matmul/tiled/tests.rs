//! Runs the kernel on tiles made of plain arithmetic, so that any processor tests its logic.

use cuca_graph::Gate;
use cuca_graph::format::{Encoding, FORMATS};

use super::*;
use crate::matmul::{Matrix, Product, RowList, Side, run};
use crate::memory::{Buffer, Table};
use crate::output::Output;
use crate::pool::Pool;
use crate::simd::plain::Plain;

#[allow(dead_code)]
#[path = "../../../tests/kernels/build.rs"]
mod build;

struct Twin {
    depth: usize,
    lanes: usize,
    sums: [Totals; 4],
    /// Where tiles 4 to 7 were loaded from.
    loaded: [*const u8; 4],
}

impl Tiles for Twin {
    fn start(depth: usize, lanes: usize) -> Self {
        Self { depth, lanes, sums: [Totals([[0; WIDEST]; BAND]); 4], loaded: [std::ptr::null(); 4] }
    }

    unsafe fn multiply<const TURN: usize>(&mut self, tokens: *const u8, weights: *const u8) {
        for (token, sums) in self.sums[TURN].0.iter_mut().enumerate() {
            for (lane, sum) in sums.iter_mut().enumerate().take(self.lanes) {
                // SAFETY: the caller's promise.
                let term = |at: usize| unsafe {
                    let weight = *weights.add((at / 4 * self.lanes + lane) * 4 + at % 4);
                    i32::from(*tokens.add(token * CHUNK + at) as i8) * i32::from(weight as i8)
                };
                *sum = (0..self.depth).map(term).sum();
            }
        }
    }

    unsafe fn load<const TILE: usize>(&mut self, from: *const u8) {
        self.loaded[TILE - 4] = from;
    }

    fn add_product<const TURN: usize>(&mut self) {
        let (tokens, weights) = (self.loaded[TURN / 2], self.loaded[2 + TURN % 2]);
        for (token, sums) in self.sums[TURN].0.iter_mut().enumerate() {
            for (lane, sum) in sums.iter_mut().enumerate().take(self.lanes) {
                // SAFETY: the promise of whoever called `load`.
                let term = |at: usize| unsafe {
                    let weight = *weights.add((at / 4 * self.lanes + lane) * 4 + at % 4);
                    i32::from(*tokens.add(token * self.depth + at) as i8) * i32::from(weight)
                };
                *sum += (0..self.depth).map(term).sum::<i32>();
            }
        }
    }

    fn clear<const TURN: usize>(&mut self) {
        self.sums[TURN].0 = [[0; WIDEST]; BAND];
    }

    fn store<const TURN: usize>(&mut self, to: &mut Totals) {
        *to = self.sums[TURN];
    }
}

/// The bits of a gated product of many tokens, one of listed tokens, and one of too few for tiles.
fn products<S: Simd>(
    simd: S,
    weights: [cuca_graph::Weight; 2],
    x: &[f32],
    tiles: bool,
) -> Vec<u32> {
    let (width, depth) = (weights[0].rows, weights[0].cols);
    let [gate, up] = weights.map(|weight| {
        let mut matrix = Matrix::new(simd, weight).unwrap();
        matrix.tiled = matrix.rounding().filter(|_| tiles).map(kernel::<S, Twin>);
        matrix
    });
    let (count, side) = (x.len() / depth, |matrix| Side { matrix, first_row: 0, bias: None });
    let listed: Vec<_> = (0..count).rev().take(BAND + 1).collect();
    let product = |main, up, tokens, row| Product { main, up, width, tokens, place: (row, 0) };
    let products = [
        product(side(&gate), Some((side(&up), Gate::Silu)), RowList::Run(0..count), 0),
        product(side(&gate), None, RowList::Listed(&listed), count),
        product(side(&gate), None, RowList::Run(1..4), count + listed.len()),
    ];
    let mut sums = vec![0.0; (count + listed.len() + 3) * width];
    let (x, out) = (
        Table { data: x, stride: depth, width: depth },
        Output::without_epilogue(&mut sums, width),
    );
    let room = (&mut Pool::new(2).unwrap(), &mut Buffer::default());
    run(simd, room, (x, count), None, &products, &out).unwrap();
    sums.into_iter().map(f32::to_bits).collect()
}

fn agree<S: Simd>(simd: S) {
    let mut builder = build::Builder::new();
    let formats = FORMATS.iter().filter(|format| matches!(format.encoding, Encoding::Quantized(_)));
    let formats: Vec<_> = formats.collect();
    for (number, format) in formats.iter().enumerate() {
        // The up weight has another format, which may want its activations in another form.
        let other = formats[(number + 3) % formats.len()];
        let one_block = format.block.max(other.block);
        for (count, rows, depth) in [(150, 21, one_block.max(128)), (35, 19, 2048 + one_block)] {
            let weights = [format, other].map(|format| builder.weight(format, rows, depth));
            let weights = weights.map(|id| builder.graph.weights[id].clone());
            let x = builder.floats(count * depth);
            let [plain, tiled] = [false, true].map(|it| products(simd, weights.clone(), &x, it));
            assert!(plain.iter().any(|&bits| bits != 0));
            assert!(plain == tiled, "{} and {}, {count} tokens", format.name, other.name);
        }
    }
}

/// Tokens give the same bits together as alone, and nearly what the other levels' rounding gives.
fn agree_by_blocks<S: Simd>(simd: S) {
    let (mut builder, width, depth) = (build::Builder::new(), 37, 768);
    for name in ["Q4_K", "Q5_K", "Q6_K"] {
        let id = builder.weight(cuca_graph::Format::by_name(name).unwrap(), width, depth);
        let [usual, mut matrix] =
            [0, 1].map(|_| Matrix::new(simd, builder.graph.weights[id].clone()).unwrap());
        matrix.whole = whole::Routines::find::<Twin>(matrix.weight.format);
        let multiply = |matrix: &Matrix<S>, x: &[f32]| {
            let (count, main) = (x.len() / depth, Side { matrix, first_row: 0, bias: None });
            let product =
                Product { main, up: None, width, tokens: RowList::Run(0..count), place: (0, 0) };
            let (mut sums, x) =
                (vec![0.0; count * width], Table { data: x, stride: depth, width: depth });
            let room = (&mut Pool::new(1).unwrap(), &mut Buffer::default());
            run(
                simd,
                room,
                (x, count),
                None,
                &[product],
                &Output::without_epilogue(&mut sums, width),
            )
            .unwrap();
            sums
        };
        // Two tokens are never put into bands, and only levels with tiles of their own have another way.
        for count in [if S::FEW > 1 { 2 } else { 3 }, 7, 16, 32, 35, 300] {
            let x = builder.floats(count * depth);
            let alone: Vec<_> = x.chunks(depth).flat_map(|row| multiply(&matrix, row)).collect();
            assert!(multiply(&matrix, &x) == alone, "{name}, {count} tokens");
            let pairs = alone.iter().zip(multiply(&usual, &x));
            let (error, size) =
                pairs.fold((0.0, 0.0), |(e, s), (a, b)| (e + (a - b).powi(2), s + b * b));
            assert!(error > 0.0 && (error / size).sqrt() < 0.01, "{name}: {error} of {size}");
        }
    }
}

#[test]
fn tiles_give_the_bits_of_vectors() {
    #[cfg(target_arch = "x86_64")]
    if let Some(simd) = crate::simd::avx2::Avx2::detect() {
        agree_by_blocks(simd);
        return agree(simd);
    }
    agree_by_blocks(Plain);
    agree(Plain);
}
