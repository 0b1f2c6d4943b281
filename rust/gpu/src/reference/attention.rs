//! Attention over paged keys and values.

use std::ops::Range;

use burn_backend::ops::FloatTensorOps;
use burn_cubecl::CubeBackend as Burn;
use cuca_graph::{Activation, Attention, Norm, PAGE, Pairs, Rope, Rows, Span, Step, View};

use super::dense::activate;
use super::pages::Pages;
use super::tensor::Tensor;
use super::{Reference, SLICE, runs};

/// Added to the score of a key that a query may not see. Finite, for drivers that assume so.
const HIDDEN: f32 = -1e30;

/// The cache rows that hold these positions.
fn cache_rows(pages: &[u32], positions: Range<usize>) -> impl Iterator<Item = usize> {
    positions.map(|position| pages[position / PAGE] as usize * PAGE + position % PAGE)
}

impl Reference {
    pub(super) fn attention(&mut self, op: &Attention, step: &Step, rows: Rows) -> Tensor {
        let cache = self.graph.kv(op);
        let positions: Vec<_> = step.places(rows).collect();
        let prepare = |view, mut norm: Option<Norm>, rope: Option<Rope>| {
            let Some(rope) = rope else { return self.norm(self.operand(view), norm) };
            let gain = norm.as_mut().filter(|_| rope.before_gains).and_then(|n| n.gain.take());
            let x = self.norm(self.operand(view), norm);
            let x = self.rotate(&x, rope, &positions, cache.head_size);
            let Some(gain) = gain else { return x };
            let heads = x.reshape([1, x.len() / cache.head_size, cache.head_size]);
            (heads * &self.constants[gain]).reshape(x.shape())
        };
        // Latent heads: each is its part of `leading`, and then the end of its part of `tails`, turned.
        let joined = |leading: Tensor, tails: View, heads: usize, rope: Rope| {
            let (count, each) = (positions.len(), tails.width / heads);
            let turned = cache.head_size - cache.value_size;
            let tails =
                self.operand(tails).reshape([count, heads, each]).slice(2, each - turned..each);
            let tails =
                self.rotate(&tails.reshape([1, count, heads * turned]), rope, &positions, turned);
            let parts = [
                leading.reshape([count, heads, cache.value_size]),
                tails.reshape([count, heads, turned]),
            ];
            Tensor::join(2, cache.head_size, parts).reshape([1, count, heads * cache.head_size])
        };
        let mut q = match op.q_tail.zip(op.rope) {
            Some((tails, rope)) => joined(self.operand(op.q), tails, op.heads(&cache), rope),
            None => prepare(op.q, op.q_norm, op.rope),
        };
        if let Some(by) = op.position_scale {
            let factors = positions
                .iter()
                .map(|(_, at)| 1.0 + by.beta * (((at + by.lead) / by.period) as f32).ln_1p());
            q = q * &Tensor::floats(&self.device, [1, positions.len(), 1], factors);
        }
        if let Some(write) = op.write {
            let new = match op.rope.filter(|_| cache.latent) {
                Some(rope) => vec![joined(prepare(write.v, write.k_norm, None), write.k, 1, rope)],
                None => vec![
                    prepare(write.k, write.k_norm, op.rope),
                    prepare(write.v, write.v_norm, None),
                ],
            };
            let spans = step.spans.iter();
            let places =
                spans.flat_map(|span| cache_rows(span.table(cache.pool()), span.positions(rows)));
            let places = Tensor::indices(&self.device, places);
            for (store, new) in self.caches.get_mut(&op.cache).into_iter().flatten().zip(new) {
                store.set(&places, &new);
            }
        }
        let (heads, mut done) = (op.heads(&cache), 0);
        let blocks = step.spans.iter().flat_map(|span| {
            let most = (SLICE / (heads * (span.position + span.len))).max(1);
            runs(span.positions(rows), most).map(move |queries| (span, queries))
        });
        let outputs = blocks.map(|(span, queries)| {
            let q = q.slice(1, done..done + queries.len());
            done += queries.len();
            self.attend(op, &q, queries, span)
        });
        Tensor::join(1, positions.len(), outputs)
    }

