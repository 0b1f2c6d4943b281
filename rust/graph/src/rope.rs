//! RoPE's angles on the host, for the backends that do not compute them in a kernel.

use crate::{Graph, Rope, Span};

impl Rope {
    /// For each pair of a head, the cosine and the sine of its angle, times the magnitude.
    pub fn turns<'a>(
        &self,
        graph: &'a Graph,
        span: &Span,
        position: usize,
    ) -> impl Iterator<Item = (f32, f32)> + 'a {
        let (frequencies, magnitude) = match self.long.filter(|_| span.long_rope) {
            Some(long) => (long.frequencies, long.magnitude),
            None => (self.frequencies, self.magnitude),
        };
        let position = (position + usize::from(self.lead)) as f32;
        graph.constants[frequencies].iter().map(move |frequency| {
            let (sine, cosine) = (position * frequency).sin_cos();
            (cosine * magnitude, sine * magnitude)
        })
    }
}
