//! Metadata. Arrays stay in the mapped file until they are asked for.

use std::collections::BTreeMap;
use std::sync::Arc;

use cuca_graph::Bytes;

use crate::cursor::{Cursor, within};
use crate::header::Source;
use crate::{Checked, limits, quoted};

const BYTES: [u32; 2] = [0, 1];
const STRING: u32 = 8;
const ARRAY: u32 = 9;

#[derive(Clone)]
pub enum Value {
    Integer(i128),
    Float(f64),
    Bool(bool),
    /// Bytes that are not UTF-8 become U+FFFD.
    String(String),
    Array(Array),
}

/// Scalars or strings of one type, all checked when the file was opened.
#[derive(Clone)]
pub struct Array {
    kind: u32,
    len: usize,
    bytes: Bytes,
}

impl Array {
    pub fn values(&self) -> impl Iterator<Item = Value> {
        let mut cursor = Cursor::new(&self.bytes);
        (0..self.len).map_while(move |_| scalar(&mut cursor, self.kind).ok())
    }

    /// The exact bytes of each item, where they are strings.
    fn strings(&self) -> Option<Vec<&[u8]>> {
        let mut cursor = Cursor::new(&self.bytes);
        (0..self.len).map(|_| cursor.string().ok().filter(|_| self.kind == STRING)).collect()
    }
}

fn scalar(cursor: &mut Cursor, kind: u32) -> Checked<Value> {
    Ok(match kind {
        0 => Value::Integer(u8::from_le_bytes(cursor.fixed()?).into()),
        1 => Value::Integer(i8::from_le_bytes(cursor.fixed()?).into()),
        2 => Value::Integer(u16::from_le_bytes(cursor.fixed()?).into()),
        3 => Value::Integer(i16::from_le_bytes(cursor.fixed()?).into()),
        4 => Value::Integer(cursor.u32()?.into()),
        5 => Value::Integer(i32::from_le_bytes(cursor.fixed()?).into()),
        6 => Value::Float(f32::from_le_bytes(cursor.fixed()?).into()),
        7 => Value::Bool(cursor.fixed()? != [0]),
        STRING => Value::String(String::from_utf8_lossy(cursor.string()?).into_owned()),
        ARRAY => return Err("holds an array of arrays, which is not supported".into()),
        10 => Value::Integer(cursor.u64()?.into()),
        11 => Value::Integer(i64::from_le_bytes(cursor.fixed()?).into()),
        12 => Value::Float(f64::from_le_bytes(cursor.fixed()?)),
        _ => return Err(format!("is damaged: its metadata has the unknown value type {kind}")),
    })
}

#[derive(Clone, Default)]
pub struct Metadata(BTreeMap<String, Value>);

impl Metadata {
    pub(crate) fn read(cursor: &mut Cursor, keys: usize, source: &Source) -> Checked<Self> {
        let mut entries = BTreeMap::new();
        let mut items = 0;
        for _ in 0..keys {
            let key = cursor.name()?;
            let value = match cursor.u32()? {
                ARRAY => {
                    let kind = cursor.u32()?;
                    let len = cursor.count("items in an array", limits::ARRAY_ITEMS)?;
                    items = within("array items", (items + len) as u64, limits::ARRAY_ITEMS)?;
                    let start = cursor.at;
                    for _ in 0..len {
                        match kind {
                            STRING => drop(cursor.string()?),
                            _ => drop(scalar(cursor, kind)?),
                        }
                    }
                    let bytes = Bytes::new(Arc::clone(source), start..cursor.at);
                    Value::Array(Array { kind, len, bytes })
                }
                kind => scalar(cursor, kind)?,
            };
            if entries.insert(key.to_owned(), value).is_some() {
                return Err(format!("is damaged: it has the key {} twice", quoted(key)));
            }
        }
        Ok(Self(entries))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(key, value)| (key.as_str(), value))
    }

    /// `None` where the key is absent, and an error where `pick` refuses its value.
    fn typed<'a, T>(
        &'a self,
        key: &str,
        expected: &str,
        pick: impl FnOnce(&'a Value) -> Option<T>,
    ) -> Checked<Option<T>> {
        let wrong = || format!("is damaged: `{key}` is not {expected}");
        self.0.get(key).map(|value| pick(value).ok_or_else(wrong)).transpose()
    }

    pub(crate) fn unsigned(&self, key: &str) -> Checked<Option<u64>> {
        self.typed(key, "a whole number", |value| match value {
            Value::Integer(number) => u64::try_from(*number).ok(),
            _ => None,
        })
    }

    pub(crate) fn string(&self, key: &str) -> Checked<Option<&str>> {
        self.typed(key, "a string", |value| match value {
            Value::String(text) => Some(text.as_str()),
            _ => None,
        })
    }

    pub(crate) fn flag(&self, key: &str) -> Checked<Option<bool>> {
        self.typed(key, "true or false", |value| match value {
            Value::Bool(flag) => Some(*flag),
            _ => None,
        })
    }

    pub(crate) fn strings(&self, key: &str) -> Checked<Option<Vec<&[u8]>>> {
        self.typed(key, "an array of strings", |value| match value {
            Value::Array(array) => array.strings(),
            _ => None,
        })
    }

    pub(crate) fn bytes(&self, key: &str) -> Checked<Option<&[u8]>> {
        self.typed(key, "an array of bytes", |value| match value {
            Value::Array(array) => BYTES.contains(&array.kind).then_some(&array.bytes[..]),
            _ => None,
        })
    }

    pub(crate) fn numbers(&self, key: &str) -> Checked<Option<Vec<f32>>> {
        let number = |item| match item {
            Value::Integer(number) => Some(number as f32),
            Value::Float(number) => Some(number as f32),
            _ => None,
        };
        self.typed(key, "an array of numbers", |value| match value {
            Value::Array(array) => array.values().map(number).collect(),
            _ => None,
        })
    }
}
