//! Attention, a page at a time.
//!
//! Each page gives a query a partial result of its own, and these are merged in the order of their
//! positions. So pages may be spread over threads, or not, and the bits come out the same.

use std::ops::Range;

use bytemuck::cast_slice;
use cuca_graph::{Activation, Attention, Blocks, PAGE, Relative, Result, Span};
use half::f16;

use super::cache::{Cache, values_of};
use super::codes;
use super::rope::Heads;
use super::{Context, State};
use crate::math::{activate, exp, update};
use crate::matmul::float::{Right, product};
use crate::matmul::{Inputs, RowList};
use crate::memory::{Buffer, Parts, Table, pieces};
use crate::pool::Pool;
use crate::simd::{Simd, WIDEST, vectorized};

/// About how many queries share one pass over a page.
const TILE_QUERIES: usize = 48;
/// The most floats of partial results that spreading pages over threads may take.
const SPREAD_FLOATS: usize = 16 << 20;

/// Consecutive tokens of a sequence, with the query heads of one K/V head: [tokens, group].
struct Tile<'a> {
    span: &'a Span,
    head: usize,
    positions: Range<usize>,
    first_row: usize,
}

/// One node's attention. A partial result is the weighted values, padded, then the largest score
/// and the sum of the weights, in `stride` floats. A query has as much room.
struct Pass<'a, S: Simd> {
    context: &'a Context<'a, S>,
    op: &'a Attention,
    cache: &'a Cache,
    queries: Heads<'a>,
    /// Query heads to a K/V head.
    group: usize,
    stride: usize,
}

impl<S: Simd> Context<'_, S> {
    pub(super) fn attention(
        &self,
        op: &Attention,
        state: &mut State,
        pool: &mut Pool,
    ) -> Result<()> {
        let State { caches, angles, shared, .. } = state;
        let rope = op
            .rope
            .map(|rope| (rope.pairs, angles.table(self.graph, rope, self.step, self.rows, pool)));
        let gains_last = op.rope.is_some_and(|rope| rope.before_gains);
        let heads = |view, norm, rope: Option<_>| {
            let mut norm = self.norm(norm);
            let gain = norm.as_mut().filter(|_| gains_last && rope.is_some());
            let gain = gain.and_then(|norm| norm.gain.take());
            Heads { x: self.table(view), gain, norm, rope, tail: None }
        };
        let cache = caches.get_mut(&op.cache).expect("the load made every store");
        let (shape, count) = (cache.shape, op.heads(&cache.shape));
        if let Some(new) = op.write {
            let tail = shape.latent.then(|| (self.table(new.k), shape.head_size));
            let keys = Heads { tail, ..heads(new.k, new.k_norm, rope) };
            let values = heads(new.v, new.v_norm, None);
            cache.write(self.simd, self.step, keys, values, pool);
        }

        let tail = op.q_tail.map(|tail| (self.table(tail), tail.width / count));
        let (queries, group) =
            (Heads { tail, ..heads(op.q, op.q_norm, rope) }, count / shape.heads);
        let mut tiles = vec![];
        for head in 0..shape.heads {
            let mut first_row = 0;
            for span in &self.step.spans {
                for positions in pieces(span.positions(self.rows), (TILE_QUERIES / group).max(1)) {
                    let len = positions.len();
                    tiles.push(Tile { span, head, positions, first_row });
                    first_row += len;
                }
            }
        }
        let stride = cache.padded.max(shape.head_size.next_multiple_of(WIDEST)) + WIDEST;
        let pass = Pass { context: self, op, cache, queries, group, stride };
        let pages: usize = tiles.iter().map(|tile| pass.pages(tile).len()).sum();
        let floats: usize =
            tiles.iter().map(|tile| pass.pages(tile).len() * pass.floats(tile)).sum();
        let few_tiles = pool.threads() > 1 && tiles.len() < 2 * pool.threads();
        if few_tiles && pages >= 2 * tiles.len() && floats <= SPREAD_FLOATS {
            pass.by_page(&tiles, shared[0].try_room(floats)?, pool);
        } else {
            pass.by_tile(&tiles, pool);
        }
        Ok(())
    }
}

