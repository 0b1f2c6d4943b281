//! Has a product of few tokens bring later weights into the L2 cache, since the memory would be idle between two
//! kernels. Only NVIDIA's cards can.

use cubecl::prelude::*;
use cuca_graph::Op;

use crate::ops::common::Quad;
use crate::ops::{Pass, buffer};
use crate::weights::Piece;

/// Bytes that one request brings.
const LINE: usize = 64;

/// A launch asks for runs of this many matrices, used or not, so that its kernel is the same.
const RUNS: usize = 2;

/// Lines of a matrix from quad `first` on, `each` for a cube.
#[derive(CubeLaunch, CubeType)]
pub struct Ahead {
    quads: Box<[Quad]>,
    first: usize,
    lines: usize,
    each: usize,
}

/// Asks the L2 cache for the line of a quad. Nothing waits for it to arrive.
#[cube]
pub fn request_line(quads: &[Quad], quad: usize) {
    gpu_asm!("prefetch.global.L2 [{}];", mem_in(_) quads[quad..].as_ptr(), options(explicit_mem));
}

#[cube]
pub fn request(ahead: &Sequence<Ahead>) {
    #[unroll]
    for i in 0..ahead.len() {
        let (run, unit) = (&ahead[i], UNIT_POS as usize);
        let line = (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize * run.each + unit;
        if (unit < run.each) & (line < run.lines) {
            request_line(&run.quads, run.first + line * comptime![LINE / 16]);
        }
    }
}

/// As [`request`], where a cube may have more lines than units.
#[cube]
pub fn request_all(ahead: &Sequence<Ahead>) {
    #[unroll]
    for i in 0..ahead.len() {
        let run = &ahead[i];
        let first = (CUBE_POS_Y * CUBE_COUNT_X + CUBE_POS_X) as usize * run.each;
        let end = min(first + run.each, run.lines);
        for line in range_stepped(first + UNIT_POS as usize, end, CUBE_DIM as usize) {
            request_line(&run.quads, run.first + line * comptime![LINE / 16]);
        }
    }
}

struct Run<'a> {
    piece: &'a Piece,
    start: usize,
    bytes: usize,
}

impl<'a> Pass<'a> {
    /// So many bytes for each core, shared among so many cubes.
    pub fn ahead_by(&self, core_bytes: usize, cubes: usize) -> SequenceArg<Ahead> {
        let mut ahead = SequenceArg::new();
        let runs = self.next_weights(core_bytes * self.hardware.cores);
        for number in 0..RUNS {
            ahead.push(match runs.get(number) {
                Some(&Run { piece, start, bytes }) => AheadLaunch::new(
                    buffer(&piece.handle),
                    (4 * piece.layout.table_words() + start) / 16,
                    bytes / LINE,
                    (bytes / LINE).div_ceil(cubes),
                ),
                None => AheadLaunch::new(self.nothing(), 0, 0, 0),
            });
        }
        ahead
    }

    /// The first `budget` bytes of the next products. A host node's weights have yet to arrive.
    fn next_weights(&self, budget: usize) -> Vec<Run<'a>> {
        let (nodes, mut runs, mut room) = (&self.model.nodes, vec![], budget);
        let later =
            (self.index + 1..nodes.len()).filter(|&index| !nodes[index].products.is_empty());
        let mut later = later.take_while(|&index| nodes[index].streamed.is_empty()).map(|index| {
            let piece = &nodes[index].products[0].pieces[0];
            (&self.model.graph.nodes[index].op, piece, piece.bytes * piece.experts)
        });
        while let Some((op, piece, bytes)) = later.next().filter(|_| runs.len() < RUNS) {
            if let Op::Matmul(_) | Op::HeadMatmul(_) = op {
                runs.push(Run { piece, start: 0, bytes: bytes.min(room) });
                room -= bytes.min(room);
                continue;
            }
            // A batch reads nearly all experts.
            if let Op::Experts(op) = op
                && self.count * op.used >= 2 * op.logits.width
            {
                runs.extend((room == budget).then(|| Run {
                    piece,
                    start: 0,
                    bytes: bytes.min(room),
                }));
                break;
            }
            // Else which will be read is not known. While they are chosen there is time for the
            // product after them, past what their own last kernel asks for.
            if let (Op::Experts(_), Some((Op::Matmul(_), piece, bytes))) = (op, later.next())
                && room > budget / 2
                && bytes >= 2 * budget
            {
                runs.push(Run { piece, start: budget, bytes: budget });
            }
            break;
        }
        runs
    }
}
