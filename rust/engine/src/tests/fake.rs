//! A backend whose logits depend on every cell of state that a real one would read, and which
//! asserts the contract of `Backend`.

use std::cell::Cell;
use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cuca_graph::{
    Backend, Draw, Error, Guess, Kept, Limits, Loan, PAGE, Pool, Result, Sampled, Span, Step, Token,
};

use super::draws::{Draws, READS};
use crate::{Layout, Model, Vocabulary};

pub const WIDTH: usize = 16;
/// The width of a hidden state.
pub const HIDDEN: usize = 9;
pub const ADAPTERS: usize = 2;
pub const SLOW_CONTEXT: usize = 1000;
pub const TIMED_CONTEXT: usize = 1001;
pub const END: u32 = 0;
/// As input, these make the logits NaN, `forward` fail, and `forward` panic.
pub const POISON: u32 = 16;
pub const FAULT: u32 = 17;
pub const PANIC: u32 = 18;

thread_local! {
    /// On this thread: the deferred spans that were kept only in part.
    pub static CUT_SHORT: Cell<usize> = const { Cell::new(0) };
}

/// Token 1 is `a`, token 2 is `b`, and so on.
pub struct Letters;

impl Vocabulary for Letters {
    fn size(&self) -> usize {
        WIDTH
    }

    fn bytes(&self, token: u32) -> &[u8] {
        &b"$abcdefghijklmno"[token as usize..][..1]
    }

    fn is_marker(&self, token: u32) -> bool {
        token == END
    }
}

