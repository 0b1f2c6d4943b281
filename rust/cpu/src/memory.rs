//! Aligned buffers, and the matrices that threads share.

use std::marker::PhantomData;
use std::ops::{Deref, DerefMut, Range};
use std::ptr::NonNull;

use bytemuck::Pod;
use cuca_graph::{Error, Result};
use memmap2::MmapMut;

const LINE: usize = 64;
/// A buffer of this many bytes is mapped. The allocator would zero reused memory, and so back all of
/// it, and would keep it from the system afterwards.
const MAPPED: usize = 64 << 10;

/// Zeros, aligned to a cache line. The system backs its pages only once they are written.
pub struct Buffer<T = f32> {
    /// What `first` points into: one or the other.
    _owners: (Vec<u8>, Option<MmapMut>),
    first: NonNull<T>,
    len: usize,
}

// SAFETY: it owns its values, as a `Vec` does.
unsafe impl<T: Pod> Send for Buffer<T> {}
// SAFETY: likewise.
unsafe impl<T: Pod> Sync for Buffer<T> {}

impl<T: Pod> Buffer<T> {
    /// Of as many values as the product of `sizes`. `purpose` is for the error.
    pub fn new(sizes: &[usize], purpose: &str) -> Result<Self> {
        let len = sizes.iter().fold(1usize, |len, &size| len.saturating_mul(size));
        let bytes = len.saturating_mul(size_of::<T>());
        let refused = || Error::OutOfMemory {
            message: format!("cannot allocate {bytes} bytes of host memory for {purpose}"),
            needed: bytes as u64,
            available: None,
        };
        let mut owners = match bytes {
            ..MAPPED => (vec![0; bytes + LINE], None),
            _ => (vec![], Some(MmapMut::map_anon(bytes).map_err(|_| refused())?)),
        };
        // A map starts on a page, and the vector has room to skip to the next line.
        let start = owners.1.as_mut().map_or(owners.0.as_mut_ptr(), |map| map.as_mut_ptr());
        let first = NonNull::new(start.wrapping_add(start.addr().wrapping_neg() % LINE).cast());
        Ok(Self { first: first.ok_or_else(refused)?, _owners: owners, len })
    }

    /// `len` values that hold anything.
    pub fn try_room(&mut self, len: usize) -> Result<&mut [T]> {
        if len > self.len {
            *self = Self::new(&[len.next_power_of_two()], "a step's work")?;
        }
        Ok(&mut self[..len])
    }

    /// [`Buffer::try_room`] for the small buffers of one thread.
    pub fn room(&mut self, len: usize) -> &mut [T] {
        self.try_room(len).unwrap_or_else(|error| panic!("{error}"))
    }
}

impl<T> Default for Buffer<T> {
    fn default() -> Self {
        Self { _owners: (vec![], None), first: NonNull::dangling(), len: 0 }
    }
}

impl<T> Deref for Buffer<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: `len` values were allocated, and zeros are valid for the `Pod` that `new` asks for.
        unsafe { std::slice::from_raw_parts(self.first.as_ptr(), self.len) }
    }
}

impl<T> DerefMut for Buffer<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`.
        unsafe { std::slice::from_raw_parts_mut(self.first.as_ptr(), self.len) }
    }
}

/// One thread's working memory.
#[derive(Default)]
pub struct Scratch {
    pub floats: [Buffer; 4],
    pub panel: PanelScratch,
}

#[derive(Default)]
pub struct PanelScratch {
    /// Weights that were copied because they cannot be read in place.
    pub copied: Buffer<u8>,
    pub unpacked: Buffer,
}

/// A matrix to read.
#[derive(Clone, Copy)]
pub struct Table<'a> {
    pub data: &'a [f32],
    pub stride: usize,
    pub width: usize,
}

impl<'a> Table<'a> {
    #[inline(always)]
    pub fn row(&self, row: usize) -> &'a [f32] {
        &self.data[row * self.stride..][..self.width]
    }

    #[inline(always)]
    pub fn columns(&self, start: usize, width: usize) -> Self {
        Self { data: &self.data[start..], stride: self.stride, width }
    }
}

/// A matrix of which each task writes its own part.
pub struct Parts<'a, T = f32> {
    first: *mut T,
    len: usize,
    stride: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: `part`, the only way in, leaves exclusion to its caller.
unsafe impl<T: Send> Sync for Parts<'_, T> {}

impl<'a, T> Parts<'a, T> {
    pub fn new(data: &'a mut [T], stride: usize) -> Self {
        Self { first: data.as_mut_ptr(), len: data.len(), stride, borrow: PhantomData }
    }

    /// # Safety
    /// No other live reference overlaps these columns of this row.
    #[inline(always)]
    #[allow(clippy::mut_from_ref)]
    pub unsafe fn part(&self, row: usize, columns: Range<usize>) -> &mut [T] {
        assert!(columns.end <= self.stride && row * self.stride + columns.end <= self.len);
        // SAFETY: in bounds by the assertion, and exclusive by the caller's promise.
        unsafe {
            let start = self.first.add(row * self.stride + columns.start.min(columns.end));
            std::slice::from_raw_parts_mut(start, columns.len())
        }
    }
}

/// Piece `index` of `0..len`, cut into pieces of `size`.
#[inline(always)]
pub fn piece(index: usize, size: usize, len: usize) -> Range<usize> {
    index * size..len.min((index + 1) * size)
}

/// `range` in pieces of `size`.
#[inline(always)]
pub fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let end = range.end;
    range.step_by(size).map(move |start| start..end.min(start + size))
}
