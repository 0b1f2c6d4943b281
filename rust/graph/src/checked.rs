//! The wrapper that every backend is used through. Kernels index by a step's pages, slots and
//! tokens with no bounds of their own, so each call is checked here, once, before it reaches one.

use std::ops::Range;

use crate::check::{Verdict, equal, require};
use crate::*;

/// What a graph and its limits allow. It is worked out at load, so that a check reads the step alone.
struct Bounds {
    limits: Limits,
    /// The pools that its caches are in.
    pools: Vec<Pool>,
    recurrent: bool,
    whole_sequences: bool,
    /// The rows of its smallest embedding table, if it has any.
    vocabulary: Option<usize>,
    given_width: usize,
    inputs: Vec<(String, Value)>,
    outputs: Vec<Value>,
}

/// The numbers that a [`Token::Sampled`] may have.
#[derive(Default)]
struct Draws {
    own: usize,
    lent: Range<usize>,
}

impl Draws {
    /// Whether `first` and so many `more` after it were made.
    fn has(&self, first: u32, more: usize) -> bool {
        let (first, last) = (first as usize, first as usize + more);
        last < self.own || (self.lent.start <= first && last < self.lent.end)
    }
}

pub struct Checked {
    backend: Box<dyn Backend>,
    bounds: Bounds,
    /// Of the latest `forward`.
    tokens: usize,
    output_rows: usize,
    draws: Draws,
    /// As [`Loan::rows`].
    lent: Vec<[usize; 2]>,
    /// The output rows of the latest step's deferred spans, until they are kept.
    deferred: Vec<Range<usize>>,
    /// Whether it has sums, and as yet no group to make them with.
    alone: bool,
}

impl Checked {
    /// `open` makes the backend, of a graph that has passed [`Graph::check`].
    pub fn open(
        graph: Graph,
        limits: Limits,
        open: impl FnOnce(Graph) -> Result<Box<dyn Backend>>,
    ) -> Result<Self> {
        let tables = graph.nodes.iter().filter_map(|node| node.op.needs().table);
        let used = |pool: &Pool| graph.caches.iter().any(|cache| cache.pool() == *pool);
        let value = |port: &Port| graph.values[port.value];
        let bounds = Bounds {
            limits,
            pools: [Pool::Full, Pool::Windowed].into_iter().filter(used).collect(),
            recurrent: !graph.recurrences.is_empty(),
            whole_sequences: graph.whole_sequences(),
            vocabulary: tables.map(|table| graph.weights[table].rows).min(),
            given_width: graph.given_width(),
            inputs: graph.inputs.iter().map(|port| (port.name.clone(), value(port))).collect(),
            outputs: graph.outputs.iter().map(value).collect(),
        };
        let alone = graph.has_sums();
        Ok(Self {
            backend: open(graph)?,
            bounds,
            tokens: 0,
            output_rows: 0,
            draws: Draws::default(),
            lent: vec![],
            deferred: vec![],
            alone,
        })
    }

    /// `given` is the number of the step's embeddings, and their width.
    fn check(&self, step: &Step, given: [usize; 2]) -> Verdict {
        require!(!self.alone, "a part of a split by row cannot run alone");
        self.bounds.step(step, given, &self.draws)?;
        self.bounds.deferred(step, self.backend.accepts_guesses())?;
        self.bounds.followed(step, &self.draws, self.backend.accepts_guesses())
    }

    fn note(&mut self, step: &Step) {
        (self.tokens, self.output_rows) = (step.tokens.len(), step.count(Rows::Outputs));
        self.deferred = step.deferred_spans().map(|(span, row, _)| row..row + span.len).collect();
    }

    /// No span is kept twice.
    fn kept(&mut self, Kept { row, guesses }: &Kept) -> Verdict {
        let found = self.deferred.iter().position(|rows| rows.start == *row);
        let rows = self.deferred.swap_remove(found.ok_or("a kept span was not deferred")?);
        require!(guesses.len() < rows.len(), "a kept span has too many guesses");
        require!(rows.end <= self.draws.own, "a kept span has no draws");
        Ok(())
    }

