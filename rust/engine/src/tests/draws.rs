//! What the mock backends keep of draws and loans, as a GPU does.

use std::cell::Cell;

use cuca_graph::{Draw, Guess, Loan, Row, Rows, Sampled, Span, Step};

use super::fake::HIDDEN;

thread_local! {
    /// On this thread: the spans that followed guesses, and those of them that were moved back.
    pub static FOLLOWED: Cell<usize> = const { Cell::new(0) };
    pub static MOVED_BACK: Cell<usize> = const { Cell::new(0) };
    /// The reads of draws and outputs, and those of draws that came with no later step queued on any backend.
    pub static READS: Cell<usize> = const { Cell::new(0) };
    pub static STALLS: Cell<usize> = const { Cell::new(0) };
    static STEPS: Cell<usize> = const { Cell::new(0) };
}

type Lent = (Vec<Sampled>, Vec<Vec<f32>>);

#[derive(Default)]
pub struct Draws {
    /// The most that it holds, and the number of the first lent one.
    room: usize,
    own: Vec<Sampled>,
    /// The steps before those, while they are not collected.
    uncollected: Option<usize>,
    lent: Lent,
    /// For each output row of the latest step: how far it has moved back.
    moves: Vec<usize>,
}

impl Draws {
    pub fn new(room: usize) -> Self {
        Self { room, ..Self::default() }
    }

    fn token(&self, draw: u32) -> Option<u32> {
        let lent = (draw as usize).checked_sub(self.room);
        lent.map_or_else(|| &self.own[draw as usize], |lent| &self.lent.0[lent]).token
    }

    fn taken_back(&self, span: &Span) -> usize {
        span.taken_back(|draw| self.token(draw))
    }

    /// `step` as it runs.
    pub fn resolve(&mut self, step: &Step) -> Step {
        self.moves = step.places(Rows::Outputs).map(|(span, _)| self.taken_back(span)).collect();
        for span in step.spans.iter().filter(|span| !span.follows.is_empty()) {
            assert!(span.check.rows + span.output_rows.max(1) <= span.len);
            FOLLOWED.set(FOLLOWED.get() + 1);
            MOVED_BACK.set(MOVED_BACK.get() + usize::from(self.taken_back(span) > 0));
        }
        STEPS.set(STEPS.get() + 1);
        let mut step = step.clone();
        step.resolve(|draw| self.token(draw));
        step
    }

    /// Its floats, after it has moved back by `shift`. `own` are the backend's latest hidden states.
    pub fn row<'a>(&'a self, row: &'a Row, shift: usize, own: &'a [f32]) -> &'a [f32] {
        match *row {
            Row::Host(ref floats) => floats,
            Row::Own { row, .. } => &own[row * HIDDEN..][..HIDDEN],
            Row::Lent { output, row } => &self.lent.1[output][(row - shift) * HIDDEN..][..HIDDEN],
        }
    }

    /// An input of `step`, without the rows that its spans lose.
    pub fn input(&self, step: &Step, kind: Rows, rows: &[Row], own: &[f32]) -> Vec<f32> {
        assert_eq!(rows.len(), step.count(kind));
        let (mut rows, mut floats) = (rows, vec![]);
        for span in &step.spans {
            let (count, back) = (span.positions(kind).len(), self.taken_back(span));
            let shift = span.shift(back, kind);
            let kept = &rows.split_off(..count).unwrap()[..count + shift - back];
            kept.iter().for_each(|row| floats.extend(self.row(row, shift, own)));
        }
        floats
    }

    /// The draws that `guesses` are for the latest step.
    pub fn placed(&self, guesses: &[Guess]) -> Vec<Draw> {
        assert_eq!(guesses.len(), self.moves.len());
        let draw = |(Guess { draw, earlier_keys }, back): (&Guess, &usize)| {
            let earlier = back.checked_sub(1).and_then(|index| earlier_keys.get(index));
            Draw { key: *earlier.unwrap_or(&draw.key), ..draw.clone() }
        };
        guesses.iter().zip(&self.moves).map(draw).collect()
    }

    /// Numbers the results of draws from `first` on.
    pub fn put(&mut self, first: usize, drawn: impl IntoIterator<Item = Sampled>) {
        assert_eq!(self.uncollected.replace(STEPS.get()).map_or(0, |_| self.own.len()), first);
        self.own.truncate(first);
        self.own.extend(drawn);
        assert!(self.own.len() <= self.room);
    }

    pub fn collect(&mut self) -> Vec<Sampled> {
        READS.set(READS.get() + 1);
        STALLS.set(STALLS.get() + usize::from(self.uncollected.take().unwrap() == STEPS.get()));
        self.own.clone()
    }

    pub fn uncollected(&self) -> &[Sampled] {
        assert!(self.uncollected.is_some());
        &self.own
    }

    pub fn lend(&self, rows: Vec<Vec<f32>>) -> Option<Loan> {
        let sizes = rows.iter().map(|floats| [floats.len() / HIDDEN, HIDDEN]).collect();
        let held: Lent = (self.uncollected().to_vec(), rows);
        Some(Loan { draws: self.own.len(), rows: sizes, held: Box::new(held) })
    }

    pub fn borrow(&mut self, loan: Loan) -> Option<u32> {
        assert!(loan.draws <= self.room);
        self.lent = *loan.held.downcast().unwrap();
        Some(self.room as u32)
    }
}
