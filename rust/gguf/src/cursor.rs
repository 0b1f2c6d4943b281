//! Reads a header front to back, never past the file's end or a limit.

use crate::{Checked, limits};

/// How the problem starts where the bytes ran out.
pub const INCOMPLETE: &str = "is incomplete";

pub struct Cursor<'a> {
    bytes: &'a [u8],
    pub at: usize,
    /// The part of the header being read, for messages.
    pub part: &'static str,
}

pub fn within(what: &str, count: u64, limit: u64) -> Checked<usize> {
    let fitting = usize::try_from(count).ok().filter(|_| count <= limit);
    fitting
        .ok_or_else(|| format!("is damaged: it declares {count} {what}, over the limit of {limit}"))
}

impl<'a> Cursor<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { bytes, at: 0, part: "header" }
    }

    pub fn take(&mut self, count: usize) -> Checked<&'a [u8]> {
        let end = self.at.saturating_add(count);
        within("bytes of header", end as u64, limits::HEADER_BYTES)?;
        let taken = self.bytes.get(self.at..end).ok_or_else(|| {
            let (size, part) = (self.bytes.len(), self.part);
            format!(
                "{INCOMPLETE}: it ends after {size} bytes, inside its {part}; download it again"
            )
        })?;
        self.at = end;
        Ok(taken)
    }

    pub fn fixed<const N: usize>(&mut self) -> Checked<[u8; N]> {
        let mut bytes = [0; N];
        bytes.copy_from_slice(self.take(N)?);
        Ok(bytes)
    }

    pub fn u32(&mut self) -> Checked<u32> {
        self.fixed().map(u32::from_le_bytes)
    }

    pub fn u64(&mut self) -> Checked<u64> {
        self.fixed().map(u64::from_le_bytes)
    }

    pub fn count(&mut self, what: &str, limit: u64) -> Checked<usize> {
        within(what, self.u64()?, limit)
    }

    pub fn string(&mut self) -> Checked<&'a [u8]> {
        let length = self.count("bytes in a string", limits::STRING_BYTES)?;
        self.take(length)
    }

    pub fn name(&mut self) -> Checked<&'a str> {
        let length = self.count("bytes in a name", limits::NAME_BYTES)?;
        let name = str::from_utf8(self.take(length)?);
        name.map_err(|_| format!("is damaged: a name in its {} is not UTF-8", self.part))
    }
}