    /// Gives its width. It may move back by `shift`.
    fn row(&self, row: &Row, shift: usize) -> Verdict<usize> {
        match *row {
            Row::Host(ref floats) => Ok(floats.len()),
            Row::Own { output, row } => {
                let value = self.bounds.output(output)?;
                let rows = if value.rows == Rows::Tokens { self.tokens } else { self.output_rows };
                require!(row < rows, "too few rows to go on from");
                Ok(value.width)
            }
            Row::Lent { output, row } => {
                let &[rows, width] = self.lent.get(output).ok_or("no such rows were lent")?;
                require!(
                    (shift..rows).contains(&row),
                    "row {row} was not lent, or those before it"
                );
                Ok(width)
            }
        }
    }

    fn check_from(&self, step: &Step, inputs: &[Vec<Row>], given: &[Row]) -> Verdict {
        let width = self.bounds.given_width;
        for row in given {
            require!(self.row(row, 0)? >= width, "an embedding has fewer than {width} columns");
        }
        require!(step.embeddings.values.is_empty(), "embeddings are given in two ways");
        self.check(step, [given.len(), width])?;
        equal("the number of inputs", inputs.len(), self.bounds.inputs.len())?;
        for ((_, value), rows) in self.bounds.inputs.iter().zip(inputs) {
            equal("the number of an input's rows", rows.len(), step.count(value.rows))?;
            for (row, (span, _)) in rows.iter().zip(step.places(value.rows)) {
                let width = self.row(row, span.shift(span.follows.len(), value.rows))?;
                equal("the width of an input's row", width, value.width)?;
            }
        }
        Ok(())
    }

    fn check_guesses(&self, guesses: &[Guess], first: usize) -> Verdict {
        let room = self.bounds.limits.output_rows;
        require!(first <= self.draws.own && first + guesses.len() <= room, "no room for guesses");
        let plain = |it: &Guess| it.draw.given.is_none() && it.draw.logprobs.is_none();
        require!(!guesses.is_empty() && guesses.iter().all(plain), "a guess is only a token");
        self.bounds.draws(guesses.iter().map(|guess| &guess.draw), self.output_rows)
    }
}

impl Bounds {
    fn step(&self, step: &Step, given: [usize; 2], draws: &Draws) -> Verdict {
        let limits = &self.limits;
        require!((1..=limits.sequences).contains(&step.spans.len()), "too many spans, or none");
        step.spans.iter().try_for_each(|span| self.span(span))?;
        equal("the number of tokens", step.tokens.len(), step.count(Rows::Tokens))?;
        require!(step.tokens.len() <= limits.tokens, "too many tokens");
        require!(step.count(Rows::Outputs) <= limits.output_rows, "too many output rows");
        require!(given[0] <= limits.tokens, "too many embeddings");
        step.tokens.iter().try_for_each(|&token| self.token(token, given, draws))
    }

    fn inputs(&self, step: &Step, inputs: &[Vec<f32>]) -> Verdict {
        equal("the number of inputs", inputs.len(), self.inputs.len())?;
        for ((name, value), floats) in self.inputs.iter().zip(inputs) {
            let (found, wanted) = (floats.len(), step.count(value.rows) * value.width);
            require!(found == wanted, "the input `{name}` has {found} values, not {wanted}");
        }
        Ok(())
    }

