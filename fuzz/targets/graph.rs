//! Checks any description of a graph, and runs on the CPU what passes: kernels trust that check.

#![no_main]

use std::sync::{Arc, LazyLock};

use cuca_cpu::Cpu;
use cuca_graph::*;
use serde::Deserialize;

/// What Python sends, but with lengths in place of the tensors' and the constants' contents.
#[derive(Deserialize)]
struct Description {
    values: Vec<Value>,
    weights: Vec<WeightDescription>,
    constants: Vec<u16>,
    caches: Vec<Cache>,
    recurrences: Vec<usize>,
    nodes: Vec<Node>,
    inputs: Vec<Port>,
    outputs: Vec<Port>,
}

#[derive(Deserialize)]
struct WeightDescription {
    bytes: usize,
    format: String,
    rows: usize,
    cols: usize,
    selection: RowSelection,
    on_host: bool,
}

const LIMITS: Limits = Limits {
    context: 2 * PAGE,
    tokens: 6,
    output_rows: 3,
    sequences: 2,
    pages: 3,
    windowed_pages: 3,
    slots: 2,
};
/// A valid graph with a larger value or state, in floats, is checked but too slow to run.
const LARGEST: usize = 1 << 12;

static NOISE: LazyLock<Arc<Vec<u8>>> = LazyLock::new(|| {
    Arc::new((0..1u32 << 21).map(|at| (at.wrapping_mul(0x9e37_79b9) >> 24) as u8).collect())
});

fn graph(json: &[u8]) -> Option<Graph> {
    let Description { values, weights, constants, caches, recurrences, nodes, inputs, outputs } =
        serde_json::from_slice(json).ok()?;
    let weight = |WeightDescription { bytes, format, rows, cols, selection, on_host }| {
        let format = Format::by_name(&format)?;
        let bytes = Bytes::new(NOISE.clone(), 0..bytes.min(NOISE.len()));
        let codebook = vec![1; format.codebook_len()].into();
        let (name, scales) = ("w".into(), vec![0.5; rows % 3].into());
        Some(Weight { name, format, rows, cols, bytes, selection, band: None, codebook, scales, on_host })
    };
    let weights = weights.into_iter().map(weight).collect::<Option<_>>()?;
    let constants = constants.into_iter().map(|len| vec![0.5; len.into()]).collect();
    Some(Graph { values, weights, constants, caches, recurrences, nodes, inputs, outputs })
}

/// Sequence 0 has pages 0 and 1, and sequence 1 has page 2.
fn span(sequence: u32, position: usize, len: usize, output_rows: usize) -> Span {
    let (pages, slots) = (vec![2 * sequence, 1], Slots { from: Some(sequence), to: sequence });
    Span {
        position,
        len,
        output_rows,
        windowed_pages: pages.clone(),
        pages,
        slots,
        ..Span::default()
    }
}

fn run(graph: Graph) -> Result<()> {
    let open = |graph| Ok(Box::new(Cpu::new(graph, LIMITS, 1)?) as _);
    let mut cpu = Checked::open(graph.clone(), LIMITS, open)?;
    let [edge, later] = if graph.whole_sequences() { [0, 0] } else { [PAGE - 2, 2] };
    for spans in [vec![span(0, edge, 4, 2), span(1, 0, 2, 0)], vec![span(1, later, 1, 0)]] {
        let tokens = vec![Token::Id(0); spans.iter().map(|span| span.len).sum()];
        let step = Step { tokens, spans, ..Step::default() };
        let floats = |id: ValueId| step.count(graph.values[id].rows) * graph.values[id].width;
        let inputs: Vec<_> =
            graph.inputs.iter().map(|port| vec![0.25; floats(port.value)]).collect();
        cpu.forward(&step, &inputs)?;
        for (output, port) in graph.outputs.iter().enumerate() {
            assert_eq!(cpu.read(output)?.len(), floats(port.value));
        }
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|json: &[u8]| {
    let Some(graph) = graph(json).filter(|graph| graph.check().is_ok()) else { return };
    let widths = graph.values.iter().map(|value| value.width);
    if widths.chain(graph.recurrences.iter().copied()).all(|floats| floats <= LARGEST) {
        run(graph).expect("a graph that passes its check runs");
    }
});

// Changing bytes breaks the JSON, and changing one size breaks the graph. So most mutations change
// one number, or all that are equal to it, or that are its multiples.
libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, most: usize, seed: u32| {
    let mut state = u64::from(seed);
    let mut below = |end: usize| {
        state = state.wrapping_mul(6364136223846793005).wrapping_add(1442695040888963407);
        (state >> 33) as usize % end
    };
    let mut json = serde_json::from_slice(&data[..size]).unwrap_or_default();
    let mut numbers = Vec::new();
    whole_numbers(&mut json, &mut numbers);
    if numbers.is_empty() || below(4) == 0 {
        return libfuzzer_sys::fuzzer_mutate(data, size, most);
    }
    let chosen = below(numbers.len());
    let old = numbers[chosen].as_u64().unwrap_or(0);
    let new = match below(5) {
        0 => old.wrapping_add(1),
        1 => old / 2,
        2 => (1u64 << below(64)).wrapping_sub(below(2) as u64),
        3 => numbers[below(numbers.len())].as_u64().unwrap_or(0),
        _ => below(40) as u64,
    };
    let reach = below(3);
    for (index, number) in numbers.into_iter().enumerate() {
        let own = number.as_u64().unwrap_or(0);
        if index == chosen || (reach > 0 && own == old) {
            *number = new.into();
        } else if reach > 1 && own.checked_rem(old) == Some(0) {
            *number = (own / old).wrapping_mul(new).into();
        }
    }
    let text = json.to_string();
    let size = text.len().min(most);
    data[..size].copy_from_slice(&text.as_bytes()[..size]);
    size
});

fn whole_numbers<'a>(json: &'a mut serde_json::Value, found: &mut Vec<&'a mut serde_json::Value>) {
    use serde_json::Value::{Array, Object};
    match json {
        Array(items) => items.iter_mut().for_each(|item| whole_numbers(item, found)),
        Object(members) => members.values_mut().for_each(|item| whole_numbers(item, found)),
        _ if json.is_u64() => found.push(json),
        _ => {}
    }
}
