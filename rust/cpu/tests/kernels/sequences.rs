//! The operations that have state.

use crate::build::{Builder, attention};
use crate::*;

fn attention_of(b: &mut Builder, shape: Cache, group: usize) -> Attention {
    let (q, kv) = (shape.heads * group * shape.head_size, shape.heads * shape.head_size);
    let input = b.input(q + 2 * kv);
    b.graph.caches.push(shape);
    attention(0, [columns(input, 0, q), columns(input, q, kv), columns(input, q + kv, kv)])
}

fn rotate(graph: &Graph, rope: Option<Rope>, position: usize, head: &mut [f64]) {
    let Some(rope) = rope else { return };
    let frequencies = &graph.constants[rope.frequencies];
    for (pair, frequency) in frequencies.iter().enumerate() {
        let (sin, cos) = f64::from(position as f32 * frequency).sin_cos();
        let (a, b) = match rope.pairs {
            Pairs::Adjacent => (2 * pair, 2 * pair + 1),
            Pairs::Halves => (pair, pair + frequencies.len()),
        };
        let turned = [head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos];
        [head[a], head[b]] = turned.map(|x| x * f64::from(rope.magnitude));
    }
}

fn quantize(block: &mut [f64]) {
    let peak = block.iter().fold(0.0, |peak, x| x.abs().max(peak));
    let scale = half::f16::from_f64(peak / 127.0).to_f64();
    block.iter_mut().for_each(|x| *x = (*x * 127.0 / peak).round() * scale);
}

fn attend(graph: &Graph, op: &Attention, rows: &[Vec<f32>]) -> Vec<f64> {
    let (shape, write) = (graph.caches[0], op.write.unwrap());
    let (size, group) = (shape.head_size, op.q.width / write.k.width);
    let heads = |view, norm, rope| -> Vec<Vec<f64>> {
        let rows = rows.iter().enumerate().map(|(position, row)| {
            let mut x = normed(graph, norm, of(view, row));
            x.chunks_mut(size).for_each(|head| rotate(graph, rope, position, head));
            x
        });
        rows.collect()
    };
    let (q, k, v) = (
        heads(op.q, op.q_norm, op.rope),
        heads(write.k, write.k_norm, op.rope),
        heads(write.v, write.v_norm, None),
    );
    let [k, v] = [k, v].map(|mut rows| {
        let heads =
            rows.iter_mut().flat_map(|row| row.chunks_mut(size)).filter(|_| shape.quantized);
        heads.flat_map(|head| head.chunks_mut(32)).for_each(quantize);
        rows
    });
    let mut out = vec![];
    for (position, q) in q.iter().enumerate() {
        let seen = (position + 1).saturating_sub(shape.window.unwrap_or(usize::MAX))..position + 1;
        let stretch = op
            .position_scale
            .map_or(1.0, |by| 1.0 + f64::from(by.beta) * ((position / by.period) as f64).ln_1p());
        for (head, q) in q.chunks(size).enumerate() {
            let first = head / group * size;
            let weights = k[seen.clone()].iter().map(|k| {
                let score = dot(q, &k[first..]) * stretch * f64::from(op.scale);
                op.softcap.map(f64::from).map_or(score, |cap| cap * (score / cap).tanh()).exp()
            });
            let weights: Vec<_> = weights.collect();
            let sink = op.sinks.map_or(0.0, |sinks| f64::from(graph.constants[sinks][head]).exp());
            let total = sink + weights.iter().sum::<f64>();
            let mean = |at: usize| {
                weights.iter().zip(&v[seen.clone()]).map(|(w, v)| w * v[at]).sum::<f64>() / total
            };
            out.extend((first..first + size).map(mean));
        }
    }
    out
}

#[test]
fn attention_matches_its_definition() {
    let cases = [
        (1, 7, 80, None, Pairs::Halves),
        (2, 1, 20, Some(70), Pairs::Adjacent),
        (3, 2, 96, Some(5), Pairs::Halves),
    ];
    for ((heads, group, head_size, window, pairs), quantized) in
        cases.into_iter().flat_map(|case| [(case, false), (case, true)])
    {
        let mut b = Builder::new();
        let mut op = attention_of(
            &mut b,
            Cache { heads, head_size, value_size: head_size, window, quantized, latent: false },
            group,
        );
        op.rope = Some(Rope {
            frequencies: b.random_constant(9),
            pairs,
            magnitude: 1.2,
            lead: 0,
            long: None,
            axes: None,
            before_gains: false,
        });
        op.q_norm = b.norm(if heads == 2 { op.q.width } else { head_size });
        if heads != 1 {
            let write = op.write.as_mut().unwrap();
            (write.k_norm, write.v_norm) = (b.norm(head_size), b.norm(head_size));
            (op.softcap, op.sinks) = (Some(2.0), Some(b.random_constant(heads * group)));
            op.position_scale = Some(PositionScale { beta: 0.3, period: 50, lead: 0 });
        }
        b.node(Op::Attention(op.clone()), Epilogue::default(), op.q.width);
        let rows: Vec<_> = (0..210).map(|_| b.floats(b.graph.values[0].width)).collect();
        check("attention", &b.finish(), &rows, &attend(&b.graph, &op, &rows), 1e-3);
    }
}

