//! What is queued behind a check, before the host has read it.

use super::draws::{FOLLOWED, MOVED_BACK, READS, STALLS};
use super::*;
use crate::Grammars;

/// Mostly one token, which no proposer is told.
fn biased(bias: f32, seed: u64) -> Generation {
    let mut asked = generation(301, 1.0, seed);
    asked.sampling.logit_bias = vec![(5, bias)];
    asked
}

#[test]
fn lookup_goes_on_behind_checks_that_are_likely_to_pass() {
    for layout in LAYOUTS {
        let mut rig = Rig::new(layout, ROOMY, true, Drafts::Lookup(4));
        rig.run(&[5; 40], biased(100.0, 0));
        assert_eq!(MOVED_BACK.take(), 0);
        // All but the first of its 60 checks.
        assert_eq!(FOLLOWED.take(), 59);
        (1..4).for_each(|seed| drop(rig.run(&[5; 40], biased(7.0, seed))));
        let (followed, moved_back) = (FOLLOWED.take(), MOVED_BACK.take());
        assert!((1..followed / 2).contains(&moved_back), "{moved_back}");
    }
}

/// Each kind of proposer with weights, on each kind of model that can have it.
fn with_weights() -> impl Iterator<Item = (Layout, Drafts)> {
    LAYOUTS.into_iter().flat_map(|layout| {
        let trained = [Drafts::Mtp(4), Drafts::Block(3)].into_iter();
        let models = LAYOUTS.map(|own| Drafts::Model(4, own));
        trained.take(1 + usize::from(layout.paged)).chain(models).map(move |it| (layout, it))
    })
}

/// Three that no proposer foresees: with a bias, with penalties, and with a grammar.
fn unforeseen() -> [Request; 3] {
    let grammars = Grammars::new(&fake::Letters, fake::WIDTH, &[fake::END]).unwrap();
    let mut all = [biased(1.0, 1), biased(0.0, 2), biased(0.0, 3)];
    all[1].sampling.frequency_penalty = 0.05;
    all[2].grammar = Some(grammars.compile("start: /[a-k]+/", &|| Ok(())).unwrap());
    all[2].sampling.logit_bias.push((fake::END, -100.0));
    all.map(|asked| generate(Random(asked.sampling.seed).tokens(20), asked))
}

#[test]
fn rounds_that_are_queued_ahead_draft_what_a_wait_would() {
    for ((layout, drafts), number) in with_weights().zip((0..3).cycle()) {
        let [waiting, ahead] = [false, true].map(|ahead| {
            // A proposer that cannot accept guesses makes the model wait.
            let mut rig = Rig::new(layout, ROOMY, true, drafts);
            rig.scheduler.speculation =
                Rig::new(layout, ROOMY, ahead, drafts).scheduler.speculation;
            rig.answer(unforeseen()[number].clone()).drafts
        });
        assert_eq!(waiting, ahead, "{layout:?}");
        assert!((1..ahead.0).contains(&ahead.1), "{ahead:?}");
    }
}

#[test]
fn a_batch_with_masks_and_penalties_leaves_the_device_no_wait() {
    for (layout, drafts) in with_weights() {
        let mut rig = Rig::new(layout, Limits { output_rows: 32, ..ROOMY }, true, drafts);
        let tickets = unforeseen().map(|request| rig.submit(request));
        (0..3).for_each(|_| rig.step());
        [&READS, &STALLS, &MOVED_BACK].iter().for_each(|count| count.set(0));
        (0..40).for_each(|_| rig.step());
        // The model's draws and the next guesses arrive behind the same queued step, and no rows do.
        assert_eq!((READS.take(), STALLS.take()), (2 * 40, 0), "{layout:?}");
        assert!(MOVED_BACK.take() > 40);
        rig.settle();
        for (ticket, request) in tickets.iter().zip(unforeseen()) {
            assert_same(&ticket.take(), &expected(&request, &rig.scheduler.model));
        }
    }
}
