//! The tokenizer that a file's metadata describes.
//!
//! Special tokens are cut out, the rest is cut into words, and each word is spelled and merged.
//! The encoders' WordPiece and Unigram cut words their own way, as Hugging Face's tokenizers do.

mod charsmap;
mod many;
mod merge;
mod specials;
mod spelling;
mod unigram;
mod vocabulary;
mod wordpiece;
mod words;

use std::borrow::Cow;
use std::ops::Range;

use cuca_graph::{Error, Result};
use unicode_normalization::{UnicodeNormalization, is_nfc};

use self::merge::{Ids, Merger, Neighbours, Ranks};
use self::specials::{Piece, Specials};
use self::spelling::Spelling;
use self::unigram::Unigram;
pub use self::vocabulary::Kind;
use self::vocabulary::Vocabulary;
use self::wordpiece::WordPiece;
use self::words::{PreTokenizer, Words};
use crate::file::blame;
use crate::{Checked, Gguf, Metadata, limits, quoted};

/// Called every few milliseconds during a long encoding. Its error ends that.
pub type Poll<'a> = &'a dyn Fn() -> Result<()>;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Model {
    SentencePiece,
    ByteBpe,
    /// Merges from a list, over SentencePiece's spelling.
    CharacterBpe,
    WordPiece,
    Unigram,
}

/// The models that do not merge.
enum Cutter {
    WordPiece(WordPiece),
    Unigram(Unigram),
}

pub struct Tokenizer {
    model: Model,
    cutter: Option<Cutter>,
    spelling: Spelling,
    vocabulary: Vocabulary,
    specials: Specials,
    words: Words,
    /// Without the markers, so that no merge can make one.
    ids: Ids,
    ranks: Ranks,
    neighbours: Neighbours,
    /// What stands for each byte of a character that has no token.
    fallback: Vec<Option<u32>>,
    whole_words: bool,
    composes: bool,
    space_prefix: bool,
    adds_bos: bool,
    adds_eos: bool,
}

impl Tokenizer {
    pub fn new(file: &Gguf) -> Result<Self> {
        let read = Self::read(file.metadata()).map_err(blame(file.path()));
        file.check_unchanged().and(read)
    }