#[test]
fn pages_are_copied_and_their_old_contents_never_show() {
    [false, true].into_iter().for_each(copy_a_poisoned_page);
}

fn copy_a_poisoned_page(quantized: bool) {
    let mut b = Builder::new();
    let op = attention_of(
        &mut b,
        Cache { heads: 2, head_size: 16, value_size: 16, window: None, quantized, latent: false },
        1,
    );
    b.node(Op::Attention(op), Epilogue::default(), 32);
    let rows: Vec<_> = (0..30).map(|_| b.floats(96)).collect();
    let (level, mut cpu) = (Level::chosen().unwrap(), Cpu::new(b.finish(), LIMITS, 2).unwrap());
    for poison in [1e9, f32::NAN] {
        let poisoned = forward(&mut cpu, vec![span(0, 0, 64)], &vec![vec![poison; 96]; 64]);
        assert!(poisoned.iter().all(|value| value.is_nan()));
    }
    let mut found = forward(&mut cpu, vec![span(0, 0, 20)], &rows);
    cpu.copy_page(Pool::Full, span(0, 0, 0).pages[0], span(1, 0, 0).pages[0]).unwrap();
    found.extend(forward(&mut cpu, vec![span(1, 20, 10)], &rows));
    assert!(found.iter().all(|value| value.is_finite()));
    assert_eq!(found, whole(&b.finish(), level, &rows));
}

#[test]
fn the_convolution_is_causal_and_a_snapshot_stays() {
    let (mut b, width, taps) = (Builder::new(), 300, 4);
    let (x, kernel) = (b.input(width), b.random_constant(width * taps));
    b.graph.recurrences.push((taps - 1) * width);
    b.node(Op::Conv { x, kernel, taps, state: 0, bias: None }, Epilogue::default(), width);
    let (graph, rows) = (b.finish(), (0..20).map(|_| b.floats(width)).collect::<Vec<_>>());
    let value = |at: usize| {
        let (row, column) = (at / width, at % width);
        let term = |back: usize| {
            graph.constants[kernel][(column + 1) * taps - 1 - back] * rows[row - back][column]
        };
        (0..taps.min(row + 1)).map(|back| f64::from(term(back))).sum()
    };
    check("conv", &graph, &rows, &(0..20 * width).map(value).collect::<Vec<_>>(), 1e-6);

    let mut cpu = Cpu::new(graph.clone(), LIMITS, 2).unwrap();
    forward(&mut cpu, vec![span(0, 0, 10)], &rows);
    let branch = Span { slots: Slots { from: Some(0), to: 3 }, ..span(0, 10, 5) };
    assert_eq!(
        forward(&mut cpu, vec![branch], &rows),
        forward(&mut cpu, vec![span(0, 10, 5)], &rows)
    );
}

#[test]
fn the_delta_rule_matches_its_definition() {
    for size in [64, 48, 10] {
        let (mut b, key_heads, heads) = (Builder::new(), 2, 4);
        let width = (2 * key_heads + heads) * size;
        let input = b.input(width + 2 * heads);
        let [qkv, beta, alpha] = [(0, width), (width, heads), (width + heads, heads)]
            .map(|(start, width)| columns(input, start, width));
        let (alpha_bias, decay) =
            (b.random_constant(heads), b.constant(vec![-0.1, -0.5, -1.0, -0.02]));
        b.graph.recurrences.push(heads * size * size);
        let op = Delta {
            qkv,
            beta,
            alpha,
            alpha_bias,
            decay,
            key_heads,
            head_size: size,
            epsilon: 1e-6,
            state: 0,
        };
        b.node(Op::Delta(op), Epilogue::default(), heads * size);
        let (graph, rows) =
            (b.finish(), (0..20).map(|_| b.floats(width + 2 * heads)).collect::<Vec<_>>());

        // [head, value column, key]
        let (mut states, mut expected) = (vec![vec![vec![0.0; size]; size]; heads], vec![]);
        for row in rows.iter().map(|row| widen(row)) {
            for (head, state) in states.iter_mut().enumerate() {
                let [q, k] = [0, key_heads].map(|first| {
                    let x = &row[(first + head % key_heads) * size..][..size];
                    x.iter().map(|value| value / (dot(x, x) + 1e-6).sqrt()).collect::<Vec<_>>()
                });
                let [bias, decay] =
                    [alpha_bias, decay].map(|id| f64::from(graph.constants[id][head]));
                let decay = (decay * (row[alpha.start + head] + bias).exp().ln_1p()).exp();
                for (column, v) in state.iter_mut().zip(&row[(2 * key_heads + head) * size..]) {
                    let change = (v - decay * dot(&k, column)) * sigmoid(row[beta.start + head]);
                    column.iter_mut().zip(&k).for_each(|(s, k)| *s = *s * decay + k * change);
                    expected.push(dot(&q, column) / (size as f64).sqrt());
                }
            }
        }
        check("delta", &graph, &rows, &expected, 1e-5);
    }
}
