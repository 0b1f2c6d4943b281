//! For `#[serde(with)]`: a long list of numbers as its bytes, and not as an item for each.
//! The bytes are little-endian, as on every machine that cuca runs on.

use std::fmt;

use bytemuck::Pod;
use serde::de::{Error, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

pub fn serialize<T: Pod, S: Serializer>(numbers: &[T], to: S) -> Result<S::Ok, S::Error> {
    to.serialize_bytes(bytemuck::cast_slice(numbers))
}

pub fn deserialize<'a, T: Pod, D: Deserializer<'a>>(from: D) -> Result<Vec<T>, D::Error> {
    from.deserialize_bytes(Reader(vec![]))
}

struct Reader<T>(Vec<T>);

impl<T: Pod> Visitor<'_> for Reader<T> {
    type Value = Vec<T>;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("the bytes of whole numbers or floats")
    }

    fn visit_bytes<E: Error>(mut self, bytes: &[u8]) -> Result<Vec<T>, E> {
        if !bytes.len().is_multiple_of(size_of::<T>()) {
            return Err(E::invalid_length(bytes.len(), &self));
        }
        self.0.resize(bytes.len() / size_of::<T>(), T::zeroed());
        bytemuck::cast_slice_mut(&mut self.0).copy_from_slice(bytes);
        Ok(self.0)
    }
}

/// For a list that lies inside another type, where no attribute reaches it.
#[derive(Deserialize, Serialize)]
#[serde(transparent, bound = "T: Pod")]
pub struct AsBytes<T>(#[serde(with = "crate::as_bytes")] pub Vec<T>);

/// For a draw's mask.
pub(crate) mod shared {
    use std::sync::Arc;

    use super::*;

    type Words = Option<Arc<[u32]>>;

    pub fn serialize<S: Serializer>(words: &Words, to: S) -> Result<S::Ok, S::Error> {
        words.as_ref().map(|words| AsBytes(words.to_vec())).serialize(to)
    }

    pub fn deserialize<'a, D: Deserializer<'a>>(from: D) -> Result<Words, D::Error> {
        Ok(Option::<AsBytes<u32>>::deserialize(from)?.map(|words| words.0.into()))
    }
}
