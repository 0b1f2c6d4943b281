//! The causal convolution. A unit slides along 32 tokens of one column with the taps in registers.
//! A span's state is read from one slot and written to another, unless the span is deferred.

use cubecl::prelude::*;
use cuca_graph::{RecurrenceId, View};

use super::common::overlap::await_previous;
use super::common::rows::{NONE, Sink, Source, Table, put, read, span_entry};
use super::journal::{entry_at, is_deferred};
use super::{ACROSS, Pass, Target, buffer, units};

/// Tokens that one unit of [`conv`] covers; at least as many as any kernel has taps.
pub const CONV_TOKENS: usize = 32;

/// Row `at` of the span with the state's `taps - 1` rows in front of it.
#[cube]
fn with_history(
    x: &Source,
    state: &[f32],
    span: Vector<u32, Const<4>>,
    at: usize,
    column: usize,
    width: usize,
    #[comptime] kept: usize,
) -> f32 {
    let mut value = 0.0f32;
    if at >= kept {
        value = read(x, span.extract(0usize) as usize + at - kept, column);
    } else if span.extract(2usize) != NONE {
        value = state[(span.extract(2usize) as usize * kept + at) * width + column];
    }
    value
}

/// The grid is [columns, runs of tokens, spans]. Only the first run touches the state.
#[cube(launch_unchecked)]
pub fn conv(
    x: &Source,
    kernel: &[f32],
    bias: &[f32],
    table: &Table,
    state: &mut [f32],
    journal: &mut [f32],
    sink: &mut Sink,
    width: usize,
    #[comptime] taps: usize,
    #[comptime] biased: bool,
) {
    await_previous();
    let (column, kept) = (ABSOLUTE_POS_X as usize, comptime![taps - 1]);
    let (span, first) = (
        span_entry(table, CUBE_POS_Z as usize),
        CUBE_POS_Y as usize * comptime![CONV_TOKENS.max(taps)],
    );
    let count = span.extract(1usize) as usize;
    if (column >= width) | (first >= count) {
        terminate!();
    }
    let mut window = Array::<f32>::new(taps);
    #[unroll]
    for tap in 0..kept {
        window[comptime![tap + 1]] =
            with_history(x, &*state, span, first + tap, column, width, kept);
    }
    let deferred = is_deferred(span);
    if (first == 0) & !deferred {
        // In rising order, each row is read before it is overwritten.
        #[unroll]
        for tap in 0..kept {
            let value = with_history(x, &*state, span, count + tap, column, width, kept);
            state[(span.extract(3usize) as usize * kept + tap) * width + column] = value;
        }
    }
    for token in first..min(first + comptime![CONV_TOKENS.max(taps)], count) {
        let row = span.extract(0usize) as usize + token;
        #[unroll]
        for tap in 0..kept {
            window[tap] = window[comptime![tap + 1]];
        }
        window[kept] = read(x, row, column);
        if deferred {
            journal[entry_at(span, row, width) + column] = window[kept];
        }
        let mut sum = 0.0f32;
        if biased {
            sum = bias[column];
        }
        #[unroll]
        for tap in 0..taps {
            sum = fma(kernel[column * taps + tap], window[tap], sum);
        }
        put(sink, row, column, sum);
    }
}

impl Pass<'_> {
    pub fn conv(&self, x: View, taps: usize, state: RecurrenceId, biased: bool, out: &Target) {
        let cubes =
            [x.width.div_ceil(ACROSS), self.shape.longest.div_ceil(CONV_TOKENS), self.shape.spans];
        // SAFETY: see the note in `ops`.
        self.launch("conv", 0, cubes, |grid| unsafe {
            conv::launch_unchecked(
                self.client,
                grid,
                units(ACROSS),
                self.source(Some(x)),
                self.constant(0),
                self.constant(1),
                self.table(),
                buffer(&self.model.recurrences.states[state]),
                buffer(&self.model.recurrences.journals[state]),
                self.sink(out),
                x.width,
                taps,
                biased,
            );
        });
    }
}
