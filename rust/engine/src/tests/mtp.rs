//! An MTP proposer that knows the fake model, and so is right whenever it is given the right rows.

use cuca_graph::{Backend, Draw, Loan, Picked, Pool, Result, Rows, Sampled, Step, Token, Value};

use super::{Drafts, LAYOUTS, ROOMY, Random, Rig, fake, generation};
use crate::{Layout, Mtp};

const WIDTH: usize = fake::HIDDEN;

#[derive(Default)]
struct Oracle {
    runs_ahead: bool,
    logits: Vec<Vec<f32>>,
    hidden: Vec<f32>,
    drawn: Vec<Sampled>,
    lent: Vec<f32>,
}

/// Of the kind that each sort of model really has.
pub fn oracle(layout: Layout) -> Mtp {
    let runs_ahead = layout.recurrent || layout.window.is_none();
    let (rows, source) = if runs_ahead { (Rows::Tokens, 1) } else { (Rows::Outputs, 2) };
    let backend = Box::new(Oracle { runs_ahead, ..Oracle::default() });
    Mtp::new(backend, vec![(Value { rows, width: WIDTH }, source)], false)
}

impl Backend for Oracle {
    fn forward(&mut self, step: &Step, inputs: &[Vec<f32>]) -> Result<()> {
        let rows = if self.runs_ahead { Rows::Tokens } else { Rows::Outputs };
        let given = [std::mem::take(&mut self.lent), inputs[0].clone()].concat();
        assert_eq!(given.len(), step.count(rows) * WIDTH);
        (self.logits, self.hidden) = (vec![], vec![]);
        let mut first = 0;
        let places = step.spans.iter().flat_map(|span| {
            let tokens = &step.tokens[first..][..span.len];
            first += span.len;
            span.positions(rows).map(move |at| (at, span, &tokens[at - span.position]))
        });
        for ((position, span, token), row) in places.zip(given.chunks(WIDTH)) {
            let (len, token) = match *token {
                Token::Id(id) => (row[8] as usize, id),
                Token::Sampled(draw) => (row[8] as usize, self.drawn[draw as usize].token.unwrap()),
                Token::Given(_) => panic!("it takes no embeddings"),
            };
            let guesses = span.positions(Rows::Outputs).contains(&position);
            let unknown = len == 0 && position == span.position && !guesses;
            assert!(!self.runs_ahead || len == position || unknown, "{len} for {span:?}");
            if guesses {
                let before = u64::from_le_bytes(std::array::from_fn(|byte| row[byte] as u8));
                let cell = fake::next_cell(before, token, fake::variant(0, span.long_rope));
                self.logits.push(fake::logits(token, cell));
                self.hidden.extend(fake::hidden(cell, len + 1));
            }
        }
        Ok(())
    }

    fn read(&mut self, _: usize) -> Result<Vec<f32>> {
        Ok(self.hidden.clone())
    }

    fn sample(&mut self, draws: &[Draw]) -> Result<()> {
        self.drawn = draws.iter().zip(&self.logits).map(|(draw, row)| draw.run(row)).collect();
        Ok(())
    }

    fn collect(&mut self) -> Result<Vec<Sampled>> {
        Ok(self.drawn.clone())
    }

    fn lend(&mut self, _: Option<Picked>) -> Result<Option<Loan>> {
        Ok(fake::loan(&self.drawn, vec![]))
    }

    fn borrow(&mut self, loan: Loan, _: usize) -> Result<bool> {
        (self.drawn, self.lent) = *loan.held.downcast::<fake::Lent>().unwrap();
        Ok(true)
    }

    fn copy_page(&mut self, _: Pool, _: u32, _: u32) -> Result<()> {
        Ok(())
    }
}

#[test]
fn an_mtp_proposer_is_given_the_rows_that_make_it_right() {
    for layout in LAYOUTS {
        let mut rig = Rig::new(layout, ROOMY, true, Drafts::Mtp(4));
        let prompt = Random(1).tokens(150);
        for (seed, len) in [(1, 100), (2, 150), (3, 150)] {
            rig.run(&prompt[..len], generation(60, 0.8, seed));
        }
        let stats = rig.stats();
        assert!(stats.drafted > 0 && stats.accepted == stats.drafted, "{stats:?}");
    }
}
