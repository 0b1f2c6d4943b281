//! What the prefix cache saves, and what it must not share.

use super::*;

#[test]
fn each_turn_of_a_chat_is_read_once() {
    for mut rig in each_rig() {
        let (mut random, mut history) = (Random(0), vec![]);
        for _ in 0..4 {
            let seen = history.len().max(1) - 1;
            history.extend(random.tokens(150));
            let update = rig.run(&history, greedy(90));
            assert_eq!(update.cached_tokens, seen);
            history.extend(update.tokens);
        }
    }
}

#[test]
fn a_turn_that_rewrites_the_reply_goes_on_from_the_checkpoint() {
    for mut rig in each_rig() {
        let mut prompt = Random(0).tokens(300);
        rig.run(&prompt, Generation { checkpoints: vec![290], ..greedy(200) });
        prompt[290] = fake::END;
        assert_eq!(rig.run(&prompt, greedy(2)).cached_tokens, 290);
    }
}

#[test]
fn requests_that_arrive_together_compute_their_shared_prefix_once() {
    for mut rig in each_rig() {
        let mut random = Random(0);
        let opening = random.tokens(200);
        let prompts = (1..=8).map(|own| [opening.clone(), vec![own; 10]].concat());
        let _tickets: Vec<_> = prompts.map(|p| rig.submit(generate(p, greedy(1)))).collect();
        let work = rig.settle();
        assert!(work <= 200 + 8 * 10 + 64, "{work} {:?}", rig.scheduler.model.layout);
    }
}

#[test]
fn the_least_recently_used_prefix_goes_first() {
    let mut rig = Rig::new(PLAIN, Limits { context: 128, pages: 7, ..ROOMY }, false, Drafts::None);
    let [a, b, c, d] = [1, 2, 3, 4].map(|token| vec![token; 127]);
    for prompt in [&a, &b, &c, &a, &d] {
        rig.run(prompt, greedy(1));
    }
    assert_eq!(rig.run(&a, greedy(1)).cached_tokens, 126);
    assert!(rig.run(&b, greedy(1)).cached_tokens <= 64);
}

#[test]
fn a_checkpoint_that_each_turn_names_outlasts_a_long_tool_loop() {
    let limits = Limits { slots: 6, windowed_pages: 12, ..ROOMY };
    for layout in LAYOUTS {
        let (mut rig, mut random) = (Rig::new(layout, limits, false, Drafts::None), Random(0));
        let mut history = random.tokens(200);
        // Later turns go on from its end, so none stops at the length that they name.
        rig.run(&history, Generation { checkpoints: vec![190], ..greedy(4) });
        for _ in 0..20 {
            history.extend(random.tokens(35));
            let checkpoints = vec![history.len() - 5, 195];
            rig.run(&history, Generation { checkpoints, ..greedy(4) });
        }
        history[195] = fake::END;
        assert!(rig.run(&history, greedy(1)).cached_tokens >= 190, "{layout:?}");
    }
}

fn within(scope: Option<&str>) -> Generation {
    Generation { scope: scope.map(String::from), ..greedy(20) }
}

#[test]
fn a_prefix_serves_only_its_own_scope() {
    for layout in LAYOUTS {
        let mut rig = Rig::new(layout, ROOMY, false, Drafts::Model(2, PLAIN));
        let prompt = Random(0).tokens(201);
        // What the model found, and whether the draft model found anything.
        let mut cached = |scope, len| {
            let found = rig.run(&prompt[..len], within(scope)).cached_tokens;
            (found, rig.drafter_work.swap(0, Ordering::Relaxed) < 200)
        };
        assert_eq!(cached(None, 200), (0, false));
        assert_eq!(cached(Some(""), 200), (0, false));
        assert_eq!(cached(Some("a"), 200), (0, false));
        assert_eq!(cached(Some("b"), 201), (0, false));
        assert_eq!(cached(None, 201), (0, false));
        assert_eq!(cached(Some("a"), 201), (200, true));
    }
}

#[test]
fn requests_of_other_scopes_that_arrive_together_share_nothing() {
    for mut rig in each_rig() {
        let scopes = [Some("a"), Some("b"), None, None];
        let _tickets = scopes.map(|scope| rig.submit(generate(vec![1; 200], within(scope))));
        assert_eq!(rig.settle(), 4 * (200 + 19));
    }
}

#[test]
fn a_sequence_that_outgrows_the_short_rope_factors_is_computed_again_once() {
    for (layout, ahead) in LAYOUTS.into_iter().flat_map(|layout| [(layout, false), (layout, true)])
    {
        let layout = Layout { long_rope_after: Some(100), ..layout };
        let mut rig = Rig::new(layout, ROOMY, ahead, Drafts::None);
        let prompt = Random(0).tokens(90);
        let reply = rig.run(&prompt, greedy(30)).tokens;
        assert_eq!(rig.work.load(Ordering::Relaxed), 100 + 119);
        // Both kinds are cached now, and each serves its own lengths.
        let whole = [prompt, reply].concat();
        assert_eq!(rig.run(&whole, greedy(1)).cached_tokens, 119);
        assert_eq!(rig.run(&whole[..91], greedy(1)).cached_tokens, 90);
    }
}
