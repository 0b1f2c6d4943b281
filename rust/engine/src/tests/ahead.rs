//! What is queued behind a check, before the host has read it.

use super::fake::{FOLLOWED, LOANS, MOVED_BACK};
use super::*;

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

#[test]
fn a_head_start_gives_the_drafts_that_a_wait_would() {
    let kinds = [(0, Drafts::Mtp(4)), (2, Drafts::Mtp(4)), (1, Drafts::Model(4, LAYOUTS[1]))];
    for (layout, drafts) in kinds {
        let [waiting, early] = [false, true].map(|ahead| {
            let mut rig = Rig::new(LAYOUTS[layout], ROOMY, ahead, drafts);
            let requests = [1, 2].map(|it| generate(Random(it).tokens(20), biased(1.0, it)));
            let tickets = requests.map(|request| rig.submit(request));
            rig.settle();
            tickets.map(|ticket| ticket.take().drafts)
        });
        assert_eq!(waiting, early);
        // A draft model lends its guesses too.
        let (drafted, accepted) = early[0];
        let loans = LOANS.take() / if matches!(drafts, Drafts::Model(..)) { 2 } else { 1 };
        assert!(accepted < drafted && 10 * loans > 9 * drafted / 4, "{loans} for {early:?}");
    }
}
