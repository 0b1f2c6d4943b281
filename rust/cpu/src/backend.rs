//! The CPU as a [`Backend`].

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use cuca_graph::{
    Backend, Draw, Error, Graph, Limits, Op, PAGE, Piecewise, Pool as PagePool, Result, Rows,
    Sampled, Span, Step, Token,
};

use crate::level::{Kind, Level};
use crate::memory::Parts;
use crate::ops::{Run, Runner};
use crate::pool::Pool;
use crate::simd::plain::Plain;
use crate::values::Values;

pub struct Cpu {
    graph: Graph,
    limits: Limits,
    runner: Box<dyn Run>,
    values: Values,
    pool: Rc<RefCell<Pool>>,
    /// The rows of the smallest embedding table.
    vocabulary: usize,
    /// The latest step, its tokens' ids, and the counts of those and of its output rows.
    step: Step,
    tokens: Vec<u32>,
    counts: (usize, usize),
    /// The latest draws, and their tokens, which outlive collection.
    sampled: Vec<Sampled>,
    drawn: Vec<u32>,
}

/// Kernels trust the engine no further than this: what it breaks is an error, not a stray write.
fn require(holds: bool, what: &str) -> Result<()> {
    holds.then_some(()).ok_or_else(|| Error::Internal(format!("the CPU backend was given {what}")))
}

impl Cpu {
    /// Reads no weight: they stay where the graph has them.
    pub fn new(graph: Graph, limits: Limits, threads: usize) -> Result<Self> {
        Self::with_level(graph, limits, threads, Level::chosen()?)
    }

    pub fn with_level(graph: Graph, limits: Limits, threads: usize, level: Level) -> Result<Self> {
        if !(1..=4096).contains(&threads) {
            return Err(Error::Config(format!("threads must be from 1 to 4096, not {threads}")));
        }
        let runner = match level.0 {
            Kind::Plain => Runner::boxed(Plain, &graph, &limits),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx2(simd) => Runner::boxed(simd, &graph, &limits),
            #[cfg(target_arch = "x86_64")]
            Kind::Avx512(simd) => Runner::boxed(simd, &graph, &limits),
            #[cfg(target_arch = "aarch64")]
            Kind::Neon(simd) => Runner::boxed(simd, &graph, &limits),
        }?;
        let tables = graph.nodes.iter().filter_map(|node| match node.op {
            Op::Embed { table } => Some(graph.weights[table].rows),
            _ => None,
        });
        Ok(Self {
            vocabulary: tables.min().unwrap_or(usize::MAX),
            values: Values::new(&graph, &limits)?,
            pool: Pool::shared(threads)?,
            graph,
            limits,
            runner,
            step: Step::default(),
            tokens: vec![],
            counts: (0, 0),
            sampled: vec![],
            drawn: vec![],
        })
    }

    fn count(&self, value: usize) -> usize {
        match self.graph.values[value].rows {
            Rows::Tokens => self.counts.0,
            Rows::Outputs => self.counts.1,
        }
    }

    fn pages(&self, pool: PagePool) -> usize {
        match pool {
            PagePool::Full => self.limits.pages,
            PagePool::Windowed => self.limits.windowed_pages,
        }
    }

    fn check(&self, span: &Span) -> Result<()> {
        require(span.output_rows <= span.len, "a span that picks more rows than it has")?;
        for pool in [PagePool::Full, PagePool::Windowed] {
            if self.graph.caches.iter().any(|cache| cache.pool() == pool) {
                let table = span.table(pool).get(..(span.position + span.len).div_ceil(PAGE));
                let valid =
                    |table: &[u32]| table.iter().all(|&page| (page as usize) < self.pages(pool));
                require(table.is_some_and(valid), "a page table that is short or out of range")?;
            }
        }
        let slot = span.slots.to.max(span.slots.from.unwrap_or(0)) as usize;
        require(
            self.graph.recurrences.is_empty() || slot < self.limits.slots,
            "a slot out of range",
        )
    }

