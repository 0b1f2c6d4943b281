//! Whole blocks times too few tokens for tiles, straight from the file's bytes.

use cuca_graph::format::CHUNK;

use super::CHUNKS;
use crate::matmul::few::{self, Few};
use crate::matmul::integer::Chunk;
use crate::matmul::panel::Panel;
use crate::matmul::reader::{Reader, read};
use crate::matmul::rounding::Rounded;
use crate::simd::{Simd, vectorized};

/// A panel times a token, so far: the exact `total` of the block at hand, and the `sum` of all else.
#[derive(Clone, Copy)]
struct Running<S: Simd> {
    total: S::Ints,
    sum: S::Floats,
}

impl<S: Simd> Running<S> {
    #[inline(always)]
    fn new(simd: S) -> Self {
        Self { total: simd.ints(0), sum: simd.floats(0.0) }
    }

    /// Adds a row's chunk `index`.
    #[inline(always)]
    fn add<R: Reader>(&mut self, simd: S, index: usize, chunk: &Chunk<S>, x: &Rounded) {
        let quads = R::SHAPE.group / 4;
        let mut total = if index.is_multiple_of(CHUNKS) { simd.ints(0) } else { self.total };
        for group in 0..CHUNK / R::SHAPE.group {
            let mut own = simd.ints(if R::SHAPE.offset { 0 } else { x.terms[group] });
            for quad in group * quads..(group + 1) * quads {
                let from = if S::SHORT_SUMS { simd.ints(0) } else { own };
                let four = simd.ints(x.quads[quad]);
                let dot = simd.dot(R::SHAPE.bits, from, chunk.quads[quad], four);
                own = if S::SHORT_SUMS { own + simd.widen(dot) } else { dot };
            }
            total = total + own * simd.bits(chunk.scales[group]);
        }
        if R::SHAPE.offset {
            let term = simd.floats(f32::from_bits(x.terms[0]));
            self.sum = simd.mul_add(chunk.offsets[0], term, self.sum);
        }
        if index % CHUNKS == CHUNKS - 1 {
            let scale = chunk.offsets[1] * simd.floats(x.scale);
            self.sum = simd.mul_add(simd.convert(total), scale, self.sum);
        } else {
            self.total = total;
        }
    }
}

pub fn single<S: Simd, R: Reader>(panel: Panel<S>, _: &[u32], x: &[Rounded]) -> S::Floats {
    vectorized!(panel.simd, {
        let (simd, x, mut running) = (panel.simd, x, Running::new(panel.simd));
        read::<S, R>(
            panel,
            &[],
            x.len(),
            #[inline(always)]
            // SAFETY: `read` stays below the count.
            |index, chunk| running.add::<R>(simd, index, &chunk, unsafe { x.get_unchecked(index) }),
        );
        running.sum
    })
}

/// Tokens pass by two chunks at a time, which halves the loads and stores of their sums.
pub fn several<S: Simd, R: Reader>(
    panel: Panel<S>,
    _: &[u32],
    x: &Few,
    (out, stride): (&mut [f32], usize),
) {
    vectorized!(panel.simd, {
        let (simd, x, mut even) = (panel.simd, x, None);
        let all = &mut [Running::new(simd); few::MOST][..x.count()];
        read::<S, R>(
            panel,
            &[],
            x.chunks(),
            #[inline(always)]
            |index, chunk| match even {
                // SAFETY: `read` stays below the count.
                Some(even) if index % 2 == 1 => unsafe {
                    x.each(
                        index - 1,
                        all,
                        #[inline(always)]
                        |[first, second], running| {
                            let mut own = *running;
                            own.add::<R>(simd, index - 1, &even, first);
                            own.add::<R>(simd, index, &chunk, second);
                            *running = own;
                        },
                    );
                },
                _ => even = Some(chunk),
            },
        );
        for (token, running) in all.iter().enumerate() {
            simd.set(&mut out[token * stride..], 0, running.sum);
        }
    })
}
