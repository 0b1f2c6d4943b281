//! Operations that carry a state along a sequence.

use std::ops::Range;

use burn_backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend as Burn;
use cuca_graph::{ConstantId, Delta, RecurrenceId, Scan, Step, View};

use super::Reference;
use super::dense::{sigmoid, softplus};
use super::tensor::Tensor;

impl Reference {
    /// `advance` takes a span's rows and first state, and gives its outputs and last state.
    fn each_span(
        &mut self,
        id: RecurrenceId,
        step: &Step,
        advance: impl Fn(Range<usize>, Tensor) -> (Tensor, Tensor),
    ) -> Tensor {
        let (store, shape) = (&mut self.recurrences[id], [1, 1, self.graph.recurrences[id]]);
        let slot = |slot: u32| Tensor::indices(&self.device, [slot as usize]);
        let first_state = |from: Option<u32>| match from {
            Some(from) => store.get(&slot(from)),
            None => Tensor::floats(&self.device, shape, vec![0.0; shape[2]]),
        };
        // All are read before any is written, in case spans share a slot.
        let states: Vec<_> = step.spans.iter().map(|span| first_state(span.slots.from)).collect();
        let mut done = 0;
        let outputs = step.spans.iter().zip(states).map(|(span, state)| {
            let (out, state) = advance(done..done + span.len, state);
            store.set(&slot(span.slots.to), &state.reshape(shape));
            done += span.len;
            out
        });
        Tensor::join(1, step.tokens.len(), outputs)
    }

    pub(super) fn conv(
        &mut self,
        x: View,
        kernel: ConstantId,
        taps: usize,
        state: RecurrenceId,
        step: &Step,
    ) -> Tensor {
        let (width, past, x) = (x.width, taps - 1, self.operand(x));
        let kernel =
            self.constants[kernel].reshape([1, width, taps]).swap(1, 2).reshape([1, taps, width]);
        if past == 0 {
            return x * &kernel;
        }
        self.each_span(state, step, |rows, state| {
            let count = rows.len();
            let all =
                Tensor::join(1, past + count, [state.reshape([1, past, width]), x.slice(1, rows)]);
            let term = |tap| all.slice(1, tap..tap + count) * &kernel.slice(1, tap..tap + 1);
            (
                (1..taps).fold(term(0), |sum, tap| sum + &term(tap)),
                all.slice(1, count..count + past),
            )
        })
    }

    pub(super) fn scan(&mut self, op: &Scan, step: &Step) -> Tensor {
        let (width, heads, count) = (op.width(), op.step.width, step.tokens.len());
        let (all, size) = (self.operand(op.xbc), op.state_size);
        let x = all.slice(2, 0..width).reshape([count, heads, width / heads]);
        let groups = all.slice(2, width..op.xbc.width).reshape([count, 2 * op.groups, size]);
        // [tokens, heads, state size] each.
        let [b, c] = [0, op.groups].map(|first| {
            let own = (0..heads).map(|head| first + head / (heads / op.groups));
            groups.select(1, &Tensor::indices(&self.device, own))
        });
        let rate = softplus(self.operand(op.step) + &self.constants[op.step_bias]);
        let added = x.clone() * &rate.reshape([count, heads, 1]);
        let decay =
            (rate * &self.constants[op.decay]).map(Burn::float_exp).reshape([count, heads, 1]);
        let skipped = x * &self.constants[op.skip].reshape([1, heads, 1]);
        let recalled = self.each_span(op.state, step, |rows, state| {
            let mut state = state.reshape([heads, width / heads, size]);
            let outputs = rows.clone().map(|row| {
                // [heads, 1, width] each.
                let [added, b, c, decay] =
                    [&added, &b, &c, &decay].map(|all| all.slice(0, row..row + 1).swap(0, 1));
                state = state.clone() * &decay + &(added.swap(1, 2) * &b);
                state.dot(&c).reshape([1, 1, width])
            });
            (Tensor::join(1, rows.len(), outputs), state)
        });
        recalled + &skipped.reshape([1, count, width])
    }

    pub(super) fn delta(&mut self, op: &Delta, step: &Step) -> Tensor {
        let (size, heads, count) = (op.head_size, op.beta.width, step.tokens.len());
        let all = self.operand(op.qkv).reshape([count, 2 * op.key_heads + heads, size]);
        // [tokens, value heads, size], each of length 1.
        let unit = |first: usize| {
            let key_heads = (0..heads).map(|head| first + head % op.key_heads);
            let x = all.select(1, &Tensor::indices(&self.device, key_heads));
            let length = ((x.clone() * &x).sum() + op.epsilon).map(Burn::float_sqrt);
            x / &length
        };
        let (q, k) = (unit(0) * (size as f32).sqrt().recip(), unit(op.key_heads));
        let v = all.slice(1, 2 * op.key_heads..2 * op.key_heads + heads);
        let rate = softplus(self.operand(op.alpha) + &self.constants[op.alpha_bias]);
        let decay =
            (rate * &self.constants[op.decay]).map(Burn::float_exp).reshape([count, heads, 1]);
        let beta = sigmoid(self.operand(op.beta)).reshape([count, heads, 1]);
        self.each_span(op.state, step, |rows, state| {
            // The transpose of `S`: [heads, value, key].
            let mut state = state.reshape([heads, size, size]);
            let outputs = rows.clone().map(|row| {
                // [heads, 1, width] each.
                let [q, k, v, decay, beta] =
                    [&q, &k, &v, &decay, &beta].map(|all| all.slice(0, row..row + 1).swap(0, 1));
                let faded = state.clone() * &decay;
                let change = (v.swap(1, 2) - &faded.dot(&k)) * &beta;
                state = faded + &(change * &k);
                state.dot(&q).reshape([1, 1, heads * size])
            });
            (Tensor::join(1, rows.len(), outputs), state)
        })
    }
}
