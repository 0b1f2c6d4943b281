//! Times the kernels on seeded weights, and prints the best of several runs.
//!
//! `speed THREADS CASE...`, where a case is a format, `attention`, `attention-q8_0` or `memory`.

#[allow(dead_code)]
#[path = "../tests/kernels/build.rs"]
mod build;

use std::sync::Arc;
use std::time::UNIX_EPOCH;

use build::{Builder, attention, format, matmul};
use cuca_cpu::{Cpu, simd_level};
use cuca_graph::*;

/// Far more than any cache holds.
const STREAMED: usize = 256 << 20;
const ROWS: usize = 2048;
const COLS: usize = 2048;
const PROMPT: usize = 512;

/// In seconds. One thread on Linux goes by its own CPU time, which other programs do not disturb.
fn now(threads: usize) -> f64 {
    #[cfg(all(target_os = "linux", target_pointer_width = "64"))]
    if threads == 1 {
        const THREAD_CPU_TIME: i32 = 3;
        unsafe extern "C" {
            safe fn clock_gettime(clock: i32, time: &mut [i64; 2]) -> i32;
        }
        let mut time = [0; 2];
        assert_eq!(clock_gettime(THREAD_CPU_TIME, &mut time), 0);
        return time[0] as f64 + time[1] as f64 / 1e9;
    }
    UNIX_EPOCH.elapsed().unwrap().as_secs_f64()
}

fn fastest(threads: usize, mut work: impl FnMut(usize)) -> f64 {
    let times = (0..16).map(|run| {
        let start = now(threads);
        work(run);
        now(threads) - start
    });
    times.fold(f64::INFINITY, f64::min)
}

/// Times one sequence's step on each of the graphs in turn. Short runs get past a busy machine.
fn time(b: &mut Builder, graphs: Vec<Graph>, threads: usize, position: usize, len: usize) -> f64 {
    let context = position + len;
    let pages = context.div_ceil(PAGE);
    let limits = Limits {
        context,
        tokens: PROMPT,
        output_rows: 1,
        sequences: 1,
        pages,
        windowed_pages: 0,
        slots: 0,
    };
    let step = |position, len| Step {
        tokens: vec![Token::Id(0); len],
        spans: vec![Span { position, len, pages: (0..pages as u32).collect(), ..Span::default() }],
        ..Step::default()
    };
    let width = graphs[0].values[0].width;
    let mut cpus: Vec<_> =
        graphs.into_iter().map(|graph| Cpu::new(graph, limits, threads).unwrap()).collect();
    let (earlier, input) = ([b.floats(PAGE * width)], [b.floats(len * width)]);
    for cpu in &mut cpus {
        (0..position).step_by(PAGE).for_each(|at| cpu.forward(&step(at, PAGE), &earlier).unwrap());
    }
    let count = cpus.len();
    fastest(threads, |run| cpus[run % count].forward(&step(position, len), &input).unwrap())
}

fn products(name: &str, threads: usize) {
    let (mut b, format) = (Builder::new(), format(name));
    let (x, size) = (b.input(COLS), ROWS * format.row_bytes(COLS));
    b.weight(format, ROWS, COLS);
    let weight = b.graph.weights[0].clone();
    let copies = Arc::new(weight.bytes.repeat(STREAMED / size));
    // Graph `part` multiplies by `count` weights, which are distinct if `apart`.
    let graph = |b: &mut Builder, part: usize, count: usize, apart: bool| {
        (b.graph.weights, b.graph.nodes) = (vec![], vec![]);
        for index in 0..count {
            let start = if apart { (part * count + index) * size } else { 0 };
            b.graph.weights.push(Weight {
                bytes: Bytes::new(copies.clone(), start..start + size),
                ..weight.clone()
            });
            b.node(Op::Matmul(matmul(x, &[index])), Epilogue::default(), ROWS);
        }
        b.finish()
    };
    print!("{name:8}");
    let count = (STREAMED / size / 16).max(1);
    for (label, len, count, apart) in [
        ("GB/s cached", 1, count, false),
        ("GB/s", 1, count, true),
        ("GB/s at 4 tokens", 4, count, true),
        ("GMAC/s", PROMPT, 1, true),
    ] {
        let graphs = (0..if len == PROMPT { 2 } else { 16 })
            .map(|part| graph(&mut b, part, count, apart))
            .collect();
        let work = count * if len == PROMPT { PROMPT * ROWS * COLS } else { size };
        print!("{:7.1} {label}", work as f64 / time(&mut b, graphs, threads, 0, len) / 1e9);
    }
    println!();
}

fn attend(threads: usize, quantized: bool) {
    for (heads, group, head_size) in [(8, 4, 64), (8, 4, 128), (1, 8, 256)] {
        let (mut b, q, kv) = (Builder::new(), heads * group * head_size, heads * head_size);
        let x = b.input(q + 2 * kv);
        let views =
            [(0, q), (q, kv), (q + kv, kv)].map(|(start, width)| View { start, width, ..x });
        b.graph.caches.push(Cache {
            heads,
            head_size,
            value_size: head_size,
            window: None,
            quantized,
            latent: false,
        });
        b.node(Op::Attention(attention(0, views)), Epilogue::default(), q);
        print!("{heads} x {group} heads of {head_size}:");
        for (position, len) in [(0, PROMPT), (64, 1), (1024, 1)] {
            let (graphs, work) = (vec![b.finish()], len * (2 * position + len) * q);
            let seconds = time(&mut b, graphs, threads, position, len);
            print!(
                "  {len} at {position}: {:.0} us, {:.1} GMAC/s",
                seconds * 1e6,
                work as f64 / seconds / 1e9
            );
        }
        println!();
    }
}

/// Each thread reads one word of every cache line of its own stretch.
fn memory(threads: usize) {
    let words = vec![1u64; threads * STREAMED / 8];
    let size = STREAMED / 8 / 16;
    let seconds = fastest(0, |run| {
        std::thread::scope(|scope| {
            for part in words[run % 16 * threads * size..].chunks(size).take(threads) {
                scope.spawn(move || std::hint::black_box(part.iter().step_by(8).sum::<u64>()));
            }
        });
    });
    println!("memory  {:7.1} GB/s", (8 * size * threads) as f64 / seconds / 1e9);
}

fn main() {
    let mut arguments = std::env::args().skip(1);
    let threads =
        arguments.next().and_then(|text| text.parse().ok()).expect("usage: speed THREADS CASE...");
    println!("{}, threads: {threads}", simd_level());
    for case in arguments {
        match case.as_str() {
            "attention" => attend(threads, false),
            "attention-q8_0" => attend(threads, true),
            "memory" => memory(threads),
            name => products(name, threads),
        }
    }
}
