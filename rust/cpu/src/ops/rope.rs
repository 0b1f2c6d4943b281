//! Rotary position embeddings, and the norm that comes before them.

use cuca_graph::{Graph, Pairs, Rope, Rows, Step};

use crate::math::{Norm, normed, sum_of_squares, update};
use crate::memory::{Parts, Table, piece};
use crate::pool::Pool;
use crate::simd::Simd;

/// Rows in a task.
const ROWS: usize = 16;

/// The step's cosines and sines, kept for all the layers that have the same RoPE.
#[derive(Default)]
pub struct Angles(Vec<Known>);

struct Known {
    rope: Rope,
    rows: Rows,
    data: Vec<f32>,
}

impl Angles {
    pub fn forget(&mut self) {
        self.0.clear();
    }

    /// For each row, the cosines and then the sines, times the magnitude.
    pub fn table(
        &mut self,
        graph: &Graph,
        rope: Rope,
        step: &Step,
        rows: Rows,
        pool: &mut Pool,
    ) -> Table<'_> {
        let pairs = graph.constants[rope.frequencies].len();
        let width = 2 * pairs;
        let known = self.0.iter().position(|known| (known.rope, known.rows) == (rope, rows));
        let index = known.unwrap_or_else(|| {
            let places: Vec<_> = step.places(rows).collect();
            let mut data = vec![0.0; places.len() * width];
            let parts = Parts::new(&mut data, width);
            pool.each(places.len().div_ceil(ROWS), |task, _| {
                for row in piece(task, ROWS, places.len()) {
                    // SAFETY: a task has its own rows.
                    let out = unsafe { parts.part(row, 0..width) };
                    let (span, position) = places[row];
                    for (pair, turn) in rope.turns(graph, span, position).enumerate() {
                        (out[pair], out[pairs + pair]) = turn;
                    }
                }
            });
            self.0.push(Known { rope, rows, data });
            self.0.len() - 1
        });
        Table { data: &self.0[index].data, stride: width, width }
    }
}

/// Queries, keys or values, with what is done to them on the way into attention.
#[derive(Clone, Copy)]
pub struct Heads<'a> {
    pub x: Table<'a>,
    pub norm: Option<Norm<'a>>,
    pub rope: Option<(Pairs, Table<'a>)>,
    /// For each column of the turned head.
    pub gain: Option<&'a [f32]>,
    /// For a latent cache: where the turned columns that end a head are, as the last of every so
    /// many. `x` and the norm then have only those before.
    pub tail: Option<(Table<'a>, usize)>,
}

impl Heads<'_> {
    /// One head of one row, normed and rotated. `out` has the head's size.
    #[inline(always)]
    pub fn read<S: Simd>(&self, simd: S, row: usize, head: usize, out: &mut [f32]) {
        let turned = self.tail.and(self.rope).map_or(0, |(_, angles)| angles.width);
        let (mut out, tail) = out.split_at_mut(out.len() - turned);
        let (x, start) = (self.x.row(row), head * out.len());
        let own = &x[start..][..out.len()];
        match self.norm {
            // A norm over several heads, such as the whole projection.
            Some(Norm { group, gain, epsilon }) if group > own.len() => {
                let squares = sum_of_squares(simd, &x[start - start % group..][..group]);
                let scale = (squares / group as f32 + epsilon).sqrt().recip();
                update!(_, x in out, own => x * scale);
                if let Some(gain) = gain {
                    update!(y, gain in out, gain[start % group..] => y * gain);
                }
            }
            norm => normed(simd, norm, own, out),
        }
        if let Some((table, each)) = self.tail {
            tail.copy_from_slice(&table.row(row)[(head + 1) * each - turned..][..turned]);
            out = tail;
        }
        let Some((pairs, angles)) = self.rope else { return };
        let (cosines, sines) = angles.row(row).split_at(angles.width / 2);
        let turn = |a: &mut f32, b: &mut f32, cosine: f32, sine: f32| {
            (*a, *b) = (*a * cosine - *b * sine, *a * sine + *b * cosine);
        };
        match pairs {
            Pairs::Adjacent => {
                for (([a, b], &cosine), &sine) in
                    out.as_chunks_mut().0.iter_mut().zip(cosines).zip(sines)
                {
                    turn(a, b, cosine, sine);
                }
            }
            Pairs::Halves => {
                let (first, second) = out.split_at_mut(cosines.len());
                for (((a, b), &cosine), &sine) in
                    first.iter_mut().zip(second).zip(cosines).zip(sines)
                {
                    turn(a, b, cosine, sine);
                }
            }
        }
        if let Some(gain) = self.gain {
            update!(y, gain in out, gain => y * gain);
        }
    }
}