pub fn mix(a: u64, b: u64) -> u64 {
    let x = (a ^ b.wrapping_add(0x9e37_79b9_7f4a_7c15)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    x ^ x >> 29
}

/// The last token mostly decides the next, so that drafts are often right.
pub fn logits(token: u32, state: u64) -> Vec<f32> {
    let logit = |next: u64| {
        let favoured = next == 1 + mix(token.into(), 0) % (WIDTH as u64 - 1);
        let bonus = if next == u64::from(END) { -3.0 } else { 2.5 * f32::from(favoured) };
        bonus + (mix(state, next) % 3000) as f32 / 1000.0
    };
    (0..WIDTH as u64).map(|next| if token == POISON { f32::NAN } else { logit(next) }).collect()
}

/// All that decides a sequence's cells besides its tokens.
pub fn variant(adapter: usize, long_rope: bool) -> usize {
    2 * adapter + usize::from(long_rope)
}

/// A cell holds a hash of its whole prefix and of the variant, and its own token in the low byte.
pub fn next_cell(cell: u64, token: u32, variant: usize) -> u64 {
    mix(cell + variant as u64, token.into()) << 8 | u64::from(token)
}

/// The byte that stands for a row in its cell. A token at its own rotary position is itself.
/// `company` is the sum of the rows that it sees both ways, and `given` its embedding's first value.
pub fn symbol(
    token: u32,
    given: Option<f32>,
    company: f32,
    position: usize,
    rotary: [u32; 3],
) -> u32 {
    if given.is_none() && rotary == [position as u32; 3] {
        return token;
    }
    let content = given.map_or(token, |value| (100.0 + value + company) as u32);
    32 + (rotary.into_iter().fold(content.into(), |sum, axis| mix(sum, axis.into())) % 200) as u32
}

/// A cell as bytes, and the number of tokens that made it.
pub fn hidden(cell: u64, len: usize) -> impl Iterator<Item = f32> {
    cell.to_le_bytes().map(f32::from).into_iter().chain([len as f32])
}

/// The logits after `tokens`, computed without pages.
pub fn reference(tokens: &[u32], variant: usize) -> Vec<f32> {
    logits(
        tokens[tokens.len() - 1],
        tokens.iter().fold(0, |cell, &token| next_cell(cell, token, variant)),
    )
}

pub struct Fake {
    layout: Layout,
    limits: Limits,
    ahead: bool,
    pools: [Vec<u64>; 2],
    slots: Vec<u64>,
    /// The latest step's deferred spans, by their first output row: the slot to write, and each row's cell.
    journal: HashMap<usize, (u32, Vec<u64>)>,
    rows: Vec<Vec<f32>>,
    /// The latest step's hidden states: of every token, and of the output rows.
    hidden: [Vec<f32>; 2],
    draws: Draws,
    /// Tokens that have been through `forward`.
    work: Arc<AtomicUsize>,
}

pub fn model(layout: Layout, limits: Limits, ahead: bool, work: &Arc<AtomicUsize>) -> Model {
    let fake = Fake {
        layout,
        limits,
        ahead,
        pools: [limits.pages, limits.windowed_pages].map(|pages| vec![1; pages * PAGE]),
        slots: vec![1; limits.slots],
        journal: HashMap::new(),
        rows: vec![],
        hidden: Default::default(),
        draws: Draws::new(limits.output_rows),
        work: work.clone(),
    };
    let layout = Layout { outputs: [Some((0, WIDTH)), None], media_width: 2, ..layout };
    let masks = (0..=ADAPTERS).map(|adapter| vec![adapter as f32]).collect();
    Model {
        backend: Box::new(fake),
        layout,
        limits,
        vocabulary: PANIC as usize + 1,
        masks,
        stages: None,
        restarts: false,
    }
}

pub fn place(span: &Span, pool: usize, position: usize) -> usize {
    let table = span.table([Pool::Full, Pool::Windowed][pool]);
    table[position / PAGE] as usize * PAGE + position % PAGE
}

impl Fake {
    /// Each pool in use, with the first position that `span` reads in it.
    fn visible(&self, span: &Span) -> Vec<(usize, usize)> {
        let windowed = self.layout.window.map(|size| (1, (span.position + 1).saturating_sub(size)));
        self.layout.paged.then_some((0, 0)).into_iter().chain(windowed).collect()
    }

    /// The cell before the span, on which the pools and `known` must agree.
    fn history(&self, span: &Span, variant: usize, known: Option<u64>) -> u64 {
        let mut found = Vec::from_iter(known);
        for (pool, first) in self.visible(span) {
            let cells = (first..span.position).map(|at| self.pools[pool][place(span, pool, at)]);
            let cells: Vec<_> = (first == 0).then_some(0).into_iter().chain(cells).collect();
            let follows =
                |pair: &[u64]| pair[1] == next_cell(pair[0], pair[1] as u32 & 255, variant);
            assert!(cells.windows(2).all(follows), "pool {pool} is corrupt before {span:?}");
            found.extend(cells.last());
        }
        assert!(found.iter().all(|&cell| cell == found[0]), "states differ before {span:?}");
        found.first().copied().unwrap_or(0)
    }
}

impl Backend for Fake {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        assert!(self.accepts_guesses() || step.spans.iter().all(|span| span.follows.is_empty()));
        let laid_out = step;
        let (limits, step) = (self.limits, &self.draws.resolve(step));
        assert!((1..=limits.tokens).contains(&laid_out.tokens.len()));
        assert!(
            step.spans.len() <= limits.sequences
                && step.output_rows().count() <= limits.output_rows
        );
        assert_eq!(step.tokens.len(), step.spans.iter().map(|span| span.len).sum::<usize>());
        self.work.fetch_add(step.tokens.len(), Ordering::Relaxed);
        let slot = |span: &Span| span.slots.from.map_or(0, |slot| self.slots[slot as usize]);
        assert!(inputs.iter().all(|masks| masks.len() == step.tokens.len()));
        let mut masks = inputs.iter().flatten().map(|&mask| mask as usize);
        let start = |span: &Span| {
            let own: Vec<_> = masks.by_ref().take(span.len).collect();
            let adapter = own.first().copied().unwrap_or(0);
            assert!(own.iter().all(|&mask| mask == adapter));
            let variant = variant(adapter, span.long_rope);
            (self.history(span, variant, self.layout.recurrent.then(|| slot(span))), variant)
        };
        let starts: Vec<_> = step.spans.iter().map(start).collect();
        let (mut tokens, mut written) = (step.tokens.iter(), HashSet::new());
        self.rows.clear();
        self.journal.clear();
        for (span, row, before) in step.deferred_spans() {
            assert!(self.accepts_guesses() && self.layout.recurrent);
            assert!(span.len > 1 && span.output_rows == span.len && span.slots.from.is_some());
            assert!(before + span.len <= limits.deferred_rows());
            self.journal.insert(row, (span.slots.to, vec![]));
        }
        self.hidden = Default::default();
        for (span, &(start, variant)) in step.spans.iter().zip(&starts) {
            let (end, mut cell) = (span.position + span.len, start);
            let first_row = self.rows.len();
            assert!(span.len > 0 && span.output_rows <= span.len && end <= limits.context);
            assert!(
                span.long_rope || !self.layout.is_long(end),
                "{span:?} is past the short factors"
            );
            assert!(span.position == 0 || !self.layout.whole_sequences);
            let own: Vec<_> = tokens.by_ref().take(span.len).collect();
            let given = |token: &Token| match *token {
                Token::Given(row) => Some(step.embeddings.row(row)[0]),
                _ => None,
            };
            let seen = own.iter().filter(|_| span.both_ways);
            let company = seen.map(|token| given(token).expect("only media sees both ways")).sum();
            for (position, token) in (span.position..end).zip(own) {
                let id = match *token {
                    Token::Given(_) => 0,
                    Token::Id(FAULT) => return Err(Error::Device("the device was lost".into())),
                    Token::Id(PANIC) => panic!("a kernel is broken"),
                    Token::Id(id) => id,
                    Token::Sampled(_) => unreachable!("it is resolved"),
                };
                let token = symbol(id, given(token), company, position, span.rotary_at(position));
                cell = next_cell(cell, token, variant);
                for (pool, _) in self.visible(span) {
                    assert!(written.insert((pool, place(span, pool, position))));
                    self.pools[pool][place(span, pool, position)] = cell;
                }
                if span.deferred {
                    self.journal.get_mut(&first_row).unwrap().1.push(cell);
                }
                let output_rows = position >= end - span.output_rows;
                self.rows.extend(output_rows.then(|| logits(token, cell)));
                for rows in &mut self.hidden[..=usize::from(output_rows)] {
                    rows.extend(hidden(cell, position + 1));
                }
            }
            if self.layout.recurrent {
                let to = span.slots.to;
                let readers = step.spans.iter().filter(|other| other.slots.from == Some(to));
                assert_eq!(readers.count(), usize::from(span.slots.from == Some(to)));
                assert!(written.insert((2, to as usize)));
                if !span.deferred {
                    self.slots[to as usize] = cell;
                }
            }
        }
        // A real backend writes the whole step's cells before it reads any.
        for (span, &(start, variant)) in step.spans.iter().zip(&starts) {
            self.history(span, variant, Some(start));
        }
        Ok(())
    }

    fn read(&mut self, output: usize) -> Result<Vec<f32>> {
        READS.set(READS.get() + 1);
        Ok(if output == 0 { self.rows.concat() } else { self.hidden[output - 1].clone() })
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        assert_eq!(draws.len(), self.rows.len());
        self.draws.put(0, draws.iter().zip(&self.rows).map(|(draw, row)| draw.run(row)));
        Ok(())
    }

    fn guess(&mut self, guesses: &[Guess], first: usize) -> Result<()> {
        let draws = self.draws.placed(guesses);
        self.draws.put(first, draws.iter().zip(&self.rows).map(|(draw, row)| draw.run(row)));
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        Ok(self.draws.collect())
    }

    fn lend(&mut self, outputs: &[usize]) -> Result<Option<Loan>> {
        Ok(self.draws.lend(outputs.iter().map(|output| self.hidden[output - 1].clone()).collect()))
    }

    fn borrow(&mut self, loan: Loan, _: usize) -> Result<Option<u32>> {
        assert!(self.ahead);
        Ok(self.draws.borrow(loan))
    }

    /// Only a context of [`SLOW_CONTEXT`] makes it a slow device, which is slower still at depth.
    /// [`TIMED_CONTEXT`] makes it a quick one.
    fn step_tokens(&self, depth: usize) -> Option<usize> {
        let slow = if depth > 256 { 8 } else { 16 };
        let quick = (self.limits.context == TIMED_CONTEXT).then_some(usize::MAX);
        (self.limits.context == SLOW_CONTEXT).then_some(slow).or(quick)
    }

    fn queues_ahead(&self) -> bool {
        self.ahead
    }

    fn accepts_guesses(&self) -> bool {
        self.ahead
    }

    fn keep(&mut self, kept: &[Kept]) -> Result<()> {
        for Kept { row, guesses } in kept {
            let (to, cells) = self.journal.remove(row).unwrap();
            let checks = self.draws.uncollected()[*row..].iter().zip(guesses);
            let right = checks.take_while(|(drawn, guess)| drawn.token == Some(**guess)).count();
            CUT_SHORT.set(CUT_SHORT.get() + usize::from(right + 1 < cells.len()));
            self.slots[to as usize] = cells[right];
        }
        Ok(())
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        let [from, to] = [from, to].map(|page| page as usize * PAGE);
        self.pools[usize::from(pool == Pool::Windowed)].copy_within(from..from + PAGE, to);
        Ok(())
    }
}