    fn read(metadata: &Metadata) -> Checked<Self> {
        let name = metadata.string("tokenizer.ggml.model")?;
        // Ollama's files of some architectures name a tokenizer that is not their own.
        let architecture = metadata.string("general.architecture")?.unwrap_or_default();
        let (model, pre) = match name
            .ok_or("has no tokenizer: `tokenizer.ggml.model` is missing")?
        {
            "llama" if metadata.string("tokenizer.ggml.pre")? != Some("gemma4") => {
                (Model::SentencePiece, &words::UNCUT)
            }
            "llama" | "gemma4" => (Model::CharacterBpe, &words::LINES),
            "bert" => (Model::WordPiece, &words::UNCUT),
            "t5" => (Model::Unigram, &words::UNCUT),
            "gpt2" => {
                let name = metadata.string("tokenizer.ggml.pre")?.filter(|name| !name.is_empty());
                let name = match (name.unwrap_or("default"), architecture) {
                    ("default", "mistral3") => "tekken",
                    ("default", "lfm2" | "lfm2moe") => "lfm2",
                    (name, _) => name,
                };
                (Model::ByteBpe, PreTokenizer::named(name)?)
            }
            other => {
                let name = quoted(other);
                return Err(format!(
                    "has the unknown tokenizer {name}; the supported ones are llama, gpt2, gemma4, \
                     bert, t5"
                ));
            }
        };
        let sentencepiece = model == Model::SentencePiece;
        let spelling = if model == Model::ByteBpe { Spelling::Bytes } else { Spelling::Characters };

        let tokens = vocabulary::spellings(metadata)?;
        let mut ids: Ids =
            tokens.iter().map(|&token| token.into()).zip(0..tokens.len() as u32).collect();
        let find = |token: &str| ids.get(token.as_bytes()).copied();
        let defaults = match model {
            Model::WordPiece => ["[UNK]", "[CLS]", "[SEP]"].map(find),
            Model::Unigram => ["<unk>", "<s>", "</s>"].map(find),
            _ => [0, 1, 2].map(|id| sentencepiece.then_some(id)),
        };
        let vocabulary = Vocabulary::read(metadata, &tokens, spelling, find, defaults)?;
        // A byte-level vocabulary that lacks a byte drops it, as its own trainer's tokenizer does.
        let fallback = (0..=u8::MAX).map(|byte| match spelling {
            Spelling::Bytes => None,
            Spelling::Characters => find(&format!("<0x{byte:02X}>")).or(vocabulary.unknown),
        });
        let fallback = fallback.collect();
        ids.retain(|_, id| !vocabulary.is_marker(*id));

        let scores = || vocabulary::per_token(metadata, "scores", tokens.len(), 0.0);
        let unknown = vocabulary.unknown.ok_or("is damaged: its tokenizer has no unknown token");
        let mut taken = || std::mem::take(&mut ids);
        let cutter = match model {
            Model::WordPiece => {
                Some(Cutter::WordPiece(WordPiece::new(metadata, taken(), unknown?)?))
            }
            Model::Unigram => {
                Some(Cutter::Unigram(Unigram::new(metadata, taken(), scores()?, unknown?)?))
            }
            _ => None,
        };
        let ranks = if sentencepiece || cutter.is_some() {
            Ranks::from_scores(&scores()?)
        } else {
            let merges = metadata.strings("tokenizer.ggml.merges")?;
            Ranks::from_merges(&merges.ok_or("is damaged: its tokenizer has no merges")?, &ids)
        };
        // Files have no key for this habit of Phi-3, so llama.cpp goes by the model's name.
        let title = metadata.string("general.name")?.unwrap_or_default().to_ascii_lowercase();
        let specials =
            Specials::new(&vocabulary, title.contains("phi-3") || title.contains("phi3"))?;

        let flag = |name: &str| metadata.flag(&format!("tokenizer.ggml.{name}"));
        let framed = cutter.is_some();
        let adds_bos = flag("add_bos_token")?.unwrap_or(sentencepiece || framed || pre.adds_bos);
        // Every text of BERT's lies between [CLS] and [SEP], whatever its file says.
        let always = model == Model::WordPiece;
        Ok(Self {
            space_prefix: (sentencepiece || framed) && flag("add_space_prefix")?.unwrap_or(true),
            // Gemma 4 needs its BOS, though early files say that it does not.
            adds_bos: (adds_bos || always || model == Model::CharacterBpe)
                && vocabulary.bos.is_some(),
            adds_eos: (flag("add_eos_token")?.unwrap_or(framed) || always)
                && vocabulary.eos.is_some(),
            whole_words: pre.whole_words,
            composes: metadata
                .string("tokenizer.ggml.pre")?
                .is_some_and(|name| words::COMPOSING.contains(&name)),
            words: pre.compile(),
            neighbours: Neighbours::new(&ids),
            model,
            cutter,
            spelling,
            vocabulary,
            specials,
            ids,
            ranks,
            fallback,
        })
    }

    /// Tokens in the vocabulary. A model's embedding table may have more rows.
    pub fn size(&self) -> usize {
        self.vocabulary.kinds.len()
    }

    /// An id past the vocabulary is `Unused`.
    pub fn kind(&self, id: u32) -> Kind {
        self.vocabulary.kinds.get(id as usize).copied().unwrap_or(Kind::Unused)
    }

    /// What a token stands for, which may be part of a character. A control token has its name,
    /// and an unused one nothing.
    pub fn bytes(&self, id: u32) -> &[u8] {
        if self.kind(id) == Kind::Unused { &[] } else { self.vocabulary.bytes(id) }
    }

    /// Whether a token is structure, which untrusted text never becomes: a control token, or a
    /// user-defined tag such as `</think>`.
    pub fn is_marker(&self, id: u32) -> bool {
        self.kind(id) != Kind::Unused && self.vocabulary.is_marker(id)
    }

    pub fn bos(&self) -> Option<u32> {
        self.vocabulary.bos
    }

    pub fn eos(&self) -> Option<u32> {
        self.vocabulary.eos
    }

    /// Whether the model wants a prompt to start with [`Self::bos`]. Encoding never adds it.
    pub fn adds_bos(&self) -> bool {
        self.adds_bos
    }

