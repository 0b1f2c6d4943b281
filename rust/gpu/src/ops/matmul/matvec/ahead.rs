//! Has a `matvec` bring later weights into the L2 cache as it ends, since the memory would be idle
//! between two kernels. Only NVIDIA's cards can.

use cubecl::prelude::*;
use cuca_graph::Op;

use super::{Mode, Spec, knob};
use crate::device::hardware::Level;
use crate::ops::common::Quad;
use crate::ops::common::overlap::{await_previous, overlaps};
use crate::ops::{Pass, buffer};
use crate::weights::Piece;

/// Bytes that one request brings.
const LINE: usize = 64;

/// About what the memory delivers between two kernels. More holds up the end of the first.
const CORE_BYTES: usize = 32 << 10;

/// A launch asks for runs of this many matrices, used or not, so that its kernel is the same.
const RUNS: usize = 2;

/// Lines of a matrix from quad `first` on, `each` for a cube.
#[derive(CubeLaunch, CubeType)]
pub struct Ahead {
    quads: Box<[Quad]>,
    first: usize,
    /// Quads from one expert to the next, if it is the cube's own expert that is wanted.
    expert_quads: usize,
    lines: usize,
    each: usize,
}

#[cube]
pub fn await_only(#[comptime] late: bool) {
    let overlapping = overlaps();
    if comptime![overlapping && late] {
        let era: u32;
        gpu_asm!("griddepcontrol.wait; mov.u32 {}, %%clock_hi;", out(_) era);
        if era == u32::MAX {
            terminate!();
        }
    } else {
        await_previous();
    }
}

#[cube]
pub fn admit(#[comptime] late: bool) {
    let overlapping = overlaps();
    if comptime![overlapping && late] {
        gpu_asm!("griddepcontrol.launch_dependents;", options(nomem));
    }
}

/// Nothing waits for the line to arrive.
#[cube]
pub fn request_line(quads: &[Quad], quad: usize) {
    gpu_asm!("prefetch.global.L2 [{}];", mem_in(_) quads[quad..].as_ptr(), options(explicit_mem));
}

#[cube]
pub fn request(ahead: &Sequence<Ahead>, expert: usize, #[comptime] spec: Spec) {
    #[unroll]
    for i in 0..ahead.len() {
        let run = &ahead[i];
        let unit = UNIT_POS as usize;
        let line = CUBE_POS_X as usize / comptime![spec.choices()] * run.each + unit;
        if comptime![spec.bulk] {
            if (unit == 0) & (line < run.lines) {
                let quad = run.first + expert * run.expert_quads + line * comptime![LINE / 16];
                let bytes = (min(run.each, run.lines - line) * LINE) as u32;
                gpu_asm!(
                    "cp.async.bulk.prefetch.L2.global [{}], {};",
                    mem_in(_) run.quads[quad..].as_ptr(), in(_) u32::reinterpret(bytes),
                    options(explicit_mem),
                );
            }
        } else if (unit < run.each) & (line < run.lines) {
            let first = run.first + expert * run.expert_quads;
            request_line(&run.quads, first + line * comptime![LINE / 16]);
        }
    }
}

/// Bytes of a piece, or with `of_expert` of each chosen expert's matrix in it.
struct Run<'a> {
    piece: &'a Piece,
    start: usize,
    bytes: usize,
    of_expert: bool,
}

impl<'a> Pass<'a> {
    /// What a launch should ask for, whose first job has this spec. The first `cubes` cubes share that.
    pub fn ahead(&self, spec: &Spec, cubes: usize) -> SequenceArg<Ahead> {
        let mut ahead = SequenceArg::new();
        if self.hardware.level < Level::Mma {
            return ahead;
        }
        let (runs, cubes) = match spec.mode {
            Mode::Route(routing) => (self.second_products(routing.used), cubes / routing.used),
            _ => (self.next_products(), cubes),
        };
        for number in 0..RUNS {
            ahead.push(match runs.get(number) {
                Some(&Run { piece, start, bytes, of_expert }) => AheadLaunch::new(
                    buffer(&piece.handle),
                    (4 * piece.layout.table_words() + start) / 16,
                    if of_expert { piece.bytes / 16 } else { 0 },
                    bytes / LINE,
                    (bytes / LINE).div_ceil(cubes).min(if spec.bulk {
                        4096
                    } else {
                        spec.block.units
                    }),
                ),
                None => AheadLaunch::new(self.nothing(), 0, 0, 0, 0),
            });
        }
        ahead
    }

    /// The start of each chosen expert's second matrix.
    fn second_products(&self, used: usize) -> Vec<Run<'a>> {
        let [piece] = &self.model.nodes[self.index].products[1].pieces[..] else { return vec![] };
        let room =
            (knob("DOWN", CORE_BYTES >> 10) << 10) * self.hardware.cores / (used * self.count);
        vec![Run { piece, start: 0, bytes: piece.bytes.min(room), of_expert: true }]
    }

    /// The start of the next products' weights. Which experts a node will read is not known, and a
    /// host node's weights have yet to arrive.
    fn next_products(&self) -> Vec<Run<'a>> {
        let (nodes, mut runs) = (&self.model.nodes, vec![]);
        let budget = (knob("AHEAD", CORE_BYTES >> 10) << 10) * self.hardware.cores;
        let (mut room, mut start) = (budget, 0);
        let later =
            (self.index + 1..nodes.len()).filter(|&index| !nodes[index].products.is_empty());
        for index in later.take(3).take_while(|&index| nodes[index].streamed.is_empty()) {
            match self.model.graph.nodes[index].op {
                Op::Matmul(_) | Op::HeadMatmul(_) => {}
                Op::Experts(_) if knob("FAR", 0) > 0 && room > budget / 2 => {
                    (start, room) = (budget, (knob("FAR", 0) << 10) * self.hardware.cores);
                    continue;
                }
                _ => break,
            }
            let piece = &nodes[index].products[0].pieces[0];
            let bytes = (piece.bytes * piece.experts).saturating_sub(start).min(room);
            runs.push(Run { piece, start, bytes, of_expert: false });
            room -= bytes;
            if start > 0 {
                break;
            }
        }
        runs
    }
}
