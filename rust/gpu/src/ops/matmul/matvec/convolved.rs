//! A convolution node that the `matvec` before it computes, which saves a launch. The unit that
//! finishes a column is the only one to touch that column's state.

use cubecl::prelude::*;

use crate::ops::common::Quad;
use crate::ops::common::math::{Curve, apply};
use crate::ops::common::rows::NONE;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Taps {
    /// The first of the product's columns that it takes, and how many.
    pub start: usize,
    pub width: usize,
    pub taps: usize,
    pub biased: bool,
    pub activation: Curve,
}

/// As `conv` has them. The step has one span, at quad `span_at` of the table.
#[derive(CubeLaunch, CubeType)]
pub struct Convolved {
    pub kernel: Box<[f32]>,
    pub bias: Box<[f32]>,
    pub table: Box<[Quad]>,
    pub span_at: usize,
    pub state: Box<[f32]>,
    pub result: Box<[f32]>,
    #[cube(comptime)]
    pub spec: Taps,
}

/// What a column needs beside its new value.
#[derive(CubeType)]
pub struct Window {
    span: Quad,
    kept: Array<f32>,
    /// The taps, and then the bias.
    kernel: Array<f32>,
}

#[cube]
pub fn span_of(node: &Convolved) -> Quad {
    node.table[node.span_at]
}

/// Starts the loads for one of the product's columns.
#[cube]
pub fn load_window(node: &Convolved, span: Quad, output: usize, wanted: bool) -> Window {
    let spec = comptime![node.spec];
    let (column, kept) = (output - spec.start, comptime![spec.taps - 1]);
    let mut window = Window {
        span,
        kept: Array::<f32>::new(kept),
        kernel: Array::<f32>::new(comptime![kept + 2]),
    };
    if wanted & (column < spec.width) & (span.extract(1usize) != 0) {
        #[unroll]
        for tap in 0..kept {
            window.kept[tap] = 0.0f32;
            if span.extract(2usize) != NONE {
                let row = span.extract(2usize) as usize * kept + tap;
                window.kept[tap] = node.state[row * spec.width + column];
            }
        }
        #[unroll]
        for tap in 0..spec.taps {
            window.kernel[tap] = node.kernel[column * spec.taps + tap];
        }
        window.kernel[spec.taps] = if spec.biased { node.bias[column] } else { 0.0f32.runtime() };
    }
    window
}

#[cube]
pub fn convolve(node: &mut Convolved, window: &Window, output: usize, value: f32) {
    let spec = comptime![node.spec];
    let (column, kept) = (output - spec.start, comptime![spec.taps - 1]);
    if (column < spec.width) & (window.span.extract(1usize) != 0) {
        let mut sum = window.kernel[spec.taps];
        #[unroll]
        for tap in 0..spec.taps {
            let own = if comptime![tap < kept] { window.kept[tap] } else { value };
            sum = fma(window.kernel[tap], own, sum);
            if comptime![tap > 0] {
                let row = window.span.extract(3usize) as usize * kept + comptime![tap - 1];
                node.state[row * spec.width + column] = own;
            }
        }
        node.result[column] = apply(sum, spec.activation);
    }
}
