//! The operations that carry state from token to token. A task takes some columns through all the
//! step's spans, in order.

use std::ops::Range;

use cuca_graph::{Delta, Scan, Slots};

use super::Context;
use crate::math::{exp, sigmoid, softplus, sum_of_squares, update};
use crate::memory::{Parts, Table, piece};
use crate::pool::Pool;
use crate::simd::{Simd, WIDEST, vectorized};

/// Columns in a task of the convolution.
const CONV_COLUMNS: usize = 256;

/// A part of a span's state, as the span finds it, in the slot that it writes.
///
/// # Safety
/// No other task uses this part of any slot.
#[allow(clippy::mut_from_ref)]
unsafe fn resume<'a>(states: &'a Parts, slots: Slots, part: Range<usize>) -> &'a mut [f32] {
    // SAFETY: the caller's promise; and `from` is read only where it is another slot.
    unsafe {
        let state = states.part(slots.to as usize, part.clone());
        match slots.from {
            None => state.fill(0.0),
            Some(from) if from != slots.to => {
                state.copy_from_slice(states.part(from as usize, part))
            }
            Some(_) => {}
        }
        state
    }
}

/// One token's part in the delta rule, for one head.
struct Update<'a> {
    q: &'a [f32],
    k: &'a [f32],
    decay: f32,
    beta: f32,
}

impl Update<'_> {
    /// Updates columns of a state [keys, values], which are independent of each other.
    #[inline(always)]
    fn apply<const N: usize>(&self, state: &mut [f32], v: &[f32], out: &mut [f32]) {
        let state = state.as_chunks_mut::<N>().0;
        let mut change = [0.0; N];
        for (row, k) in state.iter().zip(self.k) {
            update!(sum, value in change, row => sum + k * value);
        }
        update!(recalled, v in change, v[..N] => (v - recalled * self.decay) * self.beta);
        let mut sums = [0.0; N];
        for ((row, k), q) in state.iter_mut().zip(self.k).zip(self.q) {
            let mut values = *row;
            update!(value, change in values, change => value * self.decay + k * change);
            update!(sum, value in sums, values => sum + q * value);
            *row = values;
        }
        out.copy_from_slice(&sums);
    }
}

/// One token's part in the scan, for one head.
struct Advance<'a> {
    b: &'a [f32],
    c: &'a [f32],
    step: f32,
    decay: f32,
    skip: f32,
}

impl Advance<'_> {
    /// Updates columns of a state [state size, columns], which are independent of each other.
    #[inline(always)]
    fn apply<const N: usize>(&self, state: &mut [f32], x: &[f32], out: &mut [f32]) {
        let (mut added, mut sums) = ([0.0; N], [0.0; N]);
        update!(_, x in added, x[..N] => x * self.step);
        update!(_, x in sums, x[..N] => x * self.skip);
        for ((row, b), c) in state.as_chunks_mut::<N>().0.iter_mut().zip(self.b).zip(self.c) {
            let mut values = *row;
            update!(value, added in values, added => value * self.decay + b * added);
            update!(sum, value in sums, values => sum + c * value);
            *row = values;
        }
        out.copy_from_slice(&sums);
    }
}

/// The columns of a head that a task takes: as many as registers hold sums for.
fn strip_of<S: Simd>(head_size: usize) -> usize {
    let fits = |strip: &usize| head_size.is_multiple_of(*strip) && *strip <= 4 * S::LANES;
    [64, 32, WIDEST].into_iter().find(fits).unwrap_or(1)
}

