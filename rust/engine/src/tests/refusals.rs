//! Kernels follow a step's draws and rows with no bounds of their own, so `Checked` must refuse any
//! that could lie outside them, however many guesses are taken back.

use cuca_graph::{
    Backend, Check, Checked, Error, Graph, Guess, Port, Result, Row, Rows, Span, Step, Token, Value,
};

use super::*;

const LENT: u32 = ROOMY.output_rows as u32;

/// A backend with one input, which has borrowed its own three draws and their hidden states.
fn borrower() -> Checked {
    let value = |rows, width| Value { rows, width };
    let port = |value| Port { name: String::new(), value };
    let (weights, constants, caches, recurrences, nodes) = Default::default();
    let hidden = value(Rows::Tokens, fake::HIDDEN);
    let values = vec![value(Rows::Outputs, fake::WIDTH), hidden, hidden];
    let (inputs, outputs) = (vec![port(2)], vec![port(0), port(1)]);
    let graph = Graph { values, weights, constants, caches, recurrences, nodes, inputs, outputs };
    let mut backend =
        Checked::open(graph, ROOMY, |_| Ok(mtp::backend(PLAIN, ROOMY, true))).unwrap();
    let step = step(Span { len: 3, output_rows: 3, ..Span::default() });
    let hidden = (1..4).flat_map(|len| fake::hidden(0, len)).collect();
    backend.forward(&step, &[hidden]).unwrap();
    backend.sample(&vec![Draw::default(); 3]).unwrap();
    let loan = backend.lend(&[1]).unwrap().unwrap();
    assert_eq!(backend.borrow(loan, fake::WIDTH), Ok(Some(LENT)));
    backend
}

fn step(span: Span) -> Step {
    Step { tokens: vec![Token::Id(1); span.len], spans: vec![span], ..Step::default() }
}

#[track_caller]
fn assert_refused(result: Result<()>, why: &str) {
    assert!(matches!(&result, Err(Error::Config(text)) if text.contains(why)), "{result:?}");
}

#[test]
fn a_span_that_follows_guesses_stays_within_its_draws_and_rows() {
    let (follows, check) = (vec![fake::POISON; 2], Check { draw: LENT, rows: 0 });
    let good = Span { position: 3, len: 1, output_rows: 1, follows, check, ..Span::default() };
    let run = |span, row| borrower().forward_from(&step(span), &[vec![row]], &[]);
    let lent = |row| Row::Lent { output: 0, row };
    assert_eq!(run(good.clone(), lent(2)), Ok(()));
    for (row, why) in [
        (lent(1), "was not lent"),
        (lent(3), "was not lent"),
        (Row::Lent { output: 1, row: 2 }, "no such rows"),
        (Row::Own { output: 1, row: 3 }, "too few rows"),
        (Row::Own { output: 0, row: 0 }, "width"),
        (Row::Host(vec![0.0].into()), "width"),
    ] {
        assert_refused(run(good.clone(), row), why);
    }
    for (span, why) in [
        (Span { check: Check { draw: LENT + 1, rows: 0 }, ..good.clone() }, "no draws"),
        (Span { check: Check { draw: 1, rows: 0 }, ..good.clone() }, "no draws"),
        (Span { check: Check { draw: LENT, rows: 1 }, ..good.clone() }, "too few rows"),
        (Span { position: 1, ..good.clone() }, "positions"),
        (Span { rotary: vec![[2, 1, 2]], ..good.clone() }, "positions"),
    ] {
        assert_refused(run(span, lent(2)), why);
    }
}

#[test]
fn guesses_go_on_from_earlier_draws_and_fit_their_buffer() {
    let (mut backend, guess) = (borrower(), Guess { draw: Draw::default(), earlier_keys: vec![] });
    let three = vec![guess; 3];
    assert_refused(backend.guess(&three, 4), "no room");
    (3..15).step_by(3).for_each(|first| backend.guess(&three, first).unwrap());
    assert_refused(backend.guess(&three, 15), "no room");
}