    /// Whether the model wants a text to end with [`Self::eos`], as some embedding models do.
    pub fn adds_eos(&self) -> bool {
        self.adds_eos
    }

    /// The ids that end a reply, ascending.
    pub fn ends(&self) -> &[u32] {
        &self.vocabulary.ends
    }

    /// User-defined tokens are always recognised, and control tokens where `special` is set.
    pub fn encode(&self, text: &str, special: bool, poll: Poll) -> Result<Vec<u32>> {
        self.encode_where(text, poll, |id, _| special || self.kind(id) == Kind::UserDefined)
    }

    /// Encodes `(text, trusted)` parts as the one text that they make, but recognises a marker only
    /// where all of it is trusted.
    pub fn encode_parts(&self, parts: &[(&str, bool)], poll: Poll) -> Result<Vec<u32>> {
        let (mut text, mut untrusted) = (String::new(), Vec::new());
        for &(part, trusted) in parts {
            if !trusted && !part.is_empty() {
                untrusted.push(text.len()..text.len() + part.len());
            }
            text.push_str(part);
        }
        self.encode_where(&text, poll, |id, place| {
            let next = untrusted.get(untrusted.partition_point(|range| range.end <= place.start));
            next.is_none_or(|range| range.start >= place.end) || !self.is_marker(id)
        })
    }

    fn encode_where(
        &self,
        text: &str,
        poll: Poll,
        allowed: impl Fn(u32, Range<usize>) -> bool,
    ) -> Result<Vec<u32>> {
        if text.len() > limits::TEXT_BYTES {
            let (size, most) = (text.len(), limits::TEXT_BYTES);
            return Err(Error::Config(format!("the text has {size} bytes; the limit is {most}")));
        }
        let mut merger = Merger::new(&self.ids, &self.ranks, &self.neighbours, poll);
        let (mut out, mut spelled) = (Vec::new(), String::new());
        for piece in self.specials.cut(text, allowed) {
            let text = match piece {
                Piece::Token(id) => {
                    out.push(id);
                    continue;
                }
                Piece::Text(range) => self.normalized(&text[range]),
            };
            match &self.cutter {
                Some(Cutter::WordPiece(cutter)) => cutter.encode(&text, &mut merger, &mut out)?,
                Some(Cutter::Unigram(cutter)) => cutter.encode(&text, &mut merger, &mut out)?,
                None => self.words.each(&text, &mut |word| {
                    spelled.clear();
                    self.spelling.write(if self.space_prefix { " " } else { "" }, &mut spelled);
                    self.spelling.write(word, &mut spelled);
                    self.encode_word(&spelled, &mut merger, &mut out)
                })?,
            }
        }
        Ok(out)
    }

    fn normalized<'a>(&self, text: &'a str) -> Cow<'a, str> {
        if self.composes && !text.is_ascii() && !is_nfc(text) {
            text.nfc().collect()
        } else {
            text.into()
        }
    }

    fn encode_word(&self, word: &str, merger: &mut Merger, out: &mut Vec<u32>) -> Result<()> {
        merger.spend(word.len())?;
        let whole = self.whole_words || self.model == Model::CharacterBpe && word.starts_with('\n');
        if whole && let Some(&id) = self.ids.get(word.as_bytes()) {
            out.push(id);
            return Ok(());
        }
        merger.merge(word, |symbol| match symbol {
            Ok(id) => out.push(id),
            Err(bytes) => out.extend(bytes.iter().filter_map(|&b| self.fallback[usize::from(b)])),
        })
    }

    /// The bytes of a whole text: without the space that encoding put before it, and without
    /// control tokens unless `special` is set.
    pub fn decode(&self, ids: &[u32], special: bool) -> Vec<u8> {
        let mut shown =
            ids.iter().filter(|&&id| special || self.kind(id) != Kind::Control).peekable();
        let prefixed =
            self.space_prefix && shown.peek().is_some_and(|&&id| self.kind(id) == Kind::Normal);
        let mut bytes = shown.flat_map(|&id| self.bytes(id)).copied().peekable();
        bytes.next_if(|&byte| prefixed && byte == b' ');
        bytes.collect()
    }
}
