//! Moves a file's rows into the tiles of [`Layout`], on the host.

use cuca_graph::format::{CHUNK, Codes, Field, Signs, ternary_digits};

use super::layout::{CodeItems, Items, Layout, ScaleItems, TILE};

/// The record's words, with the block's shared bits in the last.
type Words = [u32; RECORD_WORDS];
const RECORD_WORDS: usize = 33;

/// `words[word] |= (the u32 at byte >> from & mask) << to`.
#[derive(Clone, Copy)]
struct Move {
    byte: usize,
    from: u32,
    mask: u32,
    word: usize,
    to: u32,
    /// It takes four ternary digits instead, and `mask` is their power of 3.
    digits: bool,
}

/// Marks such a move in [`Repack::encoded_moves`].
pub const DIGITS: u32 = 1 << 31;

/// A format's table row, turned once into the moves that fill each record of a block.
pub struct Repack {
    layout: Layout,
    planes: Vec<Items>,
    moves: Vec<Vec<Move>>,
}

struct Moves {
    list: Vec<Move>,
    block_bytes: usize,
}

impl Moves {
    /// Moves the bits under `mask`. The load stays inside the block.
    fn masked(&mut self, from: usize, mask: u32, to: usize) {
        let byte = (from / 8).min(self.block_bytes - 4);
        let (from, word, to) = ((from - 8 * byte) as u32, to / 32, (to % 32) as u32);
        self.list.push(Move { byte, from, mask, word, to, digits: false });
    }

    fn bits(&mut self, from: usize, width: usize, to: usize) {
        let fitting = width.min(32 - to % 32);
        self.masked(from, (1 << fitting) - 1, to);
        if fitting < width {
            self.bits(from + fitting, width - fitting, to + fitting);
        }
    }

    fn items(&mut self, field: &Field, first: usize, items: Items) {
        let mut to = items.at;
        for item in first..first + items.count {
            for piece in field.pieces {
                self.bits((piece.at)(item), piece.width, to);
                to += piece.width;
            }
        }
    }

    fn codes(&mut self, field: &Field, chunk: usize) {
        let mut plane = 0;
        for piece in field.pieces {
            let layers = 8 / piece.width;
            for four in 0..CHUNK / 4 {
                let from = |byte: usize| (piece.at)(chunk * CHUNK + 4 * four + byte);
                let to = plane + four / layers * 32 + four % layers * piece.width;
                if (0..4).all(|byte| from(byte) == from(0) + 8 * byte) {
                    self.masked(from(0), ((1 << piece.width) - 1) * 0x0101_0101, to);
                } else {
                    (0..4).for_each(|byte| self.bits(from(byte), piece.width, to + 8 * byte));
                }
            }
            plane += CHUNK * piece.width;
        }
    }

    /// As [`Moves::codes`] for 2 bits. Each four weights have neighbouring bytes, and one power.
    fn digits(&mut self, bytes: &Field, power: fn(usize) -> u32, chunk: usize) {
        for four in 0..CHUNK / 4 {
            let first = chunk * CHUNK + 4 * four;
            let (byte, to) = ((bytes.pieces[0].at)(first) / 8, four as u32 % 4 * 2);
            let (mask, word) = (power(first), four / 4);
            self.list.push(Move { byte, from: 0, mask, word, to, digits: true });
        }
    }
}

impl Repack {
    pub fn new(layout: Layout) -> Self {
        let chunks = if layout.float().is_some() { 0 } else { layout.chunks_per_block() };
        let moves = (0..chunks).map(|chunk| Self::moves(layout, chunk)).collect();
        Self { layout, planes: layout.narrow_planes(), moves }
    }

    fn moves(layout: Layout, chunk: usize) -> Vec<Move> {
        let (parts, record) = (layout.parts(), layout.record());
        let mut moves = Moves { list: vec![], block_bytes: layout.0.bytes };
        match (&parts.codes, record.codes) {
            (Codes::Grid { index, signs }, CodeItems::Grid { index: at, signs: signs_at, .. }) => {
                let (Signs::Flip(signs) | Signs::Nudge(signs)) = signs;
                moves.items(index, chunk * at.count, at);
                moves.items(signs, chunk * signs_at.count, signs_at);
            }
            (Codes::Ternary { bytes, power }, _) => moves.digits(bytes, *power, chunk),
            (Codes::Direct(field, _) | Codes::Grid { index: field, .. }, _) => {
                moves.codes(field, chunk)
            }
        }
        let offset = parts.offset.as_ref().zip(record.offset);
        for (scale, ScaleItems { mut block, group, .. }) in
            offset.into_iter().chain([(&parts.scale, record.scale)])
        {
            if layout.block_bits() > 0 {
                block.at += 32 * (RECORD_WORDS - 1);
            }
            if chunk == 0 {
                moves.items(&scale.block, 0, block);
            }
            if let Some((field, _)) = &scale.group {
                moves.items(field, chunk * group.count, group);
            }
        }
        moves.list
    }

