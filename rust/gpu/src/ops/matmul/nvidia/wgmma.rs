//! A product for many tokens, on Hopper's asynchronous matrix units.
//!
//! A cube makes a tile of 8 to 256 tokens by 64 to 256 rows (`tiles.json`). Four planes, a *warpgroup*,
//! multiply 64 rows by all its tokens, so a wider tile unpacks each weight less often. The copy engine
//! brings the input in stages of one or a few steps, and the last plane to leave a stage refills it. A plane
//! unpacks one part of a step while the part before is multiplied. Weights come through a `ring`, or where
//! there is no room for one, a step ahead in registers.
//!
//! With up to 32 tokens the time goes to issuing instructions, so each one in the loop counts.

use cubecl::prelude::*;

use super::epilogue::{share_tokens, write_out};
use super::{begin, end_lead, load_rows, ring, unpack_part};
use crate::ops::common::Quad;
use crate::ops::common::math::Join;
use crate::ops::common::ptx::{read_named, register_list, shared_address};
use crate::ops::common::rows::Sink;
use crate::ops::matmul::batch::{Batch, Part, cube_within, own_steps};
use crate::ops::matmul::tiled::Lead;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Spec {
    pub tokens: usize,
    pub groups: usize,
    /// At most as many as there are planes.
    pub stages: usize,
    /// Steps in a stage.
    pub depth: usize,
    /// Bytes of shared memory for each plane's weights: the most that it may have, and at the launch what it takes.
    pub ring: usize,
    /// A step is unpacked and multiplied in 1, 2, 4 or 8 parts.
    pub parts: usize,
    pub gate: Option<Join>,
}

impl Spec {
    pub fn units(&self) -> usize {
        128 * self.groups
    }

    pub fn rows(&self) -> usize {
        64 * self.groups
    }

    /// Half a step: 64 columns of each token.
    fn half_bytes(&self) -> u32 {
        128 * self.tokens as u32
    }

    fn stages_bytes(&self) -> u32 {
        (2 * self.stages * self.depth) as u32 * self.half_bytes()
    }

    /// Shared memory has the stages, their barriers, and from this byte on the rings.
    fn rings_at(&self) -> usize {
        self.stages_bytes() as usize + 128
    }

    /// The products of a part of a step, on the registers that [`wgmma`] declares.
    fn products(&self, part: usize) -> String {
        let (sums, each) = (register_list("sum", 0..self.tokens / 2), 8 / self.parts);
        let product = |own: usize| {
            let (slice, word) = ((part * each + own) as u32, 4 * part * each + 2 * own);
            let quads = (slice / 4 * self.half_bytes() + slice % 4 * 32) / 16;
            // The high word says: 1024 bytes from 8 tokens to the next, swizzled by 128 bytes.
            format!(
                "add.u32 low, base, {quads}; mov.b64 tile, {{low, 0x40000040}}; \
                 wgmma.mma_async.sync.aligned.m64n{}k16.f32.f16.f16 {{{}}}, \
                 {{weight{word}, weight{}, weight{}, weight{}}}, tile, 1, 1, 1, 0;\n",
                self.tokens,
                sums,
                word + 2 * each,
                word + 1,
                word + 2 * each + 1,
            )
        };
        (0..each).map(product).collect()
    }
}

/// The address of the barrier of the stage that holds `step`. Its counter follows it.
#[cube]
fn barrier_of(stages: u32, step: usize, #[comptime] spec: Spec) -> u32 {
    stages + comptime![spec.stages_bytes()] + 16 * (step / spec.depth % spec.stages) as u32
}

/// The address of a step's columns.
#[cube]
fn columns_of(stages: u32, step: usize, #[comptime] spec: Spec) -> u32 {
    stages + (step % comptime![spec.stages * spec.depth]) as u32 * comptime![2 * spec.half_bytes()]
}

