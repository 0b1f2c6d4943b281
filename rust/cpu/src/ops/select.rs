//! Chooses the blocks that sparse attention reads. A page has their keys as [columns, slots].

use bytemuck::{cast_slice, cast_slice_mut};
use cuca_graph::{PAGE, Result, Select};
use half::f16;

use super::cache::Cache;
use super::{Context, State};
use crate::matmul::float::{Right, product};
use crate::matmul::{Inputs, RowList};
use crate::memory::{Parts, Table, piece, pieces};
use crate::pool::Pool;
use crate::simd::Simd;

/// Pages that a task scores for one row.
const TASK_PAGES: usize = 16;

/// The numbers of the `best.len()` highest scores, in rising order. The lower number wins a tie.
fn choose(scores: &[f32], spare: &mut [f32], best: &mut [f32]) {
    spare.copy_from_slice(scores);
    let (above, &mut least, _) =
        spare.select_nth_unstable_by(best.len() - 1, |a, b| b.total_cmp(a));
    let mut ties = 1 + above.iter().filter(|&&score| score == least).count();
    let chosen = scores.iter().enumerate().filter(|&(_, &score)| {
        let tied = score == least && ties > 0;
        ties -= usize::from(tied);
        tied || score > least
    });
    best.iter_mut().zip(chosen).for_each(|(slot, (block, _))| *slot = block as f32);
}

impl<S: Simd> Context<'_, S> {
    pub(super) fn select(&self, op: &Select, state: &mut State, pool: &mut Pool) -> Result<()> {
        let storage = cuca_graph::Storage::Cached(op.cache);
        let cache = state.caches.get_mut(&storage).expect("the load made every store");
        self.store_blocks(op, cache);
        let (cache, q, size, slots) = (&*cache, self.table(op.q), op.k.width, op.slots());
        let places: Vec<_> = self.step.places(self.rows).collect();
        let depth = places.iter().map(|(_, position)| position + 1).max().unwrap_or(0);
        let (blocks, heads) = ((depth / op.block).max(1), op.q.width / size);
        let across = depth.div_ceil(TASK_PAGES * PAGE);
        let scores = state.shared[0].try_room(Select::room(self.count, blocks))?;
        for rows in pieces(0..self.count, scores.len() / blocks) {
            let parts = Parts::new(scores, blocks);
            pool.each(rows.len() * across, |task, scratch| {
                let row = rows.start + task / across;
                let (span, position) = places[row];
                let whole = (position + 1) / op.block;
                let pages = if whole > op.budget { position / PAGE + 1 } else { 0 };
                let products = scratch.floats[0].room(heads * slots);
                for page in piece(task % across, TASK_PAGES, pages) {
                    let table = Table { data: q.row(row), stride: size, width: size };
                    let data = cast_slice::<u8, f16>(cache.page(0, span.pages[page]).0);
                    let keys = Right { data, stride: slots, columns: slots, ahead: 0, first: true };
                    let x = Inputs { table, rows: RowList::Run(0..heads) };
                    product(self.simd, x, keys, products, slots);
                    let own = page * PAGE / op.block..whole.min((page + 1) * PAGE / op.block);
                    // SAFETY: a task has its own pages of its own row.
                    let scores = unsafe { parts.part(row - rows.start, own) };
                    for (slot, score) in scores.iter_mut().enumerate() {
                        *score = products.chunks(slots).map(|head| head[slot].max(0.0)).sum();
                    }
                }
            });
            let scores = &*scores;
            pool.each(rows.len(), |task, scratch| {
                let (row, [best, spare, ..]) = (rows.start + task, &mut scratch.floats);
                let (best, whole) = (best.room(op.budget), (places[row].1 + 1) / op.block);
                if whole > op.budget {
                    choose(&scores[task * blocks..][..whole], spare.room(whole), best);
                } else {
                    best.iter_mut().enumerate().for_each(|(block, slot)| *slot = block as f32);
                }
                // SAFETY: a task has its own row.
                unsafe { self.out.write(self.simd, row, 0, best) };
            });
        }
        Ok(())
    }

    fn store_blocks(&self, op: &Select, cache: &mut Cache) {
        let places = self.step.places(self.rows).enumerate();
        for (row, (span, at)) in places.filter(|(_, (_, at))| (at + 1).is_multiple_of(op.block)) {
            let keys = cast_slice_mut::<u8, f16>(cache.first_keys_mut(span.pages[at / PAGE]));
            for (column, &x) in keys.chunks_mut(op.slots()).zip(self.table(op.k).row(row)) {
                column[at % PAGE / op.block] = f16::from_f32(x);
            }
        }
    }
}
