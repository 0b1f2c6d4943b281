//! Products with weights.

use cuca_graph::format::{Codes, Encoding, FORMATS, Quantized, Scale};

use crate::build::{Builder, format, matmul};
use crate::*;

fn times(weight: &Weight, rows: std::ops::Range<usize>, x: &[f64]) -> Vec<f64> {
    let mut row = vec![0.0; weight.cols];
    rows.map(|index| {
        weight.dequantize_row(index, &mut row);
        dot(&widen(&row), x)
    })
    .collect()
}

/// Tokens that every level unpacks weights for, in tiles of each size.
const MANY: usize = 28;

/// The level `amx` gives the activations of these one scale for each block, and not for each chunk.
const BY_BLOCKS: [&str; 3] = ["Q4_K", "Q5_K", "Q6_K"];

/// Rows that rounding to 8 bits in runs of `run` leaves as they are, some far above the range of f16.
fn exact_rows(b: &mut Builder, count: usize, width: usize, run: usize) -> Vec<Vec<f32>> {
    let value = |(at, x): (usize, f32)| {
        let code = if at % 32 == 7 { 127f32.copysign(x) } else { (x * 127.0).round() };
        code * (1024 << (at / run % 3)) as f32
    };
    (0..count).map(|_| b.floats(width).into_iter().enumerate().map(value).collect()).collect()
}

fn product(format: &'static Format, rows: usize, cols: usize) -> Builder {
    let mut b = Builder::new();
    let (x, weight) = (b.input(cols), b.weight(format, rows, cols));
    b.node(Op::Matmul(matmul(x, &[weight])), Epilogue::default(), rows);
    b
}

fn check_product(b: &mut Builder, tokens: usize) {
    let weight = b.graph.weights[0].clone();
    let by_blocks =
        Level::available()[0].name() == "amx" && BY_BLOCKS.contains(&weight.format.name);
    let x = exact_rows(b, tokens, weight.cols, if by_blocks { 256 } else { 32 });
    let expected: Vec<_> =
        x.iter().flat_map(|x| times(&weight, 0..weight.rows, &widen(x))).collect();
    check(&weight.name, &b.finish(), &x, &expected, 1e-5);
}

#[test]
fn every_format_matches_the_reference_reader() {
    for format in FORMATS {
        check_product(&mut product(format, 53, 1059usize.next_multiple_of(format.block)), MANY);
    }
    check_product(&mut product(format("F16"), 1, 72), MANY);
    check_product(&mut product(format("BF16"), 150, 5), MANY);
    check_product(&mut product(format("Q4_0"), 150, 32), 300);
}

#[test]
fn selected_rows_are_read_in_place_or_copied() {
    for (start, run, stride) in [(1, 1, 2), (5, 5, 10), (24, 24, 48), (72, 48, 48)] {
        let mut b = product(format("Q8_0"), 120, 96);
        b.graph.weights[0].selection = RowSelection { start, run, stride };
        (b.graph.weights[0].rows, b.graph.values[1].width) = (48, 48);
        check_product(&mut b, MANY);
    }
}

/// The same layout under a name that has no tuned reader.
fn renamed(format: &Format) -> &'static Format {
    let Encoding::Quantized(Quantized { codes: Codes::Direct(field, integer), scale, offset }) =
        &format.encoding
    else {
        panic!("{} has no direct codes", format.name);
    };
    let copy = |scale: &Scale| Scale { ..*scale };
    let parts = Quantized {
        codes: Codes::Direct(*field, *integer),
        scale: copy(scale),
        offset: offset.as_ref().map(copy),
    };
    Box::leak(Box::new(Format { name: "renamed", encoding: Encoding::Quantized(parts), ..*format }))
}