/// Starts the copy of the stage that begins with `step`, of the `steps` from `first` on.
#[cube]
fn refill(
    batch: &Batch,
    stages: u32,
    first: usize,
    step: usize,
    steps: usize,
    #[comptime] spec: Spec,
) {
    let (barrier, half_bytes) = (barrier_of(stages, step, spec), comptime![spec.half_bytes()]);
    let halves = if comptime![spec.depth > 1] {
        2 * min(steps - step, spec.depth)
    } else {
        2usize.runtime()
    };
    gpu_asm!(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [{}], {};",
        in(_) barrier, in(_) halves as u32 * half_bytes,
    );
    for half in 0..halves {
        let place = (2 * (first + step) + half) * batch.places + CUBE_POS_X as usize * spec.tokens;
        gpu_asm!(
            "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [{}], [{}], {half_bytes}, [{}];",
            in(_) columns_of(stages, step, spec) + half as u32 * half_bytes,
            mem_in(_) batch.halves[8 * place..].as_ptr(), in(_) barrier, options(explicit_mem),
        );
    }
}

#[cube]
fn set_weights(words: &Array<u32>, #[comptime] first: usize, #[comptime] count: usize) {
    #[unroll]
    for i in 0..count {
        let index = comptime![first + i];
        gpu_asm!("mov.b32 weight{index}, {};", in(_) words[i], options(nomem));
    }
}

/// Waits for the columns of `step`, and points the products at them.
#[cube]
fn await_columns(stages: u32, step: usize, #[comptime] spec: Spec) {
    if step % spec.depth == 0 {
        gpu_asm!(
            "{{ .reg .pred full; WAIT: mbarrier.try_wait.parity.shared::cta.b64 full, [{}], {}; @!full bra WAIT; }}",
            in(_) barrier_of(stages, step, spec),
            in(_) (step / comptime![spec.stages * spec.depth] % 2) as u32,
        );
    }
    gpu_asm!("mov.b32 base, {};", in(_) columns_of(stages, step, spec) / 16 % 0x4000 + 0x10000);
}

/// Counts a plane out of a stage whose products have ended. The last one refills it, from step `later` on.
#[cube]
fn leave_stage(
    batch: &Batch,
    stages: u32,
    first: usize,
    later: usize,
    steps: usize,
    #[comptime] spec: Spec,
) {
    if UNIT_POS % 32 == 0 {
        let others = comptime![4 * spec.groups as u32 - 1];
        let left: u32;
        gpu_asm!(
            "atom.shared.inc.u32 {}, [{}+8], {others};",
            out(_) left, in(_) barrier_of(stages, later, spec),
        );
        if left == others {
            refill(batch, stages, first, later, steps, spec);
        }
    }
    sync_plane();
}

/// The grid is [tiles of tokens, tiles of rows, splits].
#[cube(launch_unchecked)]
pub fn wgmma(parts: Sequence<Part>, sink: &mut Sink, #[comptime] spec: Spec) {
    // Named registers, since an asynchronous instruction must find its operands where they were.
    let count = comptime![spec.tokens / 2];
    gpu_asm!(
        ".reg .f32 sum<{count}>; .reg .b32 weight<32>, base, low; .reg .b64 tile;",
        options(nomem)
    );
    let mut memory = Shared::<[Quad]>::new_slice(comptime![
        (spec.rings_at() + 4 * spec.groups * spec.ring) / 16 + 64
    ]);
    let stages = (shared_address::<Quad>(&mut memory) + 1023) / 1024 * 1024;
    #[unroll]
    for i in 0..parts.len() {
        let (cube, own) = cube_within(&parts[i], CUBE_POS_Y as usize, parts.len());
        if own {
            multiply_part(&parts[i], cube, stages, sink, spec);
        }
    }
}

