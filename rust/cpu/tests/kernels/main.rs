//! Every kernel at every level that this processor has: against the mathematics in f64, and bit for
//! bit against itself in other chunks, batches and thread counts.

mod build;
mod products;
mod sequences;

use cuca_cpu::{Cpu, Level};
use cuca_graph::*;

const PAGES: usize = 8;
const LIMITS: Limits = Limits {
    context: PAGES * PAGE,
    tokens: 600,
    output_rows: 600,
    sequences: 2,
    pages: 2 * PAGES,
    windowed_pages: 2 * PAGES,
    slots: 4,
};

/// Tokens of sequence 0 or 1, whose pages are out of order, all of them output rows.
fn span(sequence: u32, position: usize, len: usize) -> Span {
    let pages: Vec<_> = (0..PAGES as u32).rev().map(|page| 2 * page + sequence).collect();
    let slots = Slots { from: (position > 0).then_some(sequence), to: sequence };
    Span {
        position,
        len,
        output_rows: len,
        windowed_pages: pages.clone(),
        pages,
        slots,
        ..Span::default()
    }
}

/// The output for some spans, each of which takes its positions' rows of the one input, `x`.
fn forward(cpu: &mut Cpu, spans: Vec<Span>, x: &[Vec<f32>]) -> Vec<f32> {
    let rows = spans.iter().flat_map(|span| &x[span.position..][..span.len]);
    let input = rows.flatten().copied().collect();
    let tokens = vec![Token::Id(0); spans.iter().map(|span| span.len).sum()];
    cpu.forward(&Step { tokens, spans, ..Step::default() }, &[input]).unwrap();
    cpu.read(0).unwrap()
}

fn whole(graph: &Graph, level: Level, x: &[Vec<f32>]) -> Vec<f32> {
    let mut cpu = Cpu::with_level(graph.clone(), LIMITS, 1, level).unwrap();
    forward(&mut cpu, vec![span(0, 0, x.len())], x)
}

fn bits(values: &[f32]) -> Vec<u32> {
    values.iter().map(|value| value.to_bits()).collect()
}

/// `tolerance` is relative to the largest expected value.
fn check(name: &str, graph: &Graph, x: &[Vec<f32>], expected: &[f64], tolerance: f64) {
    let largest = expected.iter().fold(0.0, |top, value| value.abs().max(top));
    for level in Level::available() {
        let (found, name) = (whole(graph, level, x), format!("{name} on {}", level.name()));
        assert_eq!(found.len(), expected.len(), "{name}");
        for (at, (&found, expected)) in found.iter().zip(expected).enumerate() {
            let near = (f64::from(found) - expected).abs() <= tolerance * largest;
            assert!(near, "{name}: value {at} is {found}, not {expected}");
        }

        let mut cpu = Cpu::with_level(graph.clone(), LIMITS, 3, level).unwrap();
        let (width, mut position) = (found.len() / x.len(), 0);
        for (round, len) in [1, 3, 2, 9, 1, 53, 3, 1, 70].into_iter().cycle().enumerate() {
            let len = len.min(x.len() - position);
            let mut spans = vec![span(0, position, len)];
            if round % 4 == 1 {
                spans.insert(0, span(1, 0, 5));
            }
            let part = forward(&mut cpu, spans, x);
            let same = bits(&found[position * width..][..len * width]);
            assert!(bits(&part).ends_with(&same), "{name}: {len} tokens at {position} differ");
            position += len;
            if position == x.len() {
                break;
            }
        }
    }
}

fn widen(values: &[f32]) -> Vec<f64> {
    values.iter().map(|&value| value.into()).collect()
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn sigmoid(x: f64) -> f64 {
    1.0 / (1.0 + (-x).exp())
}

fn normed(graph: &Graph, norm: Option<Norm>, x: &[f32]) -> Vec<f64> {
    let (Some(norm), x) = (norm, widen(x)) else { return widen(x) };
    let gain = widen(&graph.constants[norm.gain.unwrap()]);
    let groups = x.chunks(norm.group).flat_map(|x| {
        let root = (dot(x, x) / x.len() as f64 + f64::from(norm.epsilon)).sqrt();
        x.iter().zip(&gain).map(move |(x, gain)| x / root * gain)
    });
    groups.collect()
}

fn columns(view: View, start: usize, width: usize) -> View {
    View { start, width, ..view }
}

fn of(view: View, row: &[f32]) -> &[f32] {
    &row[view.start..][..view.width]
}

#[test]
fn output_rows_are_sampled_and_fed_back() {
    let mut b = build::Builder::new();
    let table = b.weight(build::format("Q5_0"), 288, 288);
    let x = b.node(Op::Embed { table }, Epilogue::default(), 288);
    b.node(Op::Pick { x }, Epilogue::default(), 288);
    let row = |token: usize| {
        let mut row = vec![0.0; 288];
        b.graph.weights[table].dequantize_row(token, &mut row);
        row
    };
    let open = |graph| Ok(Box::new(Cpu::new(graph, LIMITS, 2)?) as _);
    let mut cpu = Checked::open(b.finish(), LIMITS, open).unwrap();
    let step = |tokens: &[Token], output_rows| Step {
        tokens: tokens.to_vec(),
        spans: vec![Span { output_rows, ..span(0, 0, tokens.len()) }],
        ..Step::default()
    };
    cpu.forward(&step(&[Token::Id(3), Token::Id(8)], 0), &[]).unwrap();
    assert!(cpu.read(0).unwrap().is_empty());
    cpu.forward(&step(&[Token::Id(3), Token::Id(8)], 1), &[]).unwrap();
    assert_eq!(cpu.read(0).unwrap(), row(8));

    let mask = Some([1 << 5, 0, 0, 0, 0, 0, 0, 0, 0].into());
    cpu.sample(&[Draw { mask, ..Draw::default() }]).unwrap();
    cpu.forward(&step(&[Token::Sampled(0)], 1), &[]).unwrap();
    assert_eq!(cpu.collect().unwrap()[0].token, Some(5));
    assert_eq!(cpu.read(0).unwrap(), row(5));

    let error = cpu.forward(&step(&[Token::Id(288)], 1), &[]).unwrap_err();
    assert!(error.to_string().contains("token 288"), "{error}");
}

#[test]
fn a_cache_too_large_to_allocate_is_an_error() {
    let mut b = build::Builder::new();
    b.graph.caches.push(Cache {
        heads: 8,
        head_size: 128,
        value_size: 128,
        window: None,
        quantized: false,
        latent: false,
    });
    let result = Cpu::new(b.finish(), Limits { pages: 1 << 44, ..LIMITS }, 1);
    assert!(matches!(result, Err(Error::OutOfMemory { needed, .. }) if needed == 1 << 62));
}
