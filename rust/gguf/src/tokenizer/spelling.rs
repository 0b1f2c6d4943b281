//! The two ways in which vocabularies write text.

/// What stands for a space among characters.
pub const SPACE: &str = "▁";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Spelling {
    /// A printable character for each byte, as GPT-2 has it.
    Bytes,
    /// Characters as they are, `▁` for a space, and `<0xNN>` for the bytes of all others.
    Characters,
}

/// Printable Latin-1 bytes stand for themselves, and the other 68, in order, for U+0100 and on.
const CHARACTER_OF: [char; 256] = {
    let (mut table, mut byte, mut next) = (['\0'; 256], 0, 256);
    while byte < 256 {
        table[byte] = byte as u8 as char;
        if matches!(byte, 0..=0x20 | 0x7f..=0xa0 | 0xad) {
            table[byte] = char::from_u32(next).unwrap();
            next += 1;
        }
        byte += 1;
    }
    table
};

const BYTE_OF: [Option<u8>; 256 + 68] = {
    let (mut table, mut byte) = ([None; 256 + 68], 0);
    while byte < 256 {
        table[CHARACTER_OF[byte] as usize] = Some(byte as u8);
        byte += 1;
    }
    table
};

impl Spelling {
    /// Appends the spelling of `text`.
    pub fn write(self, text: &str, out: &mut String) {
        match self {
            Self::Bytes => out.extend(text.bytes().map(|byte| CHARACTER_OF[usize::from(byte)])),
            Self::Characters => out.extend(text.chars().map(|c| if c == ' ' { '▁' } else { c })),
        }
    }

    /// Appends the bytes that a token stands for.
    pub fn read(self, token: &[u8], out: &mut Vec<u8>) {
        if let Some(byte) = escaped_byte(token).filter(|_| self == Self::Characters) {
            return out.push(byte);
        }
        for chunk in token.utf8_chunks() {
            for character in chunk.valid().chars() {
                let byte = match self {
                    Self::Bytes => BYTE_OF.get(character as usize).copied().flatten(),
                    Self::Characters => (character == '▁').then_some(b' '),
                };
                match byte {
                    Some(byte) => out.push(byte),
                    None => out.extend_from_slice(character.encode_utf8(&mut [0; 4]).as_bytes()),
                }
            }
            out.extend_from_slice(chunk.invalid());
        }
    }
}

fn escaped_byte(token: &[u8]) -> Option<u8> {
    let digits = token.strip_prefix(b"<0x")?.strip_suffix(b">").filter(|d| d.len() == 2)?;
    u8::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
}
