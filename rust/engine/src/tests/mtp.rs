//! An MTP proposer that knows the fake model, and so is right whenever it is given the right rows.

use cuca_graph::{
    Backend, Draw, Guess, Limits, Loan, Pool, Result, Row, Rows, Sampled, Step, Token, Value,
};

use super::draws::Draws;
use super::{Drafts, LAYOUTS, ROOMY, Random, Rig, fake, generation};
use crate::{Layout, Mtp};

const WIDTH: usize = fake::HIDDEN;

struct Oracle {
    ahead: bool,
    /// Of its first input. With output rows it is as Gemma's assistant, and has a second input.
    rows: Rows,
    shifted: bool,
    logits: Vec<Vec<f32>>,
    hidden: Vec<f32>,
    draws: Draws,
}

/// Of the kind that each sort of model really has: an MTP block, EAGLE-3, or an assistant. Gives the
/// rows of its first input, and whether it is shifted.
fn kind(layout: Layout) -> (Rows, bool) {
    let runs_ahead = layout.recurrent || layout.window.is_none();
    (if runs_ahead { Rows::Tokens } else { Rows::Outputs }, runs_ahead && !layout.recurrent)
}

pub fn backend(layout: Layout, limits: Limits, ahead: bool) -> Box<dyn Backend> {
    let ((rows, shifted), draws) = (kind(layout), Draws::new(limits.output_rows));
    Box::new(Oracle { ahead, rows, shifted, logits: vec![], hidden: vec![], draws })
}

pub fn oracle(layout: Layout, limits: Limits, ahead: bool) -> Mtp {
    let (first, shifted) = kind(layout);
    let all = [(Rows::Outputs, 2), (Rows::Tokens, 1)].into_iter().skip_while(|it| it.0 != first);
    let inputs = all.map(|(rows, source)| (Value { rows, width: WIDTH }, source));
    Mtp::new(backend(layout, limits, ahead), inputs.collect(), shifted)
}

impl Oracle {
    fn drawn(&self, draws: &[Draw]) -> Vec<Sampled> {
        draws.iter().zip(&self.logits).map(|(draw, row)| draw.run(row)).collect()
    }
}

impl Backend for Oracle {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        let (step, rows) = (self.draws.resolve(step), self.rows);
        assert_eq!(inputs[0].len(), step.count(rows) * WIDTH);
        for keys in &inputs[1..] {
            let positions = step.places(Rows::Tokens).map(|(_, at)| (at + 1) as f32);
            assert!(keys.chunks(WIDTH).map(|row| row[8]).eq(positions), "{step:?}");
        }
        assert!(step.spans.iter().all(|span| !span.deferred));
        (self.logits, self.hidden) = (vec![], vec![]);
        let mut first = 0;
        let places = step.spans.iter().flat_map(|span| {
            let tokens = &step.tokens[first..][..span.len];
            first += span.len;
            span.positions(rows).map(move |at| (at, span, &tokens[at - span.position]))
        });
        for ((position, span, token), row) in places.zip(inputs[0].chunks(WIDTH)) {
            let (len, &Token::Id(token)) = (row[8] as usize, token) else {
                panic!("it takes no embeddings")
            };
            let guesses = span.positions(Rows::Outputs).contains(&position);
            let unknown = len == 0 && position == span.position && !guesses;
            let placed = len == position + usize::from(self.shifted);
            assert!(rows == Rows::Outputs || placed || unknown, "{len} for {span:?}");
            if guesses {
                let before = u64::from_le_bytes(std::array::from_fn(|byte| row[byte] as u8));
                let cell = fake::next_cell(before, token, fake::variant(0, span.long_rope));
                self.logits.push(fake::logits(token, cell));
                self.hidden.extend(fake::hidden(cell, len + 1));
            }
        }
        Ok(())
    }

    fn forward_from(&mut self, step: &Step, inputs: &[Vec<Row>], _: &[Row]) -> Result<()> {
        let inputs = inputs.iter().zip([self.rows, Rows::Tokens]);
        let floats = inputs.map(|(rows, kind)| self.draws.input(step, kind, rows, &self.hidden));
        self.forward(step, &Vec::from_iter(floats))
    }

    fn read(&mut self, _: usize) -> Result<Vec<f32>> {
        Ok(self.hidden.clone())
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

    fn lend(&mut self, outputs: &[usize]) -> Result<Option<Loan>> {
        Ok(self.draws.lend(vec![self.hidden.clone(); outputs.len()]))
    }

    fn borrow(&mut self, loan: Loan, _: usize) -> Result<Option<u32>> {
        Ok(self.draws.borrow(loan))
    }

    fn accepts_guesses(&self) -> bool {
        self.ahead
    }

    fn copy_page(&mut self, _: Pool, _: u32, _: u32) -> Result<()> {
        Ok(())
    }
}

#[test]
fn an_mtp_proposer_is_given_the_rows_that_make_it_right() {
    for (layout, ahead) in LAYOUTS.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let mut rig = Rig::new(layout, ROOMY, ahead, Drafts::Mtp(4));
        let prompt = Random(1).tokens(150);
        for (seed, len) in [(1, 100), (2, 150), (3, 150)] {
            rig.run(&prompt[..len], generation(60, 0.8, seed));
        }
        let stats = rig.stats();
        assert!(stats.drafted > 0 && stats.accepted == stats.drafted, "{stats:?}");
    }
}
