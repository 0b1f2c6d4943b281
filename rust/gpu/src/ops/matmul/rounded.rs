//! Activations in 8 bits, with a scale for each chunk, and their products with quantized weights.

use cubecl::prelude::*;

use crate::cubecl_ext::dots::dp4a;
use crate::ops::common::math::{exchange, peak_bits, team_max};
use crate::ops::common::ptx::{permute, quad_of, unsigned_dot};
use crate::ops::common::{Floats, Quad};
use crate::weights::layout::{CodeItems, Layout};
use crate::weights::reader::{self, Matrix};

/// Rounds half a chunk. Two neighbouring lanes share the chunk, and a whole team must call this.
///
/// Gives the codes and, in the first of the two lanes, the chunk's *measures*: its scale, and the
/// sums of its first half, its second half and both.
#[cube]
pub fn round_half(values: &Array<Floats>) -> (Quad, Floats) {
    round_fours(values, 4usize)
}

/// Likewise where a lane has 1, 2 or 4 fours of the chunk. The first lane of each half gets its codes.
#[cube]
pub fn round_fours(values: &Array<Floats>, #[comptime] fours: usize) -> (Quad, Floats) {
    let mut peak = 0x0d00_0000u32;
    #[unroll]
    for i in 0..fours {
        peak = peak_bits(values[i], peak);
    }
    let peak = f32::reinterpret(team_max::<u32>(peak, comptime![8 / fours]));
    let (inverse, scale) = (127.0f32 / peak, peak * comptime![1.0f32 / 127.0]);
    let (mut words, steps) = (Array::<u32>::new(4usize), comptime![(4 / fours).ilog2()]);
    #[unroll]
    for i in 0..fours {
        let mut word = 0u32;
        #[unroll]
        for byte in 0..4usize {
            // Adding 1.5 * 2^23 leaves the nearest integer in the low bits.
            let code = fma(values[i].extract(byte), inverse, 12_582_912.0f32);
            word |= (u32::reinterpret(code) & 255u32) << comptime![8 * byte as u32];
        }
        words[i] = word;
    }
    #[unroll]
    for step in 0..steps {
        #[unroll]
        for i in 0..comptime![fours << step] {
            words[comptime![(fours << step) + i]] = exchange::<u32>(words[i], step);
        }
    }
    let (mut quad, mut total) = (Quad::empty(), 0i32.runtime());
    #[unroll]
    for i in 0..4usize {
        total = dp4a(i32::reinterpret(words[i]), 0x0101_0101i32, total);
        quad.insert(i, words[i]);
    }
    let first = f32::cast_from(total) * scale;
    let second = exchange::<f32>(first, steps);
    let mut measures = Floats::new(scale);
    measures.insert(1usize, first);
    measures.insert(2usize, second);
    measures.insert(3usize, first + second);
    (quad, measures)
}

/// Puts an input's codes into the order of `reader::magnitudes`.
#[cube]
pub fn in_nibble_order(codes: Quad) -> Quad {
    let mut ordered = Quad::empty();
    #[unroll]
    for i in 0..4usize {
        let (low, high) = (codes.extract(comptime![i / 2 * 2]), codes.extract(comptime![i | 1]));
        let bytes = comptime![if i % 2 == 0 { 0x5140u32 } else { 0x7362u32 }];
        ordered.insert(i, permute(low, high, bytes.runtime()));
    }
    ordered
}

/// The product of weights that are looked up in registers with a chunk [`in_nibble_order`], before
/// the chunk's scale. Summing each sign apart spares the integer units, which bound this, a third.
#[cube]
pub fn product_by_signs(
    record: &Array<u32>,
    first: Quad,
    second: Quad,
    #[comptime] layout: Layout,
) -> f32 {
    let (count, mut sum) = (comptime![groups(layout)], 0.0f32.runtime());
    #[unroll]
    for group in 0..count {
        let (mut added, mut taken) = (0i32.runtime(), 0i32.runtime());
        #[unroll]
        for four in comptime![4 * group]..comptime![4 * group + 8 / count] {
            let input = if comptime![four < 4] { first } else { second };
            let input = i32::reinterpret(input.extract(comptime![four % 4]));
            let positive = reader::magnitudes(record, four, false, layout);
            let negative = reader::magnitudes(record, four, true, layout);
            added = dp4a(i32::reinterpret(positive), input, added);
            taken = dp4a(i32::reinterpret(negative), input, taken);
        }
        sum = fma(reader::scale(record, group, layout), f32::cast_from(added - taken), sum);
    }
    sum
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
    unpack_by(&matrix.words, record, comptime![matrix.layout])
}

/// See `reader::codes_by`.
#[cube]
pub fn unpack_by(table: &[u32], record: &Array<u32>, #[comptime] layout: Layout) -> Weights {
    let mut weights = Weights {
        codes: Array::<u32>::new(8usize),
        scales: Array::<f32>::new(comptime![groups(layout)]),
        shifts: Array::<f32>::new(comptime![groups(layout)]),
    };
    #[unroll]
    for four in 0..8usize {
        weights.codes[four] = reader::codes_by(table, record, four, layout);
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

/// As [`product`], for weights that only one chunk meets, so that unpacking is most of the work.
/// NVIDIA's cards multiply unsigned bytes too, so there a high nibble can stay where it lies.
#[cube]
pub fn lone_product(
    record: &Array<u32>,
    weights: &Weights,
    first: Quad,
    second: Quad,
    measures: Floats,
    #[comptime] layout: Layout,
) -> f32 {
    let device = cubecl::frontend::comptime::device_properties().comptime();
    let nibbles = comptime![
        matches!(layout.record().codes, CodeItems::Direct { low: 4, high: 0, .. })
            && groups(layout) == 1
    ];
    if comptime![nibbles && device.identity.fingerprint.starts_with("ptx")] {
        let (mut low, mut high) = (0i32.runtime(), 0i32.runtime());
        #[unroll]
        for word in 0..4usize {
            let input = if comptime![word < 2] { first } else { second };
            let even = i32::reinterpret(input.extract(comptime![word % 2 * 2]));
            low = dp4a(i32::reinterpret(weights.codes[comptime![2 * word]]), even, low);
            let odd = input.extract(comptime![word % 2 * 2 + 1]);
            high = unsigned_dot(record[word] & 0xf0f0_f0f0u32, odd, high);
        }
        let scaled = weights.scales[0usize] * f32::cast_from(low + (high >> 4i32));
        let mut sum = scaled * measures.extract(0usize);
        if comptime![has_shifts(layout)] {
            sum = fma(weights.shifts[0usize], measures.extract(3usize), sum);
        }
        sum
    } else {
        product(weights, first, second, measures, 0.0f32, layout)
    }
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