/// One cube's work, with its shared memory at the address `stages`.
#[cube]
fn multiply_part(part: &Part, cube: usize, stages: u32, sink: &mut Sink, #[comptime] spec: Spec) {
    let (matrix, batch) = (&part.matrix, &part.batch);
    let (ring, count) = comptime![(part.ring, spec.tokens / 2)];
    let (unit, expert) = (UNIT_POS as usize, begin(batch, CUBE_POS_X as usize));
    let mut raw = Array::<u32>::new(comptime![2 * matrix.layout.loaded_words()]);
    let (first, end) = own_steps(batch, 4usize, comptime![matrix.layout.passes()]);
    let pair = cube * comptime![4 * spec.groups] + unit / 32;
    // A plane readies each stage and starts its first copy. The fence would wait for any weights.
    if (unit % 32 == 0) & (unit / 32 < spec.stages) {
        gpu_asm!(
            "mbarrier.init.shared::cta.b64 [{at}], 1; st.shared.u32 [{at}+8], 0; fence.proxy.async.shared::cta;",
            at = in(_) barrier_of(stages, unit / 32 * spec.depth, spec),
        );
    }
    sync_plane();
    let slots = stages + (comptime![spec.rings_at()] + unit / 32 * spec.ring) as u32;
    let (steps, feed) = (end - first, ring::feed(batch, expert, pair, slots, ring));
    if comptime![ring.slots == 0] {
        load_rows(matrix, batch, expert, pair, first, &mut raw);
    } else {
        for step in 0..ring.slots {
            if step < steps {
                let slot = ring::slot_of(step, ring);
                ring::fill(matrix, batch, &feed, first + step, slot, ring);
            }
            ring::commit();
        }
    }
    ring::request_strips(matrix, batch, expert, pair, ring);
    end_lead(batch, Lead::Weights);
    let own_stage = unit / 32 * spec.depth;
    if (unit % 32 == 0) & (own_stage < min(steps, comptime![spec.stages * spec.depth])) {
        refill(batch, stages, first, own_stage, steps, spec);
    }
    let tokens = share_tokens(
        batch,
        CUBE_POS_X as usize * spec.tokens,
        spec.tokens,
        comptime![spec.units()],
    );
    let zeros = comptime![(0..count).map(|i| format!("mov.f32 sum{i}, 0.0;")).collect::<String>()];
    gpu_asm!("{zeros}", options(nomem));
    sync_cube();

    // Floats have nothing to unpack, and no registers to spare for a second step.
    let parts = comptime![if matrix.layout.float().is_some() { 1 } else { spec.parts }];
    let spec = comptime![Spec { parts, ..spec }];
    let (words, loaded) = comptime![(16 / parts, 2 * matrix.layout.loaded_words())];
    for step in 0..steps {
        let mut now = Array::<u32>::new(loaded);
        if comptime![ring.slots > 0] {
            let slot = ring::slot_of(step, ring);
            ring::take(&feed, first + step, slot, &mut now, ring);
            if step + ring.slots < steps {
                ring::fill(matrix, batch, &feed, first + step + ring.slots, slot, ring);
            }
            ring::commit();
        } else {
            #[unroll]
            for i in 0..loaded {
                now[i] = raw[i];
            }
        }
        #[unroll]
        for part in 0..parts {
            let from = comptime![part * words];
            let weights = unpack_part(matrix, batch, first + step, &now, from, words);
            set_weights(&weights, comptime![2 * from], comptime![2 * words]);
            if comptime![part == 0] {
                await_columns(stages, step, spec);
            }
            let products = comptime![spec.products(part)];
            gpu_asm!("wgmma.fence.sync.aligned;\n{products}wgmma.commit_group.sync.aligned;");
            // The matrix units now have work, so this is the time to ask for more.
            if comptime![part == 0 && ring.slots == 0] {
                load_rows(matrix, batch, expert, pair, min(first + step + 1, end - 1), &mut raw);
            }
        }
        // With products running past a loop's end, the assembler would wait for each singly.
        gpu_asm!("wgmma.wait_group.sync.aligned 0;");
        let later = step + comptime![(spec.stages - 1) * spec.depth + 1];
        if (later % spec.depth == 0) & (later < steps) {
            leave_stage(batch, stages, first, later, steps, spec);
        }
    }
    let sums = read_named("sum", count);
    write_out(matrix, batch, expert, pair, &sums, &tokens, sink, spec.tokens, spec.gate);
    end_lead(batch, Lead::Whole);
}