    fn token(&self, token: Token) -> Result<u32> {
        let id = match token {
            Token::Id(id) => id,
            Token::Sampled(draw) => {
                require((draw as usize) < self.drawn.len(), "a token that was never drawn")?;
                self.drawn[draw as usize]
            }
        };
        if id as usize >= self.vocabulary {
            let size = self.vocabulary;
            return Err(Error::Config(format!("token {id} is outside the vocabulary of {size}")));
        }
        Ok(id)
    }
}

impl Piecewise for Cpu {
    fn begin(&mut self, step: &Step) -> Result<()> {
        step.spans.iter().try_for_each(|span| self.check(span))?;
        let counts = (step.count(Rows::Tokens), step.count(Rows::Outputs));
        require(counts.0 == step.tokens.len(), "spans that do not add up to the tokens")?;
        require(
            counts.0 <= self.limits.tokens && counts.1 <= self.limits.output_rows,
            "too large a step",
        )?;
        self.tokens = step.tokens.iter().map(|&token| self.token(token)).collect::<Result<_>>()?;
        self.counts = counts;
        self.step.clone_from(step);
        Ok(())
    }

    fn put(&mut self, value: usize, rows: &[f32]) -> Result<()> {
        let width = self.graph.values[value].width;
        require(rows.len() == self.count(value) * width, "an input of the wrong size")?;
        let (mut buffer, stride) = self.values.take(value);
        for (to, from) in buffer.chunks_mut(stride).zip(rows.chunks(width)) {
            to[..width].copy_from_slice(from);
        }
        self.values.put_back(value, buffer);
        Ok(())
    }

    fn run(&mut self, nodes: Range<usize>) -> Result<()> {
        let pool = &mut self.pool.borrow_mut();
        self.runner.forward(&self.graph, nodes, &self.step, &self.tokens, &mut self.values, pool)
    }

    fn get(&self, value: usize) -> Vec<f32> {
        let table = self.values.table(self.graph.whole(value));
        (0..self.count(value)).map(|row| table.row(row)).collect::<Vec<_>>().concat()
    }
}

impl Backend for Cpu {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        require(inputs.len() == self.graph.inputs.len(), "the wrong number of inputs")?;
        self.begin(step)?;
        for (number, rows) in inputs.iter().enumerate() {
            self.put(self.graph.inputs[number], rows)?;
        }
        self.run(0..self.graph.nodes.len())
    }

    fn read(&mut self, output: usize) -> Result<Vec<f32>> {
        require(output < self.graph.outputs.len(), "an output out of range")?;
        Ok(self.get(self.graph.outputs[output]))
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        let value = self.graph.outputs.first().copied();
        require(
            value.is_some_and(|value| draws.len() <= self.count(value)),
            "more draws than rows",
        )?;
        let logits = self.values.table(self.graph.whole(self.graph.outputs[0]));
        self.sampled = vec![Sampled::default(); draws.len()];
        let results = Parts::new(&mut self.sampled, 1);
        self.pool.borrow_mut().each(draws.len(), |row, _| {
            // SAFETY: a task has its own row.
            let result = unsafe { results.part(row, 0..1) };
            result[0] = draws[row].run(logits.row(row));
        });
        // A step queued on a failed draw is thrown away, so any token will do.
        self.drawn = self.sampled.iter().map(|sampled| sampled.token.unwrap_or(0)).collect();
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        Ok(std::mem::take(&mut self.sampled))
    }

    fn copy_page(&mut self, pool: PagePool, from: u32, to: u32) -> Result<()> {
        if self.graph.caches.iter().any(|cache| cache.pool() == pool) {
            require((from.max(to) as usize) < self.pages(pool), "a page out of range")?;
            self.runner.copy_page(pool, from as usize, to as usize);
        }
        Ok(())
    }
}