impl<S: Simd> Pass<'_, S> {
    fn by_tile(&self, tiles: &[Tile], pool: &mut Pool) {
        pool.each(tiles.len(), |task, scratch| {
            let (tile, [queries, scores, partials, totals]) = (&tiles[task], &mut scratch.floats);
            let (partials, totals) =
                (partials.room(self.floats(tile)), totals.room(self.floats(tile)));
            self.read_queries(tile, queries);
            for (query, total) in totals.chunks_mut(self.stride).enumerate() {
                self.begin(tile, query, total);
            }
            for page in self.pages(tile) {
                self.attend(tile, page, queries, scores, partials);
                vectorized!(self.context.simd, {
                    for (total, partial) in
                        totals.chunks_mut(self.stride).zip(partials.chunks(self.stride))
                    {
                        self.merge(total, partial);
                    }
                });
            }
            for (query, total) in totals.chunks_mut(self.stride).enumerate() {
                self.finish(tile, query, total);
            }
        });
    }

    /// For decoding, where there are too few tiles for the threads.
    fn by_page(&self, tiles: &[Tile], partials: &mut [f32], pool: &mut Pool) {
        // (tile, page, where its partial results start), and (tile, query, where its first starts).
        let (mut visits, mut merges, mut start) = (vec![], vec![], 0);
        for (index, tile) in tiles.iter().enumerate() {
            merges.extend(
                (0..self.queries(tile)).map(|query| (tile, query, start + query * self.stride)),
            );
            for page in self.pages(tile) {
                visits.push((index, page, start));
                start += self.floats(tile);
            }
        }
        let parts = Parts::new(partials, start);
        pool.run(visits.len(), &|tasks, scratch| {
            let ([queries, scores, ..], mut read) = (&mut scratch.floats, None);
            for (index, page, start) in tasks.map(|task| visits[task]) {
                let tile = &tiles[index];
                if read.replace(index) != Some(index) {
                    self.read_queries(tile, queries);
                }
                // SAFETY: a visit has its own range.
                let partials = unsafe { parts.part(0, start..start + self.floats(tile)) };
                self.attend(tile, page, queries, scores, partials);
            }
        });
        let partials = &*partials;
        pool.each(merges.len(), |task, scratch| {
            let ((tile, query, start), total) = (merges[task], scratch.floats[0].room(self.stride));
            self.begin(tile, query, total);
            vectorized!(self.context.simd, {
                for partial in
                    partials[start..].chunks(self.floats(tile)).take(self.pages(tile).len())
                {
                    self.merge(total, partial);
                }
            });
            self.finish(tile, query, total);
        });
    }

    fn queries(&self, tile: &Tile) -> usize {
        tile.positions.len() * self.group
    }

    /// In one partial result for each query.
    fn floats(&self, tile: &Tile) -> usize {
        self.queries(tile) * self.stride
    }

    /// The positions that any of these sees.
    #[inline(always)]
    fn seen(&self, span: &Span, positions: &Range<usize>) -> Range<usize> {
        let visible = |position| span.visible(position, self.op.mask, self.cache.shape.window);
        visible(positions.start).start..visible(positions.end - 1).end
    }

    /// Those of them that lie in a page, counted from its start.
    #[inline(always)]
    fn seen_in(&self, span: &Span, positions: &Range<usize>, page: usize) -> Range<usize> {
        let (seen, first) = (self.seen(span, positions), page * PAGE);
        seen.start.saturating_sub(first).min(PAGE)..seen.end.saturating_sub(first).min(PAGE)
    }

    fn pages(&self, tile: &Tile) -> Range<usize> {
        let seen = self.seen(tile.span, &tile.positions);
        seen.start / PAGE..seen.end.div_ceil(PAGE)
    }

    /// A bit for each position of a page that a tile's token sees, in sparse attention.
    fn chosen_in(
        &self,
        Blocks { chosen, size }: Blocks,
        tile: &Tile,
        token: usize,
        page: usize,
    ) -> u64 {
        let (end, first) = (tile.positions.start + token + 1, page * PAGE);
        let below = |at: usize| ((1u128 << at.saturating_sub(first).min(PAGE)) - 1) as u64;
        if end / size <= chosen.width {
            return below(end);
        }
        let list = self.context.table(chosen).row(tile.first_row + token);
        let start = |block: &f32| (*block as usize).saturating_mul(size);
        let from = list.partition_point(|block| start(block).saturating_add(size) <= first);
        let starts = list[from..].iter().map(start).take_while(|&at| at < first + PAGE);
        let tail = !below(end - end % size);
        starts.fold(tail, |bits, at| bits | (below(at + size) & !below(at))) & below(end)
    }

    /// `scores` are [queries, positions of the page].
    #[inline(always)]
    fn add_bias(&self, relative: Relative, tile: &Tile, page: usize, scores: &mut [f32]) {
        let (context, rank, first) = (self.context, relative.rank(), page * PAGE);
        let (table, extent) = (context.constant(relative.table), relative.extent(context.graph));
        let (x, baselines) = (context.table(relative.x), context.table(relative.baseline));
        for (query, scores) in scores.chunks_mut(PAGE).enumerate() {
            let (token, head) = (query / self.group, tile.head * self.group + query % self.group);
            let (row, end) = (tile.first_row + token, tile.positions.start + token + 1);
            let baseline = baselines.row(row)[head];
            update!(score in scores => score - baseline);
            let near = end.saturating_sub(extent).max(first)..end.min(first + PAGE);
            if !near.is_empty() {
                let scores = &mut scores[near.start - first..near.end - first];
                for (x, biases) in x.row(row)[head * rank..].iter().zip(table.chunks(extent)) {
                    let biases = &biases[near.start + extent - end..];
                    update!(score, bias in scores, biases => score + x * bias);
                }
            }
        }
    }

    /// Leaves them ready for the keys, `stride` apart.
    fn read_queries(&self, tile: &Tile, out: &mut Buffer) {
        let tokens = out.room(self.floats(tile)).chunks_mut(self.group * self.stride);
        for (token, out) in tokens.enumerate() {
            let stretch = self.op.position_scale.map_or(1.0, |by| {
                let position = tile.positions.start + token + by.lead;
                1.0 + by.beta * ((position / by.period) as f32).ln_1p()
            });
            vectorized!(self.context.simd, {
                let scale = stretch * self.op.scale;
                for (head, out) in (tile.head * self.group..).zip(out.chunks_mut(self.stride)) {
                    let out = &mut out[..self.cache.shape.head_size];
                    self.queries.read(self.context.simd, tile.first_row + token, head, out);
                    update!(x in out => x * scale);
                }
            });
        }
    }

    /// Fills `partials` with each query's result for one page.
    fn attend(
        &self,
        tile: &Tile,
        page: usize,
        queries: &[f32],
        scores: &mut Buffer,
        partials: &mut [f32],
    ) {
        let (simd, size, padded) =
            (self.context.simd, self.cache.shape.head_size, self.cache.padded);
        let (keys, values) =
            self.cache.page(tile.head, tile.span.table(self.cache.shape.pool())[page]);
        let (mut seen, rows) =
            (self.seen_in(tile.span, &tile.positions, page), RowList::Run(0..self.queries(tile)));
        let mut chosen = [0; TILE_QUERIES];
        if let Some(blocks) = self.op.blocks {
            let tokens = chosen.iter_mut().take(tile.positions.len()).enumerate();
            tokens.for_each(|(token, bits)| *bits = self.chosen_in(blocks, tile, token, page));
            seen = hull(chosen.iter().fold(0, |all, bits| all | bits));
            if seen.is_empty() {
                return partials.chunks_mut(self.stride).for_each(|it| it[padded + 1] = 0.0);
            }
        }
        // A quantized page passes through `floats`: first its keys, then its values.
        // A latent one's values follow them there.
        let cuca_graph::Cache { quantized, latent, .. } = self.cache.shape;
        let (count, widened) =
            (self.queries(tile) * PAGE, usize::from(quantized) * PAGE * padded.max(size));
        let (scores, floats) =
            scores.room(count + widened + usize::from(latent) * PAGE * padded).split_at_mut(count);

        let first = seen.start - seen.start % S::LANES;
        let columns = (seen.end - first).next_multiple_of(S::LANES);
        let table = Table { data: queries, stride: self.stride, width: size };
        let (x, out) = (Inputs { table, rows: rows.clone() }, &mut scores[first..]);
        if quantized {
            vectorized!(simd, codes::read_keys(simd, keys, size, floats));
            product(simd, x, part_of(floats, first, PAGE, columns), out, PAGE);
        } else {
            product(simd, x, part_of::<f16>(cast_slice(keys), first, PAGE, columns), out, PAGE);
        }

        vectorized!(simd, {
            if let Some(relative) = self.op.relative {
                self.add_bias(relative, tile, page, scores);
            }
            activate(self.op.softcap.map(Activation::Softcap), scores);
            let mut queries =
                scores.as_chunks_mut().0.iter_mut().zip(partials.chunks_mut(self.stride));
            for (position, bits) in tile.positions.clone().zip(chosen) {
                let own = match self.op.blocks {
                    Some(_) => hull(bits),
                    None => self.seen_in(tile.span, &(position..position + 1), page),
                };
                for (scores, partial) in queries.by_ref().take(self.group) {
                    if self.op.blocks.is_some() {
                        keep(scores, bits);
                    }
                    [partial[padded], partial[padded + 1]] = weigh(simd, scores, &own);
                }
            }
        });

        // Only positions that this sequence wrote: what an earlier one left may be NaN.
        let table = Table { data: &scores[seen.start..], stride: PAGE, width: seen.len() };
        let (x, first) = (Inputs { table, rows }, seen.start * padded);
        if latent {
            let (wide_keys, values) = floats.split_at_mut(widened);
            if quantized {
                vectorized!(simd, values_of::<S, f32>(simd, wide_keys, padded, values));
            } else {
                vectorized!(simd, values_of::<S, f16>(simd, cast_slice(keys), padded, values));
            }
            product(simd, x, part_of(values, first, padded, padded), partials, self.stride);
        } else if quantized {
            let floats = &mut floats[..seen.end * padded];
            let sizes = [self.cache.shape.value_size, padded];
            vectorized!(simd, codes::read_values(simd, values, sizes, floats));
            product(simd, x, part_of(floats, first, padded, padded), partials, self.stride);
        } else {
            let values = part_of::<f16>(cast_slice(values), first, padded, padded);
            product(simd, x, values, partials, self.stride);
        }
    }

    /// The result before any page, which holds the sink if there is one.
    fn begin(&self, tile: &Tile, query: usize, total: &mut [f32]) {
        let (head, padded) = (tile.head * self.group + query % self.group, self.cache.padded);
        total.fill(0.0);
        [total[padded], total[padded + 1]] = match self.op.sinks {
            Some(sinks) => [self.context.constant(sinks)[head], 1.0],
            None => [f32::NEG_INFINITY, 0.0],
        };
    }

    #[inline(always)]
    fn merge(&self, total: &mut [f32], partial: &[f32]) {
        let padded = self.cache.padded;
        let (peak, new_peak, new_sum) = (total[padded], partial[padded], partial[padded + 1]);
        if new_sum == 0.0 {
            return;
        }
        let lesser = exp(-(peak - new_peak).abs());
        let (peak, old, new) =
            if new_peak > peak { (new_peak, lesser, 1.0) } else { (peak, 1.0, lesser) };
        [total[padded], total[padded + 1]] = [peak, total[padded + 1] * old + new_sum * new];
        let simd = self.context.simd;
        for (total, partial) in
            total[..padded].chunks_exact_mut(S::LANES).zip(partial.chunks_exact(S::LANES))
        {
            let kept = simd.get(total, 0) * simd.floats(old);
            simd.set(total, 0, simd.mul_add(simd.get(partial, 0), simd.floats(new), kept));
        }
    }

    fn finish(&self, tile: &Tile, query: usize, total: &mut [f32]) {
        let (size, scale) = (self.cache.shape.value_size, total[self.cache.padded + 1].recip());
        let (row, head) =
            (tile.first_row + query / self.group, tile.head * self.group + query % self.group);
        vectorized!(self.context.simd, update!(x in total[..size] => x * scale));
        // SAFETY: each query is finished once, and has its own head of its own row.
        unsafe { self.context.out.write(self.context.simd, row, head * size, &mut total[..size]) };
    }
}