    /// Queries of one sequence, at consecutive positions.
    fn attend(&self, op: &Attention, q: &Tensor, queries: Range<usize>, span: &Span) -> Tensor {
        let cache = self.graph.kv(op);
        let (heads, size, count) = (cache.heads, cache.head_size, queries.len());
        let group = op.heads(&cache) / heads;
        let visible = |query: usize| span.visible(query, op.mask, cache.window);
        let keys = visible(queries.start).start..visible(queries.end - 1).end;
        let places = cache_rows(span.table(cache.pool()), keys.clone());
        let places = Tensor::indices(&self.device, places);
        // [heads, keys, size] each.
        let stored = |store: &Pages| {
            let rows = store.get(&places);
            rows.reshape([keys.len(), heads, rows.shape()[2] / heads]).swap(0, 1)
        };
        let stores = &self.caches[&op.cache];
        let k = stored(&stores[0]);
        let v = stores.get(1).map_or_else(|| k.slice(2, 0..cache.value_size), stored);
        // A row for each query and each query head of a group.
        let q = q.reshape([count, heads, group * size]).swap(0, 1);
        let scores = q.reshape([heads, count * group, size]).dot(&k) * op.scale;
        let mask = queries.flat_map(|query| {
            let seen = visible(query);
            keys.clone().map(move |key| if seen.contains(&key) { 0.0 } else { HIDDEN })
        });
        let mask = Tensor::floats(&self.device, [count, 1, keys.len()], mask);
        let mask = mask.expand([count, group, keys.len()]).reshape([1, count * group, keys.len()]);
        let mut scores = activate(scores, op.softcap.map(Activation::Softcap)) + &mask;
        if let Some(sinks) = op.sinks {
            let sinks = self.constants[sinks].reshape([heads, 1, group]);
            let sinks = sinks.expand([heads, count, group]).reshape([heads, count * group, 1]);
            scores = Tensor::join(2, keys.len() + 1, [scores, sinks]);
        }
        let masses = (scores.clone() - &scores.max()).map(Burn::float_exp);
        let out = masses.slice(2, 0..keys.len()).dot(&v.swap(1, 2)) / &masses.sum();
        let width = group * cache.value_size;
        out.reshape([heads, count, width]).swap(0, 1).reshape([1, count, heads * width])
    }

    /// `x * cos + partner(x) * sin`. The host has the sines: a GPU's are poor at large angles.
    fn rotate(&self, x: &Tensor, rope: Rope, places: &[(&Span, usize)], size: usize) -> Tensor {
        let pairs = self.graph.constants[rope.frequencies].len();
        let columns = |pair: usize| match rope.pairs {
            Pairs::Adjacent => (2 * pair, 2 * pair + 1),
            Pairs::Halves => (pair, pair + pairs),
        };
        let mut partners: Vec<usize> = (0..size).collect();
        (0..pairs).map(columns).for_each(|(first, second)| partners.swap(first, second));
        let (mut cos, mut sin) = (vec![1.0; places.len() * size], vec![0.0; places.len() * size]);
        for (row, &(span, position)) in places.iter().enumerate() {
            for (pair, (cosine, sine)) in rope.turns(&self.graph, span, position).enumerate() {
                let (first, second) = columns(pair);
                for (column, sine) in [(first, -sine), (second, sine)] {
                    (cos[row * size + column], sin[row * size + column]) = (cosine, sine);
                }
            }
        }
        let [cos, sin] =
            [cos, sin].map(|all| Tensor::floats(&self.device, [places.len(), 1, size], all));
        let heads = x.reshape([places.len(), x.shape()[2] / size, size]);
        let crossed = heads.select(2, &Tensor::indices(&self.device, partners)) * &sin;
        (heads * &cos + &crossed).reshape(x.shape())
    }
}
