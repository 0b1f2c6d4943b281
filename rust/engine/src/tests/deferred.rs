//! Recurrent state on a device that accepts guesses itself.

use super::draws::{FOLLOWED, MOVED_BACK};
use super::fake::CUT_SHORT;
use super::*;
use crate::Grammars;

const RECURRENT: Layout = LAYOUTS[2];

/// Mostly token 5, which is `e`.
fn biased(max_tokens: usize, bias: f32, seed: u64) -> Generation {
    let mut asked = generation(max_tokens, 1.0, seed);
    asked.sampling.logit_bias = vec![(5, bias)];
    asked
}

#[test]
fn a_wrong_guess_has_no_token_computed_again() {
    for drafts in [Drafts::Lookup(4), Drafts::Mtp(4), Drafts::Model(4, RECURRENT)] {
        let mut rig = Rig::new(RECURRENT, ROOMY, true, drafts);
        let got = rig.run(&[5; 40], biased(300, 4.0, 1));
        let (drafted, accepted) = (got.drafts.0, got.drafts.1);
        assert!(CUT_SHORT.take() > 5 && accepted > 20, "{accepted} of {drafted}");
        // Every token but the last, the wrong guesses, and at most one step past the end.
        let (work, needed) = (rig.work.load(Ordering::Relaxed), 40 + 299 + drafted - accepted);
        assert!((needed..=needed + 5).contains(&work), "{work} for {needed}");
    }
}

#[test]
fn a_batch_drafts_and_follows_with_no_slot_to_spare() {
    let grammars = Grammars::new(&fake::Letters, fake::WIDTH, &[fake::END]).unwrap();
    let grammar = grammars.compile("start: /(e{20}[a-d]){8}/", &|| Ok(())).unwrap();
    let limits = Limits { slots: 4, output_rows: 64, ..ROOMY };
    // Four drafts of 9 are more than the journal holds.
    for (count, grammar) in [(3, None), (9, None), (3, Some(grammar))] {
        let mut rig = Rig::new(RECURRENT, limits, true, Drafts::Lookup(count));
        let requests = [1, 2, 3, 4].map(|seed| {
            let grammar = grammar.as_ref().map(|it| it.fresh());
            let asked = Generation { grammar, ends: vec![fake::END], ..biased(200, 8.0, seed) };
            generate([vec![seed as u32], vec![5; 40]].concat(), asked)
        });
        let tickets = requests.clone().map(|request| rig.submit(request));
        rig.settle();
        for (request, ticket) in requests.iter().zip(tickets) {
            let got = ticket.take();
            assert_same(&got, &expected(request, &rig.scheduler.model));
            assert!(got.drafts.1 > 40, "{:?}", got.drafts);
        }
        assert!(FOLLOWED.take() > 10 && MOVED_BACK.take() > 0);
    }
}

/// Wherever in a draft the reply ends, the next turn goes on from there or from the prompt.
#[test]
fn a_reply_that_ends_among_guesses_leaves_a_true_snapshot() {
    let grammars = Grammars::new(&fake::Letters, fake::WIDTH, &[fake::END]).unwrap();
    for len in 10..20 {
        let compile = |text: String| grammars.compile(&text, &|| Ok(())).ok();
        let usual = || biased(100, 100.0, 0);
        let ended = compile(format!("start: /e{{{len}}}fe+/"));
        let endings = [
            (true, Generation { max_tokens: len, ..usual() }),
            (true, Generation { grammar: ended, ends: vec![6], ..usual() }),
            (true, Generation { grammar: compile(format!("start: /e{{{len}}}/")), ..usual() }),
            (false, Generation { stop: vec![vec![b'e'; len]], ..usual() }),
        ];
        for (foreseen, asked) in endings {
            for drafts in [Drafts::Lookup(4), Drafts::Mtp(4)] {
                let mut rig = Rig::new(RECURRENT, ROOMY, true, drafts);
                let run = [vec![7; 20], vec![5; len], vec![6], vec![5; 20]].concat();
                let prompt = [run, vec![7; 20]].concat();
                let grammar = asked.grammar.as_ref().map(|it| it.fresh());
                let reply = rig.run(&prompt, Generation { grammar, ..asked.clone() }).tokens;
                let whole = [&prompt[..], &reply, &[1, 2]].concat();
                let cached = rig.run(&whole, greedy(3)).cached_tokens;
                let least = prompt.len() + usize::from(foreseen) * (reply.len() - 1);
                assert!(cached >= least, "{cached} of {least} after {len}");
                assert!(rig.scheduler.memory.is_clear());
            }
        }
    }
}