    /// However many guesses are taken back, a span's positions and its draws must exist.
    fn followed(&self, step: &Step, draws: &Draws, accepts_guesses: bool) -> Verdict {
        let mut guesses = 0;
        for span in step.spans.iter().filter(|span| !span.follows.is_empty()) {
            let back = span.follows.len();
            require!(accepts_guesses, "this backend does not accept guesses");
            require!(draws.has(span.check.draw, back), "a span follows guesses that have no draws");
            let before = span.len - span.output_rows.max(1);
            require!(span.check.rows <= before, "a span has too few rows after its guesses");
            for rows in [Rows::Tokens, Rows::Outputs] {
                let own = span.positions(rows);
                let rotary = own.clone().flat_map(|at| span.rotary_at(at)).map(|at| at as usize);
                let stays = rotary.chain(own).all(|at| at >= span.shift(back, rows));
                require!(stays, "a span follows more guesses than it has positions");
            }
            guesses += back;
        }
        require!(guesses <= self.limits.output_rows, "too many guesses");
        Ok(())
    }

    fn deferred(&self, step: &Step, accepts_guesses: bool) -> Verdict {
        for (span, _, before) in step.deferred_spans() {
            require!(accepts_guesses && self.recurrent, "this backend defers no span");
            let checks = span.len > 1 && span.output_rows == span.len && span.slots.from.is_some();
            require!(checks, "a deferred span is not a sequence's next token and its guesses");
            require!(before + span.len <= self.limits.deferred_rows(), "too many deferred rows");
        }
        Ok(())
    }

    fn span(&self, span: &Span) -> Verdict {
        let end = span.position.saturating_add(span.len);
        require!(span.len > 0 && span.output_rows <= span.len, "a span is too short");
        require!(end <= self.limits.context, "a span ends at {end}, past the context");
        require!(
            span.position == 0 || !self.whole_sequences,
            "a span starts at {}, but there is no cache of what came before",
            span.position
        );
        if !span.rotary.is_empty() {
            equal("the number of a span's rotary positions", span.rotary.len(), span.len)?;
        }
        for &pool in &self.pools {
            let table = span.table(pool).get(..end.div_ceil(PAGE));
            let last = table.ok_or("a page table is too short")?.iter().max();
            self.page(pool, last.copied().unwrap_or(0))?;
        }
        let slot = span.slots.to.max(span.slots.from.unwrap_or(0)) as usize;
        require!(!self.recurrent || slot < self.limits.slots, "no slot {slot}");
        Ok(())
    }

    fn page(&self, pool: Pool, page: u32) -> Verdict {
        let pages = self.limits.pages_in(pool);
        require!((page as usize) < pages, "no such page as {page}: the pool has {pages}");
        Ok(())
    }

    fn token(&self, token: Token, [rows, width]: [usize; 2], draws: &Draws) -> Verdict {
        // A later partition of a model sees the tokens, but embeds none.
        let size = self.vocabulary.unwrap_or(usize::MAX);
        match token {
            Token::Id(id) => {
                require!((id as usize) < size, "token {id} is outside the vocabulary of {size}");
            }
            Token::Sampled(draw) => {
                require!(draws.has(draw, 0), "draw {draw} was never made");
                require!(self.outputs[0].width <= size, "a draw may be outside the vocabulary");
            }
            Token::Given(row) => {
                require!((row as usize) < rows, "there is no embedding {row}");
                let takes = self.given_width > 0 || self.vocabulary.is_none();
                require!(takes, "this graph takes no given embeddings");
                let wanted = self.given_width;
                require!(width >= wanted, "its embeddings have {width} columns, not {wanted}");
            }
        }
        Ok(())
    }

