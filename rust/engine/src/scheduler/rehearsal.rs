//! A few rounds of drafting at the end of a load. The first of each kind on a GPU takes milliseconds
//! more, for its buffers and events, which a first reply would pay for and take for their cost.

use cuca_graph::Result;

use super::{Scheduler, Sequence};
use crate::ticket::connect;
use crate::{Client, Generation, Request, Sampling, Settings, Task};

/// As many as a proposer takes in at once, while it drafts nothing.
const PROMPT: usize = 32;
const STEPS: usize = 4;

impl Scheduler {
    /// It leaves nothing in the caches, and counts for nothing.
    pub fn rehearse(&mut self, settings: Settings) -> Result<()> {
        if !self.speculation.stays_on_device(&self.model) {
            return Ok(());
        }
        let task = Task::Generate(Generation {
            max_tokens: usize::MAX,
            sampling: Sampling::plain(0.0, 0),
            ends: vec![],
            stop: vec![],
            logprobs: None,
            grammar: None,
            stream: false,
            scope: None,
            checkpoints: vec![],
        });
        let (bounds, client, id) = (self.model.bounds(), Client::default(), u64::MAX);
        let tokens = vec![0; PROMPT.min(bounds.limits.context)];
        let request = Request { tokens, media: vec![], adapter: 0, client, task };
        let Some((_ticket, outlet)) = connect(id, &request, usize::MAX, &self.shared) else {
            return Ok(());
        };
        self.submit(Sequence::new(id, request, &bounds, outlet));
        for step in 0..STEPS {
            let draft_tokens = settings.draft_tokens.min(1 << step);
            self.speculation.restart(Settings { draft_tokens, adaptive_drafts: false, ..settings });
            self.step()?;
        }
        self.cancel(&client, id);
        self.commit()?;
        self.speculation.restart(settings);
        Ok(())
    }
}
