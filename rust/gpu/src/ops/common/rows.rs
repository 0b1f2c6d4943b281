//! Operands as kernels see them: views of f32 rows, the epilogue that ends a node, and the step's table.

use cubecl::prelude::*;

use super::math::{Curve, apply};
use super::{Floats, Quad};
use crate::ops::matmul::handover::{Handed, hand_over};

/// Columns from `start` on, of rows that are `stride` floats apart.
#[derive(CubeLaunch, CubeType)]
pub struct Source {
    pub values: Box<[f32]>,
    pub start: usize,
    pub stride: usize,
}

#[cube]
pub fn read(source: &Source, row: usize, column: usize) -> f32 {
    source.values[row * source.stride + source.start + column]
}

/// As many operands as a node has. Where it has none, a kernel's code shows no trace of them.
#[derive(CubeLaunch, CubeType)]
pub struct Sources {
    pub all: Sequence<Source>,
}

/// The input of a product: as [`Source`] but counted in fours, and with the gain of its norm.
#[derive(CubeLaunch, CubeType)]
pub struct Input {
    pub values: Box<[Floats]>,
    pub start: usize,
    pub stride: usize,
    pub gain: Box<[Floats]>,
}

/// Where a node's result goes, by way of its `Epilogue`.
#[derive(CubeLaunch, CubeType)]
pub struct Sink {
    pub values: Box<[f32]>,
    pub start: usize,
    pub stride: usize,
    pub factor: Source,
    /// Absent where its stride is 0.
    pub residual: Source,
    pub scale: f32,
    pub total_scale: f32,
    /// At most one, which only [`finish`] writes.
    pub handed: Sequence<Handed>,
    #[cube(comptime)]
    pub kind: SinkKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct SinkKind {
    pub activation: Curve,
    pub factor: Option<Curve>,
    /// The factor has one column.
    pub broadcast: bool,
}

#[cube]
pub fn factor_of(sink: &Sink, row: usize, column: usize) -> f32 {
    let kind = comptime![sink.kind];
    let mut factor = 1.0f32;
    if comptime![kind.factor.is_some()] {
        factor = read(&sink.factor, row, column * comptime![usize::from(!kind.broadcast)]);
    }
    factor
}

/// The factor and the residual of an element, which can be loaded before its value is known.
#[cube]
pub fn operands(sink: &Sink, row: usize, column: usize) -> (f32, f32) {
    let (factor, mut residual) = (factor_of(sink, row, column), 0.0f32.runtime());
    if sink.residual.stride != 0 {
        residual = read(&sink.residual, row, column);
    }
    (factor, residual)
}

/// A value after the epilogue.
#[cube]
pub fn finished(sink: &Sink, value: f32, factor: f32, residual: f32) -> f32 {
    let kind = comptime![sink.kind];
    let factor = apply(factor, comptime![kind.factor.unwrap_or(Curve::Identity)]);
    (apply(value, kind.activation) * factor * sink.scale + residual) * sink.total_scale
}

#[cube]
pub fn finish(sink: &mut Sink, row: usize, column: usize, value: f32, factor: f32, residual: f32) {
    let value = finished(&*sink, value, factor, residual);
    sink.values[row * sink.stride + sink.start + column] = value;
    #[unroll]
    for i in 0..sink.handed.len() {
        hand_over(sink.handed.index_mut(i), row, column, value);
    }
}

#[cube]
pub fn put(sink: &mut Sink, row: usize, column: usize, value: f32) {
    let (factor, residual) = operands(&*sink, row, column);
    finish(sink, row, column, value, factor, residual);
}

/// Marks a padding row's position, a missing slot, or a row that goes nowhere.
pub const NONE: u32 = u32::MAX;
/// Marks a token that is the result of a draw.
pub const SAMPLED: u32 = 1 << 31;
/// Marks a token that is a row of the step's given embeddings.
pub const GIVEN: u32 = 3 << 30;
/// In the place of the slot that a span writes, marks its first entry in the journals.
pub const DEFERRED: u32 = 1 << 31;

/// Quads that a row has in the table.
pub const ROW_QUADS: usize = 2;
/// A row's flags: its span's two switches, whether it is the span's only row, [`OPENING`] times
/// what [`row_opening`] gives, [`EARLIER`] times what [`rows_before`] gives, and [`LATER`] times the span's rows after it.
pub const LONG_ROPE: u32 = 1;
pub const BOTH_WAYS: u32 = 2;
pub const LONE: u32 = 4;
pub const OPENING: u32 = 8;
pub const EARLIER: u32 = 64;
pub const LATER: u32 = 512;

/// The step, for the token rows or the output rows.
///
/// A row's first quad is its token (or for an output row, its token row), its position, and the
/// words at which its two page tables start. Its second is its three rotary positions and its flags.
/// A span's quad is its first row, its rows, and its two slots. In a cascade, a quad for each
/// opening follows the spans: the word at which a table of its pages starts, and its positions.
#[derive(CubeLaunch, CubeType)]
pub struct Table {
    pub quads: Box<[Quad]>,
    pub words: Box<[u32]>,
    pub rows_at: usize,
    pub spans_at: usize,
}

#[cube]
pub fn row_entry(table: &Table, row: usize) -> Quad {
    table.quads[table.rows_at + ROW_QUADS * row]
}

#[cube]
pub fn row_position(table: &Table, row: usize, axis: usize) -> u32 {
    table.words[4 * (table.rows_at + ROW_QUADS * row) + 4 + axis]
}

#[cube]
pub fn row_flags(table: &Table, row: usize) -> u32 {
    table.words[4 * (table.rows_at + ROW_QUADS * row) + 7]
}

/// The number of the row's opening, from 1 on, or 0 where it shares none.
#[cube]
pub fn row_opening(table: &Table, row: usize) -> usize {
    (row_flags(table, row) % EARLIER / OPENING) as usize
}

/// The span's rows before this one, up to 7.
#[cube]
pub fn rows_before(table: &Table, row: usize) -> usize {
    (row_flags(table, row) % LATER / EARLIER) as usize
}

/// Of opening `number`, in a step of so many spans.
#[cube]
pub fn opening_entry(table: &Table, spans: usize, number: usize) -> Quad {
    span_entry(table, spans + number - 1)
}

#[cube]
pub fn span_entry(table: &Table, span: usize) -> Quad {
    table.quads[table.spans_at + span]
}