    /// The moves for `kernels::repack`: equally many for each chunk of a block.
    pub fn encoded_moves(mut self) -> Vec<u32> {
        if self.moves.is_empty() {
            let bits = 8 * self.layout.0.bytes;
            let mut moves = Moves { list: vec![], block_bytes: CHUNK * bits / 8 };
            for at in 0..CHUNK {
                let place = at / 4 * 4 + [0, 2, 1, 3][at % 4];
                moves.masked(at * bits, u32::MAX >> (32 - bits), place * bits);
            }
            self.moves.push(moves.list);
        }
        let longest = self.moves.iter().map(Vec::len).max().unwrap_or(0);
        let mut words = vec![];
        for (chunk, moves) in self.moves.iter().enumerate() {
            for Move { byte, from, mask, word, to, digits } in moves {
                let fields = *byte as u32 | from << 8 | (*word as u32) << 16 | to << 24;
                words.extend([*mask, if *digits { fields | DIGITS } else { fields }]);
            }
            words.resize(2 * longest * (chunk + 1), 0);
        }
        words
    }

    /// The words in front of the first tile: the codebook, or the codes for each pair of nibbles.
    pub fn table(layout: Layout, codebook: &[i8]) -> Vec<u32> {
        let byte = |code: i8| u32::from(code as u8);
        match layout.lookup() {
            Some(codes) => {
                (0..256).map(|pair| byte(codes[pair % 16]) | byte(codes[pair / 16]) << 16).collect()
            }
            None => codebook
                .chunks_exact(4)
                .map(|four| bytemuck::pod_read_unaligned(bytemuck::cast_slice(four)))
                .collect(),
        }
    }

    /// Puts one row of the file into a zeroed tile.
    pub fn row(&self, bytes: &[u8], row: usize, chunks: usize, tile: &mut [u32]) {
        let (quads, block_bits) = (self.layout.bits() / 128, self.layout.block_bits());
        let shared_at = (chunks * self.layout.bits()).div_ceil(4);
        let mut put = |words: &Words, chunk: usize, block: Option<usize>| {
            let item = chunk * TILE + row;
            for quad in 0..quads {
                let at = 4 * (quad * chunks * TILE + item);
                tile[at..at + 4].copy_from_slice(&words[4 * quad..4 * quad + 4]);
            }
            for plane in &self.planes {
                let piece =
                    words[plane.at / 32] >> (plane.at % 32) & u32::MAX >> (32 - plane.width);
                let bit = chunks * TILE * plane.at + item * plane.width;
                tile[bit / 32] |= piece << (bit % 32);
            }
            if let Some(block) = block.filter(|_| block_bits > 0) {
                let bit = (block * TILE + row) * block_bits;
                tile[shared_at + bit / 32] |= words[RECORD_WORDS - 1] << (bit % 32);
            }
        };
        let size = self.layout.0.bytes;
        if self.moves.is_empty() {
            for (chunk, floats) in bytes.chunks(CHUNK * size).enumerate() {
                put(&float_record(floats, size), chunk, None);
            }
            return;
        }
        let mut words: Words = [0; RECORD_WORDS];
        for (number, block) in bytes.chunks_exact(size).enumerate() {
            for (chunk, moves) in self.moves.iter().enumerate() {
                words[..12].fill(0);
                words[RECORD_WORDS - 1] = 0;
                for step in moves {
                    let source: u32 =
                        bytemuck::pod_read_unaligned(&block[step.byte..step.byte + 4]);
                    let bits = match step.digits {
                        true => ternary_digits(source, step.mask),
                        false => source >> step.from & step.mask,
                    };
                    words[step.word] |= bits << step.to;
                }
                put(&words, number * self.moves.len() + chunk, (chunk == 0).then_some(number));
            }
        }
    }
}

/// Up to 32 floats of `size` bytes, each four in the order 0 2 1 3.
fn float_record(floats: &[u8], size: usize) -> Words {
    let mut words = [0; RECORD_WORDS];
    bytemuck::cast_slice_mut(&mut words)[..floats.len()].copy_from_slice(floats);
    if size == 4 {
        words.chunks_exact_mut(4).for_each(|four| four.swap(1, 2));
    } else {
        let halves: &mut [u16] = bytemuck::cast_slice_mut(&mut words[..CHUNK / 2]);
        halves.chunks_exact_mut(4).for_each(|four| four.swap(1, 2));
    }
    words
}