/// From the lowest set bit to the highest.
#[inline(always)]
fn hull(bits: u64) -> Range<usize> {
    bits.trailing_zeros() as usize..PAGE - bits.leading_zeros() as usize
}

/// Hides the scores whose bit is not set.
#[inline(always)]
fn keep(scores: &mut [f32; PAGE], bits: u64) {
    for (at, score) in scores.iter_mut().enumerate() {
        *score = if (bits >> at) & 1 == 1 { *score } else { f32::NEG_INFINITY };
    }
}

/// A page's keys or values from `first` on, with what follows them to prefetch.
fn part_of<E>(page: &[E], first: usize, stride: usize, columns: usize) -> Right<'_, E> {
    Right { data: &page[first..], stride, columns, ahead: page.len(), first: true }
}

/// Turns the `seen` scores into weights relative to the largest, and the others into zeros. Gives
/// that largest score and the sum of the weights.
#[inline(always)]
fn weigh<S: Simd>(simd: S, scores: &mut [f32; PAGE], seen: &Range<usize>) -> [f32; 2] {
    if seen.is_empty() {
        *scores = [0.0; PAGE];
        return [f32::NEG_INFINITY, 0.0];
    }
    if seen.len() < PAGE {
        let (start, len) = (seen.start as u32, seen.len() as u32);
        for (at, score) in (0..PAGE as u32).zip(scores.iter_mut()) {
            *score = if at.wrapping_sub(start) < len { *score } else { f32::NEG_INFINITY };
        }
    }
    let peak = reduce(
        simd,
        scores,
        #[inline(always)]
        |a, b| simd.max(a, b),
    );
    update!(score in scores => exp(score - peak));
    [
        peak,
        reduce(
            simd,
            scores,
            #[inline(always)]
            |a, b| a + b,
        ),
    ]
}

#[inline(always)]
fn reduce<S: Simd>(
    simd: S,
    scores: &[f32; PAGE],
    join: impl Fn(S::Floats, S::Floats) -> S::Floats,
) -> f32 {
    let mut joined = simd.get(scores, 0);
    for index in 1..PAGE / S::LANES {
        joined = join(joined, simd.get(scores, index));
    }
    simd.reduce(joined, join)
}