#[test]
fn tuned_readers_give_the_bits_of_the_generic_one() {
    for name in ["Q4_K", "Q5_K", "Q6_K"] {
        let mut b = product(format(name), 40, 768);
        let (tuned, mut generic) = (b.finish(), b.finish());
        generic.weights[0].format = renamed(format(name));
        let levels = Level::available().into_iter().filter(|level| level.name() != "amx");
        for (level, tokens) in levels.flat_map(|level| [(level, 1), (level, 7), (level, MANY)]) {
            let x: Vec<_> = (0..tokens).map(|_| b.floats(768)).collect();
            assert_eq!(
                bits(&whole(&tuned, level, &x)),
                bits(&whole(&generic, level, &x)),
                "{name}"
            );
        }
    }
}

#[test]
fn levels_that_only_speed_up_tiles_keep_the_bits() {
    let named = |name| Level::available().into_iter().find(|level| level.name() == name);
    let twins = [("amx", "avx512"), ("avxvnni", "avx2"), ("i8mm", "neon")];
    for (faster, base) in twins.into_iter().filter_map(|(a, b)| named(a).zip(named(b))) {
        let differs = |name| faster.name() == "amx" && BY_BLOCKS.contains(&name);
        for format in FORMATS.iter().filter(|format| !differs(format.name)) {
            let mut b = product(format, 21, 2304);
            let x: Vec<_> = (0..=MANY).map(|_| b.floats(2304)).collect();
            let [found, expected] = [faster, base].map(|level| whole(&b.finish(), level, &x));
            assert_eq!(bits(&found), bits(&expected), "{}", format.name);
        }
    }
}

#[test]
fn the_largest_codes_do_not_saturate() {
    for name in ["Q4_0", "Q5_0", "Q8_0", "Q2_K", "Q4_K", "Q5_K", "Q6_K"] {
        for byte in [0xff, 0x80, 0x7f] {
            let (format, mut b) = (format(name), product(format(name), 1, 256));
            let mut block = vec![byte; format.bytes];
            let Encoding::Quantized(parts) = &format.encoding else { unreachable!() };
            for scale in parts.offset.iter().chain([&parts.scale]) {
                block[(scale.block.pieces[0].at)(0) / 8 + 1] = 0x20;
            }
            let bytes = std::sync::Arc::new(block.repeat(256 / format.block));
            b.graph.weights[0].bytes = Bytes::new(bytes, 0..format.row_bytes(256));
            let x: Vec<_> =
                [1.0, -1.0].repeat(MANY / 2).into_iter().map(|x| vec![x; 256]).collect();
            let expected: Vec<_> =
                x.iter().flat_map(|x| times(&b.graph.weights[0], 0..1, &widen(x))).collect();
            check(name, &b.finish(), &x, &expected, 1e-5);
        }
    }
}

#[test]
fn rounding_keeps_what_is_not_finite() {
    let mut b = product(format("Q4_K"), 20, 256);
    for (level, bad) in
        Level::available().into_iter().flat_map(|level| [(level, f32::NAN), (level, f32::INFINITY)])
    {
        let mut x = [b.floats(256), b.floats(256), vec![0.0; 256]];
        x[0][77] = bad;
        let found = whole(&b.finish(), level, &x);
        assert!(found.iter().enumerate().all(|(at, value)| value.is_finite() == (at >= 20)));
    }
}

