//! Reference counts for the pages or slots of one pool.

/// Numbered pages or slots, each free or held so many times.
pub struct Holds {
    counts: Vec<u32>,
    /// The last is given out next, so that memory which was never needed is never touched.
    free: Vec<u32>,
}

impl Holds {
    pub fn new(size: usize) -> Self {
        Self { counts: vec![0; size], free: (0..size as u32).rev().collect() }
    }

    pub fn size(&self) -> usize {
        self.counts.len()
    }

    #[cfg(test)]
    pub fn free(&self) -> usize {
        self.free.len()
    }

    pub fn take(&mut self) -> Option<u32> {
        self.free.pop().inspect(|&item| self.counts[item as usize] = 1)
    }

    pub fn is_shared(&self, item: u32) -> bool {
        self.counts[item as usize] > 1
    }

    pub fn hold(&mut self, items: &[u32]) {
        items.iter().for_each(|&item| self.counts[item as usize] += 1);
    }

    pub fn release(&mut self, items: &[u32]) {
        for &item in items.iter().rev() {
            let count = &mut self.counts[item as usize];
            *count = count.checked_sub(1).expect("a page or slot was released twice");
            if *count == 0 {
                self.free.push(item);
            }
        }
    }
}
