//! Which shapes of step have a captured graph, and which steps are padded to them.

use cuca_graph::Limits;

use super::resident::Resident;
use super::table::StepShape;
use crate::ops::attention::cascades;
use crate::weights::offload::Placement;

/// Tokens in steps whose rows are all outputs: decoding, and the checking of drafts.
const FEW: [usize; 6] = [1, 2, 4, 8, 16, 32];
const MOST_FEW: usize = FEW[FEW.len() - 1];
/// Contexts up to which attention is launched differently for those.
const DEPTHS: [usize; 3] = [128, 256, SHALLOW];
const SHALLOW: usize = 512;

// The rest are only for a model that takes more sequences than that, since each lengthens a load.

const MANY: [usize; 6] = [48, 64, 96, 128, 192, 256];
/// Tokens in steps that check several drafts, and the most rows in a span of those.
const CHECKING: [usize; 4] = [16, 32, 64, 128];
const CHECKED_SPAN: usize = 8;
/// Tokens and spans in steps that have chunks of prompts too. A longer or deeper one hides its launches.
const MIXED: [usize; 4] = [128, 256, 384, 512];
const MIXED_SPANS: [usize; 3] = [64, 128, 256];

impl StepShape {
    /// Whether `step` should run padded to this shape.
    pub fn holds(&self, step: &Self) -> bool {
        let fits = step.tokens <= self.tokens
            && step.output_rows <= self.output_rows
            && step.spans <= self.spans
            && step.longest <= self.longest
            && step.depth <= self.depth;
        // A longer prompt that is alone is quicker with launches that are sized for it.
        let shared = step.spans > 1 || self.tokens <= MOST_FEW;
        let mixed = shared && step.output_rows > 0 && 2 * step.tokens > self.tokens;
        fits && if self.outputs_all() { step.outputs_all() } else { mixed }
    }
}

/// The `sizes` that anything up to `most` is padded to.
fn needed(sizes: &[usize], most: usize) -> impl Iterator<Item = usize> {
    sizes.iter().copied().take(1 + sizes.partition_point(|&size| size < most))
}

fn all_outputs(tokens: usize, longest: usize, depth: usize) -> StepShape {
    StepShape { tokens, output_rows: tokens, spans: tokens, longest, depth, cascade: false }
}

fn for_a_few(limits: &Limits) -> Vec<StepShape> {
    let mut shapes = vec![];
    for tokens in FEW {
        let depths = DEPTHS.into_iter().skip(if tokens == 1 { 0 } else { 2 });
        for depth in depths.filter(|&depth| depth < limits.context).chain([limits.context]) {
            let decodes = tokens / 2 < limits.sequences;
            shapes.extend(decodes.then(|| all_outputs(tokens, 1, depth)));
            shapes.extend((tokens > 1).then(|| all_outputs(tokens, tokens, depth)));
        }
    }
    shapes
}

/// Steps that also catch up on a few tokens: a draft model's, or a recurrent one's after a wrong guess.
fn for_catching_up(depth: usize) -> Vec<StepShape> {
    let shape = |tokens| StepShape { tokens, ..all_outputs(tokens * 3 / 4, tokens, depth) };
    FEW[1..].iter().copied().map(shape).collect()
}

fn for_many(limits: &Limits, depth: usize) -> Vec<StepShape> {
    let depths = Some(SHALLOW).filter(|&shallow| shallow < depth).into_iter().chain([depth]);
    let decoding = needed(&MANY, limits.sequences)
        .flat_map(|tokens| depths.clone().map(move |depth| all_outputs(tokens, 1, depth)));
    let checking = CHECKING.map(|tokens| all_outputs(tokens, CHECKED_SPAN, depth));
    let mixed = needed(&MIXED_SPANS, limits.sequences).flat_map(|spans| {
        let sizes = MIXED.into_iter().filter(move |&tokens| tokens > spans && tokens <= 4 * spans);
        sizes.map(move |tokens| StepShape {
            tokens,
            ..all_outputs(spans, tokens, depth.min(SHALLOW))
        })
    });
    decoding.chain(checking).chain(mixed).collect()
}

/// With the one to prefer first.
pub fn captured_shapes(model: &Resident) -> Vec<StepShape> {
    let (graph, limits, mut shapes) = (&model.graph, &model.limits, for_a_few(&model.limits));
    let resident = model.stretches.iter().all(|stretch| stretch.placement == Placement::Device);
    if resident && !graph.whole_sequences() {
        // Past its dense depth, sparse attention would slow the steps that are not as deep.
        let depth = graph.dense_depth().unwrap_or(usize::MAX).min(limits.context);
        if limits.sequences > MOST_FEW {
            shapes.extend(for_many(limits, depth));
        }
        // A software driver's launches are the least of its time.
        if limits.sequences > MOST_FEW || !model.hardware.software {
            shapes.extend(for_catching_up(depth));
        }
    }
    if cascades(&model.hardware) {
        let sized = shapes.iter().filter(|it| it.tokens > 1 && it.tokens.is_power_of_two());
        let deep = sized.filter(|it| it.longest == 1 && it.depth > SHALLOW);
        let twins: Vec<_> = deep.map(|&shape| StepShape { cascade: true, ..shape }).collect();
        shapes.extend(twins);
        // `decode_mma` has cubes for every span, and each idle one takes a core for a microsecond.
        let checking = FEW[2..].iter().map(|&tokens| StepShape {
            spans: tokens.div_ceil(CHECKED_SPAN),
            ..all_outputs(tokens, tokens, limits.context)
        });
        shapes.extend(checking.filter(|shape| shape.depth > SHALLOW));
    }
    shapes.retain(|shape| shape.tokens <= limits.tokens && shape.output_rows <= limits.output_rows);
    shapes.sort_by_key(|shape| {
        (shape.tokens, shape.longest, !shape.outputs_all(), shape.depth, shape.spans)
    });
    shapes
}