impl<S: Simd> Context<'_, S> {
    /// Each span's slots and rows.
    fn spans(&self) -> impl Iterator<Item = (Slots, Range<usize>)> {
        self.step.spans.iter().scan(0, |end, span| {
            *end += span.len;
            Some((span.slots, *end - span.len..*end))
        })
    }

    /// A task's state is its own columns of the last rows, [taps - 1, columns].
    pub(super) fn conv(
        &self,
        x: Table,
        (kernel, bias): (&[f32], Option<&[f32]>),
        taps: usize,
        states: &Parts,
        pool: &mut Pool,
    ) {
        let kept = taps - 1;
        pool.each(x.width.div_ceil(CONV_COLUMNS), |task, scratch| {
            let columns = piece(task, CONV_COLUMNS, x.width);
            let (width, [y, by_tap, ..]) = (columns.len(), &mut scratch.floats);
            let (x, y, by_tap) =
                (x.columns(columns.start, width), y.room(width), by_tap.room(taps * width));
            for (column, kernel) in
                kernel[columns.start * taps..].chunks(taps).take(width).enumerate()
            {
                kernel
                    .iter()
                    .enumerate()
                    .for_each(|(tap, &value)| by_tap[tap * width + column] = value);
            }
            for (slots, rows) in self.spans() {
                // SAFETY: a task has its own columns, of the state and of the output.
                let state =
                    unsafe { resume(states, slots, columns.start * kept..columns.end * kept) };
                for row in rows {
                    match bias {
                        Some(bias) => y.copy_from_slice(&bias[columns.clone()]),
                        None => y.fill(0.0),
                    }
                    vectorized!(self.simd, {
                        let inputs = state.chunks(width).chain([x.row(row)]);
                        for (x, kernel) in inputs.zip(by_tap.chunks(width)) {
                            for ((y, x), kernel) in y.iter_mut().zip(x).zip(kernel) {
                                *y += kernel * x;
                            }
                        }
                    });
                    if kept > 0 {
                        state.copy_within(width.., 0);
                        state[(kept - 1) * width..].copy_from_slice(x.row(row));
                    }
                    // SAFETY: as above.
                    unsafe { self.out.write(self.simd, row, columns.start, y) };
                }
            }
        });
    }

    /// A task's state is a strip of a head's value columns, [head size, strip].
    pub(super) fn delta(&self, op: &Delta, states: &Parts, pool: &mut Pool) {
        let (size, heads) = (op.head_size, op.beta.width);
        let (qkv, beta, alpha) = (self.table(op.qkv), self.table(op.beta), self.table(op.alpha));
        let (alpha_bias, decay) = (self.constant(op.alpha_bias), self.constant(op.decay));
        let strip = strip_of::<S>(size);
        pool.each(heads * size / strip, |task, scratch| {
            let (column, head) = (task * strip, task * strip / size);
            let [y, q, k, _] = &mut scratch.floats;
            let (y, q, k) = (y.room(strip), q.room(size), k.room(size));
            for (slots, rows) in self.spans() {
                // SAFETY: a task has its own columns, of the state and of the output.
                let state =
                    unsafe { resume(states, slots, column * size..(column + strip) * size) };
                for row in rows {
                    let (x, key_head) = (qkv.row(row), head % op.key_heads);
                    let rate = softplus(alpha.row(row)[head] + alpha_bias[head]);
                    vectorized!(self.simd, {
                        let parts =
                            [(&mut *q, key_head, size), (&mut *k, op.key_heads + key_head, 1)];
                        for (unit, head, squared_divisor) in parts {
                            let x = &x[head * size..][..size];
                            let length = (sum_of_squares(self.simd, x) + op.epsilon).sqrt();
                            let scale = (length * (squared_divisor as f32).sqrt()).recip();
                            update!(_, x in unit, x => x * scale);
                        }
                        let (decay, beta) = (exp(decay[head] * rate), sigmoid(beta.row(row)[head]));
                        let (update, v) =
                            (Update { q, k, decay, beta }, &x[2 * op.key_heads * size + column..]);
                        match strip {
                            64 if S::LANES >= 16 => update.apply::<64>(state, v, y),
                            32 if S::LANES >= 8 => update.apply::<32>(state, v, y),
                            WIDEST => update.apply::<WIDEST>(state, v, y),
                            _ => update.apply::<1>(state, v, y),
                        }
                    });
                    // SAFETY: as above.
                    unsafe { self.out.write(self.simd, row, column, y) };
                }
            }
        });
    }

    /// A task's state is a strip of a head's columns, [state size, strip]. It stays in the
    /// first-level cache for the whole span, so a prompt gains nothing from chunks.
    pub(super) fn scan(&self, op: &Scan, states: &Parts, pool: &mut Pool) {
        let (xbc, steps, size) = (self.table(op.xbc), self.table(op.step), op.state_size);
        let [step_bias, decay, skip] =
            [op.step_bias, op.decay, op.skip].map(|id| self.constant(id));
        let (width, heads) = (op.width(), steps.width);
        let strip = strip_of::<S>(width / heads);
        pool.each(width / strip, |task, scratch| {
            let (column, y) = (task * strip, scratch.floats[0].room(strip));
            let head = column / (width / heads);
            let group = head / (heads / op.groups);
            let [b, c] = [group, op.groups + group].map(|at| xbc.columns(width + at * size, size));
            for (slots, rows) in self.spans() {
                // SAFETY: a task has its own columns, of the state and of the output.
                let state =
                    unsafe { resume(states, slots, column * size..(column + strip) * size) };
                for row in rows {
                    let step = softplus(steps.row(row)[head] + step_bias[head]);
                    let (decay, skip) = (exp(decay[head] * step), skip[head]);
                    let advance = Advance { b: b.row(row), c: c.row(row), step, decay, skip };
                    let x = &xbc.row(row)[column..];
                    vectorized!(self.simd, {
                        match strip {
                            64 if S::LANES >= 16 => advance.apply::<64>(state, x, y),
                            32 if S::LANES >= 8 => advance.apply::<32>(state, x, y),
                            WIDEST => advance.apply::<WIDEST>(state, x, y),
                            _ => advance.apply::<1>(state, x, y),
                        }
                    });
                    // SAFETY: as above.
                    unsafe { self.out.write(self.simd, row, column, y) };
                }
            }
        });
    }
}
