//! Activations in 8 bits, with a scale for each chunk, and their products with quantized weights.

use cubecl::prelude::*;

use crate::cubecl_ext::dots::dp4a;
use crate::ops::common::math::{exchange, peak_bits};
use crate::ops::common::ptx::quad_of;
use crate::ops::common::{Floats, Quad};
use crate::weights::layout::Layout;
use crate::weights::reader::{self, Matrix};

/// Rounds half a chunk. Two neighbouring lanes share the chunk, and a whole team must call this.
///
/// Gives the codes and, in the first of the two lanes, the chunk's *measures*: its scale, and the
/// sums of its first half, its second half and both.
#[cube]
pub fn round_half(values: &Array<Floats>) -> (Quad, Floats) {
    let mut peak = 0x0d00_0000u32;
    #[unroll]
    for i in 0..4usize {
        peak = peak_bits(values[i], peak);
    }
    let peak = f32::reinterpret(max(peak, exchange::<u32>(peak, 0u32)));
    let (inverse, scale) = (127.0f32 / peak, peak * comptime![1.0f32 / 127.0]);
    let (mut quad, mut total) = (Quad::empty(), 0i32.runtime());
    #[unroll]
    for i in 0..4usize {
        let mut word = 0u32;
        #[unroll]
        for byte in 0..4usize {
            // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
            let code = fma(values[i].extract(byte), inverse, 12_582_912.0f32);
            word |= (u32::reinterpret(code) & 255u32) << comptime![8 * byte as u32];
        }
        total = dp4a(i32::reinterpret(word), 0x0101_0101i32, total);
        quad.insert(i, word);
    }
    let first = f32::cast_from(total) * scale;
    let second = exchange::<f32>(first, 0u32);
    let mut measures = Floats::new(scale);
    measures.insert(1usize, first);
    measures.insert(2usize, second);
    measures.insert(3usize, first + second);
    (quad, measures)
}

/// A chunk of weights, each `code * scale + shift`. Its halves may be two *groups*.
#[derive(CubeType)]
pub struct Weights {
    pub codes: Array<u32>,
    pub scales: Array<f32>,
    pub shifts: Array<f32>,
}

pub fn groups(layout: Layout) -> usize {
    1 + usize::from(layout.record().halved())
}

fn plus(layout: Layout) -> f32 {
    layout.record().unsigned_plus().unwrap_or(0) as f32
}

pub fn has_shifts(layout: Layout) -> bool {
    plus(layout) != 0.0 || layout.record().offset.is_some()
}

#[cube]
pub fn unpack(matrix: &Matrix, record: &Array<u32>) -> Weights {
    let layout = comptime![matrix.layout];
    let mut weights = Weights {
        codes: Array::<u32>::new(8usize),
        scales: Array::<f32>::new(comptime![groups(layout)]),
        shifts: Array::<f32>::new(comptime![groups(layout)]),
    };
    #[unroll]
    for four in 0..8usize {
        weights.codes[four] = reader::codes(matrix, record, four);
    }
    #[unroll]
    for group in 0..comptime![groups(layout)] {
        let scale = reader::scale(record, group, layout);
        let mut shift = scale * comptime![plus(layout)];
        if comptime![layout.record().offset.is_some()] {
            let offset = reader::offset(record, group, layout);
            shift = if comptime![plus(layout) == 0.0] { offset } else { shift + offset };
        }
        weights.scales[group] = scale;
        weights.shifts[group] = shift;
    }
    weights
}

/// Adds the weights' product with a rounded chunk to `so_far`.
#[cube]
pub fn product(
    weights: &Weights,
    first: Quad,
    second: Quad,
    measures: Floats,
    so_far: f32,
    #[comptime] layout: Layout,
) -> f32 {
    let count = comptime![groups(layout)];
    let (mut scaled, mut sum) = (0.0f32.runtime(), so_far);
    #[unroll]
    for group in 0..count {
        let mut total = 0i32;
        #[unroll]
        for four in comptime![4 * group]..comptime![4 * group + 8 / count] {
            let input = if comptime![four < 4] { first } else { second };
            let input = i32::reinterpret(input.extract(comptime![four % 4]));
            total = dp4a(i32::reinterpret(weights.codes[four]), input, total);
        }
        scaled = fma(weights.scales[group], f32::cast_from(total), scaled);
        if comptime![has_shifts(layout)] {
            let inputs = measures.extract(comptime![if count == 1 { 3 } else { 1 + group }]);
            sum = fma(weights.shifts[group], inputs, sum);
        }
    }
    fma(scaled, measures.extract(0usize), sum)
}

/// The weights' product with a chunk that is not rounded, given in fours.
#[cube]
pub fn product_in_floats(weights: &Weights, x: &Array<Floats>, #[comptime] layout: Layout) -> f32 {
    // Each byte is converted where it lies, and its sum scaled down at the end, which saves a shift.
    // A signed code has its top bit flipped first, which adds 128.
    let (count, signed) = comptime![(groups(layout), layout.record().unsigned_plus().is_none())];
    let masks = quad_of(0xffu32, 0xff00u32, 0x00ff_0000u32, 0xff00_0000u32);
    let mut sum = 0.0f32;
    #[unroll]
    for group in 0..count {
        let (mut products, mut inputs) = (Floats::new(0.0f32), Floats::new(0.0f32));
        #[unroll]
        for four in comptime![4 * group]..comptime![4 * group + 8 / count] {
            let word = weights.codes[four] ^ comptime![if signed { 0x8080_8080u32 } else { 0u32 }];
            products = fma(Floats::cast_from(Quad::new(word) & masks), x[four], products);
            inputs += x[four];
        }
        let scale = weights.scales[group];
        let shift =
            fma(scale, comptime![if signed { -128.0f32 } else { 0.0f32 }], weights.shifts[group]);
        #[unroll]
        for byte in 0..4usize {
            let product = products.extract(byte) * comptime![256.0f32.powi(-(byte as i32))];
            sum = fma(shift, inputs.extract(byte), fma(scale, product, sum));
        }
    }
    sum
}