#[test]
fn a_fused_product_mixes_formats() {
    let mut b = Builder::new();
    let input = b.input(256 + 44);
    let (x, other) = (columns(input, 1, 256), columns(input, 256, 44));
    let weights = [b.weight(format("Q6_K"), 44, 256), b.weight(format("F16"), 44, 256)];
    let (norm, bias) = (b.norm(256), b.random_constant(88));
    let gate = Some(Gate::ClampedSilu { alpha: 1.7, limit: 0.9 });
    let epilogue = Epilogue {
        activation: Some(Activation::Softcap(2.0)),
        factor: Some(Factor { x: other, activation: Some(Activation::Sigmoid) }),
        scale: 3.0,
        residual: Some(other),
        total_scale: 0.5,
    };
    b.node(
        Op::Matmul(Matmul { norm, bias: Some(bias), gate, ..matmul(x, &weights) }),
        epilogue,
        44,
    );
    let (graph, rows) = (b.finish(), (0..20).map(|_| b.floats(300)).collect::<Vec<_>>());
    let (bias, mut expected) = (widen(&graph.constants[bias]), vec![]);
    for row in &rows {
        let [g, u] =
            weights.map(|id| times(&graph.weights[id], 0..44, &normed(&graph, norm, of(x, row))));
        for (at, other) in widen(of(other, row)).into_iter().enumerate() {
            let (g, u) = ((g[at] + bias[at]).min(0.9), (u[at] + bias[44 + at]).clamp(-0.9, 0.9));
            let y = g * sigmoid(1.7 * g) * (u + 1.0);
            expected.push((2.0 * (y / 2.0).tanh() * sigmoid(other) * 3.0 + other) * 0.5);
        }
    }
    check("a fused product", &graph, &rows, &expected, 3e-2);
}

#[test]
fn experts_are_routed_and_summed() {
    for (name, renormalise, tolerance) in [("F32", false, 1e-5), ("MXFP4", true, 3e-2)] {
        let (mut b, experts, width, hidden) = (Builder::new(), 7, 96, 160);
        let input = b.input(width + experts);
        let (x, logits) = (columns(input, 0, width), columns(input, width, experts));
        let [gate, up, down] =
            [(hidden, width), (hidden, width), (width, hidden)].map(|(rows, cols)| Projection {
                weight: b.weight(format(name), experts * rows, cols),
                bias: Some(b.random_constant(experts * rows)),
            });
        let (norm, scales) = (b.norm(width), b.random_constant(experts));
        let op = Experts {
            x,
            norm,
            logits,
            used: 3,
            routed: false,
            renormalise,
            selection_bias: None,
            scales: Some(scales),
            gate: Some(gate),
            up,
            down,
            join: Gate::Silu,
        };
        b.node(Op::Experts(op), Epilogue::default(), width);
        let (graph, mut rows) =
            (b.finish(), (0..20).map(|_| b.floats(width + experts)).collect::<Vec<_>>());
        rows[4][width..].fill(0.5);

        let project = |by: Projection, expert: usize, rows: usize, x: &[f64]| -> Vec<f64> {
            let y = times(&graph.weights[by.weight], expert * rows..(expert + 1) * rows, x);
            y.iter()
                .zip(widen(&graph.constants[by.bias.unwrap()][expert * rows..]))
                .map(|(y, bias)| y + bias)
                .collect()
        };
        let mut expected = vec![0.0; rows.len() * width];
        for (row, out) in rows.iter().zip(expected.chunks_mut(width)) {
            let (x, logits) = (normed(&graph, norm, of(x, row)), widen(of(logits, row)));
            let mut order: Vec<_> = (0..experts).collect();
            order.sort_by(|&a, &b| logits[b].total_cmp(&logits[a]));
            let total: f64 = order[..if renormalise { 3 } else { experts }]
                .iter()
                .map(|&e| logits[e].exp())
                .sum();
            for &expert in &order[..3] {
                let [g, u] = [gate, up].map(|by| project(by, expert, hidden, &x));
                let joined: Vec<_> = g.iter().zip(u).map(|(&g, u)| g * sigmoid(g) * u).collect();
                let share =
                    logits[expert].exp() / total * f64::from(graph.constants[scales][expert]);
                out.iter_mut()
                    .zip(project(down, expert, width, &joined))
                    .for_each(|(out, y)| *out += share * y);
            }
        }
        check(name, &graph, &rows, &expected, tolerance);

        rows[0][width + 1] = -f32::NAN;
        assert!(
            whole(&graph, Level::available()[0], &rows[..1]).iter().all(|value| value.is_nan())
        );
    }
}