    fn draws<'a>(&self, draws: impl ExactSizeIterator<Item = &'a Draw>, rows: usize) -> Verdict {
        require!(draws.len() <= rows, "{} draws, but {rows} output rows", draws.len());
        let width = self.output(0)?.width;
        for draw in draws {
            let last = draw.adjustments.iter().map(|change| change.token as usize).max();
            require!(last.is_none_or(|token| token < width), "a draw adjusts an unknown token");
            let known = draw.given.is_none_or(|token| (token as usize) < width);
            require!(known, "a draw is given an unknown token");
            let covers = draw.mask.as_ref().is_none_or(|mask| 32 * mask.len() >= width);
            require!(covers, "a draw's mask is shorter than the vocabulary");
        }
        Ok(())
    }

    fn borrowed(&self, loan: &Loan, vocabulary: usize) -> Verdict {
        require!(loan.draws <= self.limits.output_rows, "too many lent draws");
        let known = self.vocabulary.is_none_or(|size| vocabulary <= size);
        require!(known, "a lent draw may be outside the vocabulary");
        Ok(())
    }

    fn output(&self, output: usize) -> Verdict<&Value> {
        self.outputs.get(output).ok_or_else(|| format!("the graph has no output {output}"))
    }
}

fn refusal(why: String) -> Error {
    Error::Config(format!("bad step: {why}"))
}

impl Backend for Checked {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        self.check(step, [step.embeddings.rows(), step.embeddings.width]).map_err(refusal)?;
        self.bounds.inputs(step, inputs).map_err(refusal)?;
        self.note(step);
        self.backend.forward(step, inputs)
    }

    fn read(&mut self, output: usize) -> Result<Vec<f32>> {
        self.bounds.output(output).map_err(refusal)?;
        self.backend.read(output)
    }

    fn read_later(&mut self, output: usize) -> Result<Later> {
        self.bounds.output(output).map_err(refusal)?;
        self.backend.read_later(output)
    }

    fn forward_from(&mut self, step: &Step, inputs: &[Vec<Row>], given: &[Row]) -> Result<()> {
        self.check_from(step, inputs, given).map_err(refusal)?;
        self.note(step);
        self.backend.forward_from(step, inputs, given)
    }

    fn wait(&mut self) -> Result<()> {
        self.backend.wait()
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        self.bounds.draws(draws.iter(), self.output_rows).map_err(refusal)?;
        self.draws.own = draws.len();
        self.backend.sample(draws)
    }

    fn guess(&mut self, guesses: &[Guess], first: usize) -> Result<()> {
        self.check_guesses(guesses, first).map_err(refusal)?;
        self.draws.own = first + guesses.len();
        self.backend.guess(guesses, first)
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        self.backend.collect()
    }

    fn lend(&mut self, outputs: &[usize]) -> Result<Option<Loan>> {
        outputs.iter().try_for_each(|&it| self.bounds.output(it).map(drop)).map_err(refusal)?;
        self.backend.lend(outputs)
    }

    fn borrow(&mut self, loan: Loan, vocabulary: usize) -> Result<Option<u32>> {
        self.bounds.borrowed(&loan, vocabulary).map_err(refusal)?;
        let (draws, rows) = (loan.draws, loan.rows.clone());
        let first = self.backend.borrow(loan, vocabulary)?;
        if let Some(first) = first {
            (self.draws.lent, self.lent) = (first as usize..first as usize + draws, rows);
        }
        Ok(first)
    }

    fn queues_ahead(&self) -> bool {
        self.backend.queues_ahead()
    }

    fn accepts_guesses(&self) -> bool {
        self.backend.accepts_guesses()
    }

    fn keep(&mut self, kept: &[Kept]) -> Result<()> {
        kept.iter().try_for_each(|kept| self.kept(kept)).map_err(refusal)?;
        self.backend.keep(kept)
    }

    fn step_tokens(&self, depth: usize) -> Option<usize> {
        self.backend.step_tokens(depth)
    }

    fn expert_uses(&self) -> ExpertUses {
        self.backend.expert_uses()
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        if self.bounds.pools.contains(&pool) {
            self.bounds.page(pool, from.max(to)).map_err(refusal)?;
        }
        self.backend.copy_page(pool, from, to)
    }

    fn join(&mut self, member: Member) -> Result<()> {
        self.backend.join(member).map(|()| self.alone = false)
    }

    fn profile(&mut self) -> Result<Vec<KernelTime>> {
        self.backend.profile()
    }
}
