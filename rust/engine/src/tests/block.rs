//! A block proposer that knows the fake model, and so is right whenever its pages hold the whole text.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use cuca_graph::{
    Backend, Draw, Embeddings, Guess, Limits, Loan, PAGE, Pool, Result, Row, Sampled, Span, Step,
    Token,
};

use super::draws::Draws;
use super::{Drafts, LAYOUTS, ROOMY, Random, Rig, fake, generation};
use crate::Block;

const MASK: u32 = 99;
const SIZE: usize = 4;

struct Oracle {
    limits: Limits,
    ahead: bool,
    /// The full pool and the windowed one.
    pools: [Vec<u64>; 2],
    /// For each block: the cell before it, its first token, the variant, and its masks.
    blocks: Vec<(u64, u32, usize, usize)>,
    draws: Draws,
    steps: Arc<AtomicUsize>,
}

pub fn oracle(limits: Limits, ahead: bool, steps: &Arc<AtomicUsize>) -> Block {
    let pools = [(); 2].map(|()| vec![1; limits.pages * PAGE]);
    let (draws, steps) = (Draws::new(limits.output_rows), steps.clone());
    let oracle = Oracle { limits, ahead, pools, blocks: vec![], draws, steps };
    Block::new(Box::new(oracle), 1, MASK, SIZE)
}

impl Oracle {
    /// The cell before `position`, or a wrong one if any before it is missing from a pool.
    fn history(&self, span: &Span, position: usize, variant: usize) -> u64 {
        (0..position).fold(0, |before, at| {
            let [cell, twin] = [0, 1].map(|pool| self.pools[pool][fake::place(span, pool, at)]);
            let follows =
                cell == twin && cell == fake::next_cell(before, cell as u32 & 255, variant);
            if follows { cell } else { 1 }
        })
    }

    fn drawn(&self, draws: &[Draw]) -> Vec<Sampled> {
        let (mut draws, mut drawn) = (draws.iter(), vec![]);
        for &(mut cell, mut token, variant, masks) in &self.blocks {
            for draw in draws.by_ref().take(masks) {
                cell = fake::next_cell(cell, token, variant);
                let sampled = draw.run(&fake::logits(token, cell));
                token = sampled.token.unwrap_or(0);
                drawn.push(sampled);
            }
        }
        drawn
    }
}

impl Backend for Oracle {
    fn forward(&mut self, step: &Step, _: &[Vec<f32>]) -> Result<()> {
        assert!(step.tokens.len().max(step.embeddings.rows()) <= self.limits.tokens);
        assert!(step.output_rows().count() <= self.limits.output_rows);
        assert!(step.spans.len() <= self.limits.sequences);
        self.steps.fetch_add(1, Ordering::Relaxed);
        self.blocks.clear();
        let step = self.draws.resolve(step);
        let mut tokens = step.tokens.iter();
        for span in &step.spans {
            assert!(span.output_rows < SIZE && span.position + span.len <= self.limits.context);
            assert_eq!((span.both_ways, span.deferred), (span.output_rows > 0, false));
            for (position, &token) in (span.position..).zip(tokens.by_ref().take(span.len)) {
                let mut cell = 1;
                if let Token::Given(row) = token {
                    let row = step.embeddings.row(row);
                    assert_eq!(row[8] as usize, position + 1);
                    cell = u64::from_le_bytes(std::array::from_fn(|byte| row[byte] as u8));
                } else if let Token::Id(first @ ..MASK) = token {
                    let variant = fake::variant(0, span.long_rope);
                    let before = self.history(span, position, variant);
                    self.blocks.push((before, first, variant, span.output_rows));
                }
                (0..2).for_each(|pool| self.pools[pool][fake::place(span, pool, position)] = cell);
            }
        }
        Ok(())
    }

    fn forward_from(&mut self, step: &Step, _: &[Vec<Row>], given: &[Row]) -> Result<()> {
        let values = given.iter().flat_map(|row| self.draws.row(row, 0, &[])).copied().collect();
        let embeddings = Embeddings { width: fake::HIDDEN, values };
        self.forward(&Step { embeddings, ..step.clone() }, &[])
    }

    fn read(&mut self, _: usize) -> Result<Vec<f32>> {
        unreachable!("only its draws are read")
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        self.draws.put(0, self.drawn(draws));
        Ok(())
    }

    fn guess(&mut self, guesses: &[Guess], first: usize) -> Result<()> {
        self.draws.put(first, self.drawn(&self.draws.placed(guesses)));
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        Ok(self.draws.collect())
    }

    fn lend(&mut self, _: &[usize]) -> Result<Option<Loan>> {
        Ok(self.draws.lend(vec![]))
    }

    fn borrow(&mut self, loan: Loan, _: usize) -> Result<Option<u32>> {
        Ok(self.draws.borrow(loan))
    }

    fn accepts_guesses(&self) -> bool {
        self.ahead
    }

    fn copy_page(&mut self, pool: Pool, from: u32, to: u32) -> Result<()> {
        let [from, to] = [from, to].map(|page| page as usize * PAGE);
        self.pools[usize::from(pool == Pool::Windowed)].copy_within(from..from + PAGE, to);
        Ok(())
    }
}

#[test]
fn a_block_proposer_that_is_not_asked_runs_seldom() {
    let mut rig = Rig::new(super::PLAIN, ROOMY, true, Drafts::Block(0));
    rig.run(&Random(1).tokens(10), generation(200, 0.8, 1));
    assert!((1..=200 / 32).contains(&rig.drafter_work.load(Ordering::Relaxed)));
}

#[test]
fn a_block_proposer_has_the_whole_text_in_its_pages() {
    for layout in LAYOUTS.into_iter().filter(|layout| layout.paged) {
        let mut rig = Rig::new(layout, ROOMY, true, Drafts::Block(5));
        let prompt = Random(1).tokens(150);
        for (seed, len) in [(1, 100), (2, 150), (3, 150), (4, 128)] {
            rig.run(&prompt[..len], generation(60, 0.8, seed));
        }
        let stats = rig.stats();
        assert!(stats.drafted > 0 && stats.accepted == stats.drafted, "{stats:?}");
    }
}
