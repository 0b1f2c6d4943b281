//! A step's last part: its drawn tokens join their sequences, and its scores go to their callers.

use cuca_graph::{Result, Sampled};

use super::{Scheduler, quiet_time};
use crate::Finish;
use crate::speculate::Lap;

impl Scheduler {
    /// Waits for the draws of the oldest step in flight, if there is one, and gives their tokens.
    pub(super) fn commit(&mut self) -> Result<Vec<Option<u32>>> {
        let Some(batch) = self.in_flight.pop_front() else { return Ok(vec![]) };
        let mut sampled = self.model.backend.collect()?;
        let tokens = sampled.iter().map(|row| row.token).collect();
        self.check_files()?;
        let (time, before) = (self.flow.lap(batch.began), self.speculation.accepted);
        self.flow.record(batch.tokens, time);
        let quiet = quiet_time(self.running.iter().filter(|it| it.outlet.streams()).count());
        for part in &batch.parts {
            let Some(index) = self.index(part.id) else { continue };
            let rows = &mut sampled[part.row..][..part.rows];
            let ending = if self.running[index].scores() {
                self.running[index].push_scores(rows)
            } else {
                self.accept(index, rows)
            };
            match ending.transpose() {
                Some(outcome) => self.finish(index, outcome),
                None => self.running[index].outlet.announce(quiet),
            }
        }
        if !batch.mixed {
            let accepted = (self.speculation.accepted - before) as usize;
            self.speculation.pace.record(Lap { time, accepted, ..batch.lap });
        }
        if !self.finished.is_empty() {
            self.publish();
        }
        Ok(tokens)
    }

    /// Takes each position's own draw for as long as the draft guessed the one before.
    fn accept(&mut self, index: usize, rows: &mut [Sampled]) -> Result<Option<Finish>> {
        let sequence = &mut self.running[index];
        sequence.pending = None;
        let checks = rows.iter().zip(sequence.acceptable());
        let right = checks.take_while(|(sampled, guess)| sampled.token == Some(*guess)).count();
        let kept = sequence.keepable.take().map(|_| right);
        let draft = std::mem::take(&mut sequence.checking);
        let (mut accepted, mut ending) = (0, None);
        for sampled in rows {
            let guessed = sampled.token.is_some() && sampled.token.as_ref() == draft.get(accepted);
            ending = sequence.push(std::mem::take(sampled), &*self.vocabulary)?;
            accepted += usize::from(guessed);
            if !guessed || ending.is_some() {
                break;
            }
        }
        if !draft.is_empty() {
            // If its next step is queued, the device has moved that back by as much.
            let valid = sequence.state.len - (draft.len() - kept.unwrap_or(accepted));
            self.memory.settle(&mut sequence.state, valid);
            self.speculation.record(sequence, draft.len(), accepted);
        }
        Ok(ending)
    }
}
