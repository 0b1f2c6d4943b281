//! The reader of every quantized format: it follows a [`Plan`], on a whole panel at once.

use cuca_graph::format::CHUNK;

use super::PANELS;
use super::integer::Chunk;
use super::panel::Panel;
use super::plan::{CodePlan, Items, LOADS, Plan, Plane, ScalePlan, SignRule, Term};
use crate::simd::{Simd, vectorized};

/// 1 in each byte.
pub const ONES: u32 = 0x0101_0101;

/// Moves each of the four lowest bits to the bottom of its own byte.
#[inline(always)]
pub fn spread<S: Simd>(simd: S, bits: S::Ints) -> S::Ints {
    ((bits & simd.ints(15)) * simd.ints(0x0020_4081)) & simd.ints(ONES)
}

/// The loads of one block.
struct Words<S: Simd> {
    simd: S,
    words: [S::Ints; 4 * LOADS],
}

impl<S: Simd> Words<S> {
    #[inline(always)]
    fn term(&self, term: Term, word: usize) -> S::Ints {
        (self.words[term.word + word] >> term.right & self.simd.ints(term.mask)) << term.left
    }

    #[inline(always)]
    fn item(&self, items: &Items, index: usize) -> S::Ints {
        let mut item = self.term(items.terms[index * items.each], 0);
        for piece in 1..items.each {
            item = item | self.term(items.terms[index * items.each + piece], 0);
        }
        item
    }

    /// 16 codes.
    #[inline(always)]
    fn planes(&self, planes: &[Plane]) -> [S::Ints; 4] {
        let mut quads = [self.simd.ints(0); 4];
        for &plane in planes {
            match plane {
                Plane::Bytes(term) => {
                    for (index, quad) in quads.iter_mut().enumerate() {
                        *quad = *quad | self.term(term, index);
                    }
                }
                Plane::Bits(term) => {
                    for (index, quad) in quads.iter_mut().enumerate() {
                        let bits = self.words[term.word] >> (term.right + 4 * index as u32);
                        *quad = *quad | spread(self.simd, bits) << term.left;
                    }
                }
            }
        }
        quads
    }

    /// Gives codes `8 * eighth..` their signs. Whole words can be added, since no byte of the
    /// result overflows.
    #[inline(always)]
    fn sign(&self, signs: &Items, rule: SignRule, eighth: usize, quads: &mut [S::Ints; 2]) {
        let simd = self.simd;
        match rule {
            SignRule::Flip { parity, zero } => {
                let mut bits = self.item(signs, eighth);
                if parity {
                    let odd = bits ^ bits << 4;
                    let odd = odd ^ odd << 2;
                    bits = bits | ((odd ^ odd << 1) & simd.ints(0x80));
                }
                for quad in quads {
                    let ones = spread(simd, bits);
                    let negated = *quad & ((ones << 8) - ones);
                    *quad = simd.ints(zero * ONES) + *quad - (negated << 1);
                    bits = bits >> 4;
                }
            }
            SignRule::Nudge { shift } => {
                let down = self.item(signs, (8 * eighth) >> shift) * simd.ints(2 * ONES);
                *quads = [quads[0] - down, quads[1] - down];
            }
        }
    }

    #[inline(always)]
    fn codes(&self, plan: &CodePlan, chunk: usize, flip: S::Ints, out: &mut [S::Ints; 8]) {
        let simd = self.simd;
        match plan {
            CodePlan::Direct { planes, each, table } => {
                for (half, out) in out.as_chunks_mut::<4>().0.iter_mut().enumerate() {
                    let mut quads = self.planes(&planes[(2 * chunk + half) * each..][..*each]);
                    if let Some(table) = table {
                        for quad in &mut quads {
                            *quad = simd.lookup(table, *quad);
                        }
                    }
                    *out = [quads[0] ^ flip, quads[1] ^ flip, quads[2] ^ flip, quads[3] ^ flip];
                }
            }
            CodePlan::Grid { index, table, quads, signs, rule } => {
                for (eighth, out) in (4 * chunk..).zip(out.as_chunks_mut::<2>().0) {
                    let [first, second] = if *quads == 2 {
                        let first = self.item(index, eighth) << 1;
                        [first, first | simd.ints(1)]
                    } else {
                        [self.item(index, 2 * eighth), self.item(index, 2 * eighth + 1)]
                    };
                    // SAFETY: the plan's table has an entry for every value of an index's bits.
                    let mut quads =
                        unsafe { [simd.gather(table, first), simd.gather(table, second)] };
                    self.sign(signs, *rule, eighth, &mut quads);
                    *out = [quads[0] ^ flip, quads[1] ^ flip];
                }
            }
        }
    }

    #[inline(always)]
    fn block_scale(&self, plan: &ScalePlan) -> S::Floats {
        let (simd, item) = (self.simd, self.item(&plan.block, 0));
        if !plan.power_of_two {
            return simd.halves(item)[0] * simd.floats(plan.factor);
        }
        // In two factors, since neither end of the range is a normal f32.
        let (half, rest) = ((item >> 1) + simd.ints(64), item - (item >> 1) + simd.ints(63));
        simd.reinterpret(half << 23) * simd.floats(plan.factor) * simd.reinterpret(rest << 23)
    }

    #[inline(always)]
    fn group_scale(&self, plan: &ScalePlan, whole: S::Floats, group: usize) -> S::Floats {
        let (simd, Some((items, [flip, times, plus]))) = (self.simd, &plan.groups) else {
            return whole;
        };
        let item = simd.convert(self.item(items, group) ^ simd.ints(*flip as u32));
        whole * simd.mul_add(item, simd.floats(*times as f32), simd.floats(*plus as f32))
    }
}

/// Fills panel `lane` of each chunk.
pub fn unpack<S: Simd>(plan: &Plan, panel: Panel<S>, out: &mut [[Chunk<S>; PANELS]], lane: usize) {
    let (simd, groups) = (panel.simd, CHUNK / plan.rounding.group);
    let share = plan.bytes.div_ceil(plan.chunks);
    vectorized!(simd, {
        let flip = simd.ints(u32::from(plan.flip) * ONES);
        let mut words = Words { simd, words: [flip; 4 * LOADS] };
        for (number, out) in out.chunks_exact_mut(plan.chunks).enumerate() {
            let block = panel.block(number, plan.bytes);
            for (load, &at) in words.words.as_chunks_mut().0.iter_mut().zip(&plan.loads) {
                *load = block.words(at);
            }
            let scale = words.block_scale(&plan.scale);
            let offset = match &plan.offset {
                Some(plan) => words.block_scale(plan),
                None => scale,
            };
            for (chunk, out) in out.iter_mut().enumerate() {
                let out = &mut out[lane];
                block.prefetch(chunk, share);
                words.codes(&plan.codes, chunk, flip, &mut out.quads);
                for group in 0..groups {
                    out.scales[group] =
                        words.group_scale(&plan.scale, scale, chunk * groups + group);
                    if let Some(plan) = &plan.offset {
                        out.offsets[group] =
                            words.group_scale(plan, offset, chunk * groups + group);
                    }
                }
            }
        }
    })
}
