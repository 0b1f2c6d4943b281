//! Mixtures of experts. Tokens are grouped by expert, so each expert's weights are read once.

use cuca_graph::{Activation, Choice, Experts, Projection, Result, Route};

use super::Context;
use crate::math::update;
use crate::matmul::{self, Product, RowList, Side};
use crate::memory::{Buffer, Parts, Table, piece};
use crate::output::Output;
use crate::pool::Pool;
use crate::simd::{Simd, vectorized};

/// Tokens that one task routes.
const ROUTED: usize = 16;

impl<S: Simd> Context<'_, S> {
    pub(super) fn route(&self, op: &Route, pool: &mut Pool) {
        let logits = self.table(op.logits);
        self.fill((ROUTED, logits.width), pool, &|row, _, y| {
            op.shares(self.graph, logits.row(row), y)
        });
    }

    pub(super) fn experts(
        &self,
        op: &Experts,
        shared: &mut [Buffer; 3],
        pool: &mut Pool,
    ) -> Result<()> {
        let (logits, used) = (self.table(op.logits), op.used);
        let mut choices = vec![Choice::default(); self.count * used];
        let parts = Parts::new(&mut choices, used);
        pool.each(self.count.div_ceil(ROUTED), |task, _| {
            for row in piece(task, ROUTED, self.count) {
                // SAFETY: a task has its own rows.
                op.choose(self.graph, logits.row(row), unsafe { parts.part(row, 0..used) });
            }
        });
        let chosen: Vec<_> = choices.chunks(used).collect();
        self.mix(op, self.table(op.x), &chosen, shared, pool)
    }

    /// Sums the experts that are `chosen` for each row of `x`.
    pub(super) fn mix(
        &self,
        op: &Experts,
        x: Table,
        chosen: &[&[Choice]],
        shared: &mut [Buffer; 3],
        pool: &mut Pool,
    ) -> Result<()> {
        let (choices, width) = (chosen.concat(), self.out.width);
        let owners =
            chosen.iter().enumerate().flat_map(|(token, own)| own.iter().map(move |_| token));
        let owners: Vec<_> = owners.collect();
        // Each choice gets a row of the intermediate results, and an expert's rows are adjacent.
        let mut order: Vec<_> = (0..choices.len()).collect();
        order.sort_by_key(|&choice| choices[choice].expert);
        let tokens: Vec<_> = order.iter().map(|&choice| owners[choice]).collect();
        let mut rows = vec![0; order.len()];
        order.iter().enumerate().for_each(|(row, &choice)| rows[choice] = row);

        let hidden_width = self.matrices[op.down.weight].weight.cols;
        let (mut inward, mut outward) = (vec![], vec![]);
        for group in order.chunk_by(|&a, &b| choices[a].expert == choices[b].expert) {
            let (expert, first) = (choices[group[0]].expert, rows[group[0]]);
            let side = |projection: Projection, width: usize| Side {
                matrix: &self.matrices[projection.weight],
                first_row: expert * width,
                bias: projection.bias.map(|bias| &self.constant(bias)[expert * width..]),
            };
            let (run, place) = (first..first + group.len(), (first, 0));
            inward.push(Product {
                main: side(op.gate.unwrap_or(op.up), hidden_width),
                up: op.gate.map(|_| (side(op.up, hidden_width), op.join)),
                width: hidden_width,
                tokens: RowList::Listed(&tokens[run.clone()]),
                place,
            });
            let (main, tokens) = (side(op.down, width), RowList::Run(run));
            outward.push(Product { main, up: None, width, tokens, place });
        }

        let [prepared, hidden, results] = shared;
        let hidden = hidden.try_room(order.len() * hidden_width)?;
        let results = results.try_room(order.len() * width)?;
        let (x, mut out) = ((x, self.count), Output::without_epilogue(hidden, hidden_width));
        out.epilogue.activation = op.gate.is_none().then_some(Activation::SquaredRelu);
        matmul::run(self.simd, (pool, prepared), x, self.norm(op.norm), &inward, &out)?;
        let hidden = Table { data: hidden, stride: hidden_width, width: hidden_width };
        let out = Output::without_epilogue(results, width);
        matmul::run(self.simd, (pool, prepared), (hidden, order.len()), None, &outward, &out)?;

        let results = Table { data: results, stride: width, width };
        // A few rows of results are summed sooner than the threads could be called.
        let columns = if self.count < pool.threads() && choices.len() > 4 { 256 } else { width };
        self.fill((1, columns), pool, &|token, column, y| {
            y.fill(0.0);
            let first = owners.partition_point(|&owner| owner < token);
            vectorized!(self.simd, {
                for choice in first..first + chosen[token].len() {
                    let (result, share) =
                        (&results.row(rows[choice])[column..], choices[choice].share);
                    update!(sum, value in y, result => sum + share * value);
                }
            })
        });
        Ok(())
    }
}
