//! Rotary position embeddings, and the norm that comes before them.

use cuca_graph::{Pairs, Rope, Rows, Step};

use crate::math::{Norm, normed, sum_of_squares, update};
use crate::memory::{Parts, Table, piece};
use crate::pool::Pool;
use crate::simd::Simd;

/// Rows in a task.
const ROWS: usize = 16;

/// The step's cosines and sines, kept for all the layers that have the same frequencies.
#[derive(Default)]
pub struct Angles(Vec<Known>);

struct Known {
    frequencies: Vec<f32>,
    rows: Rows,
    lead: u8,
    data: Vec<f32>,
}

impl Angles {
    pub fn forget(&mut self) {
        self.0.clear();
    }

    /// For each row, the cosines and then the sines.
    pub fn table(
        &mut self,
        frequencies: &[f32],
        lead: u8,
        step: &Step,
        rows: Rows,
        pool: &mut Pool,
    ) -> Table<'_> {
        let (pairs, width) = (frequencies.len(), 2 * frequencies.len());
        let known = self.0.iter().position(|known| {
            (known.rows, known.lead) == (rows, lead) && known.frequencies == frequencies
        });
        let index = known.unwrap_or_else(|| {
            let positions: Vec<_> =
                step.spans.iter().flat_map(|span| span.positions(rows)).collect();
            let mut data = vec![0.0; positions.len() * width];
            let parts = Parts::new(&mut data, width);
            pool.each(positions.len().div_ceil(ROWS), |task, _| {
                for row in piece(task, ROWS, positions.len()) {
                    // SAFETY: a task has its own rows.
                    let out = unsafe { parts.part(row, 0..width) };
                    for (pair, frequency) in frequencies.iter().enumerate() {
                        (out[pairs + pair], out[pair]) =
                            ((positions[row] + usize::from(lead)) as f32 * frequency).sin_cos();
                    }
                }
            });
            self.0.push(Known { frequencies: frequencies.to_vec(), rows, lead, data });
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
    pub rope: Option<(Rope, Table<'a>)>,
}

impl Heads<'_> {
    /// One head of one row, normed and rotated. `out` has the head's size.
    #[inline(always)]
    pub fn read<S: Simd>(&self, simd: S, row: usize, head: usize, out: &mut [f32]) {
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
        let Some((rope, angles)) = self.rope else { return };
        let (cosines, sines) = angles.row(row).split_at(angles.width / 2);
        let turn = |a: &mut f32, b: &mut f32, cosine: f32, sine: f32| {
            (*a, *b) = (
                (*a * cosine - *b * sine) * rope.magnitude,
                (*a * sine + *b * cosine) * rope.magnitude,
            );
        };
        match rope.pairs {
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
    }
}
