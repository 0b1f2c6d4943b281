//! Encodes many texts on several threads.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::thread;
use std::time::Duration;

use cuca_graph::{Error, Result};

use super::{Poll, Tokenizer};

/// Bytes of text that are worth a thread: about a millisecond's work.
const THREAD_BYTES: usize = 1 << 14;
const POLL_INTERVAL: Duration = Duration::from_millis(10);

impl Tokenizer {
    /// For each text, how many tokens it has and the first `keep` of them. Control tokens stay text.
    pub fn encode_many(
        &self,
        texts: &[&str],
        keep: usize,
        poll: Poll,
    ) -> Result<Vec<(usize, Vec<u32>)>> {
        let encode = |text, poll: Poll| {
            let ids = self.encode(text, false, poll)?;
            Ok((ids.len(), ids[..keep.min(ids.len())].to_vec()))
        };
        let wanted = texts.iter().map(|text| text.len()).sum::<usize>() / THREAD_BYTES;
        if wanted.min(texts.len()) < 2 {
            return texts.iter().map(|text| encode(text, poll)).collect();
        }
        let threads = thread::available_parallelism().map_or(1, usize::from);
        let (next, stopped) = (AtomicUsize::new(0), AtomicBool::new(false));
        let go_on = || if stopped.load(Ordering::Relaxed) { Err(Error::Cancelled) } else { Ok(()) };
        let share = || -> Result<Vec<_>> {
            let indexes = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
            let own = indexes.map_while(|index| Some((index, *texts.get(index)?)));
            own.map(|(index, text)| Ok((index, go_on().and_then(|()| encode(text, &go_on))?)))
                .collect()
        };
        thread::scope(|scope| {
            let (sender, receiver) = channel();
            for sender in vec![sender; threads.min(wanted).min(texts.len())] {
                let share = &share;
                scope.spawn(move || sender.send(share()));
            }
            let mut all = vec![Default::default(); texts.len()];
            let mut gather = || loop {
                match receiver.recv_timeout(POLL_INTERVAL) {
                    Ok(share) => share?.into_iter().for_each(|(index, ids)| all[index] = ids),
                    Err(RecvTimeoutError::Timeout) => poll()?,
                    Err(RecvTimeoutError::Disconnected) => return Ok(()),
                }
            };
            let outcome = gather();
            stopped.store(true, Ordering::Relaxed);
            outcome.map(|()| all)
        })
    }
}
