//! Names the things that people take for a GGUF model.

use crate::{Checked, Metadata, Role};

/// Why a file that does not start with the GGUF magic is no model.
pub fn not_gguf(bytes: &[u8]) -> String {
    let start = bytes[..bytes.len().min(256)].to_ascii_lowercase();
    let text = start.strip_prefix(b"\xef\xbb\xbf").unwrap_or(&start).trim_ascii_start();
    let starts = |prefixes: &[&str]| prefixes.iter().any(|p| text.starts_with(p.as_bytes()));
    let what = if b"GGUF".starts_with(bytes) {
        return format!("is incomplete: it has {} bytes; download it again", bytes.len());
    } else if starts(&["version https://git-lfs"]) {
        "a Git LFS pointer; run `git lfs pull` to fetch the model"
    } else if starts(&["<!doctype", "<html", "<head", "<?xml"]) {
        "an HTML page; download the file itself, from a link with /resolve/ in place of /blob/"
    } else if starts(&["lmgg", "fmgg", "tjgg", "algg"]) {
        "in the old GGML format; download the model as GGUF"
    } else if start.get(4..10) == Some(b"\0\0\0\0{\"") {
        "a safetensors file; give the folder that holds it and config.json"
    } else if starts(&["pk\x03\x04"]) {
        "a zip archive or a PyTorch checkpoint"
    } else if starts(&["{"]) {
        "JSON; for a checkpoint, give its folder"
    } else if start.iter().all(|&byte| byte == 0) {
        "blank at its start, as an incomplete download may be"
    } else {
        let first = bytes[..bytes.len().min(8)].escape_ascii();
        return format!("is not a GGUF file: it starts with `{first}`");
    };
    format!("is not a GGUF file: it is {what}")
}

pub fn check_version(version: u32) -> Checked<()> {
    match (version, version.swap_bytes()) {
        (2 | 3, _) => Ok(()),
        (_, 1..=3) => {
            Err("is a big-endian GGUF file; only little-endian ones are supported".into())
        }
        _ => Err(format!("has GGUF version {version}; versions 2 and 3 are supported")),
    }
}

/// Refuses a sound GGUF file that holds something other than what is wanted.
pub fn check_role(metadata: &Metadata, wanted: Role) -> Checked<()> {
    let kind = metadata.string("general.type")?;
    let architecture = metadata.string("general.architecture")?;
    let is_projector = matches!(kind, Some("mmproj" | "projector")) || architecture == Some("clip");
    Err(match (kind, is_projector, wanted) {
        (_, true, Role::Projector) => return Ok(()),
        (_, false, Role::Projector) => "is not a vision projector: give the model's mmproj file",
        (_, true, _) => {
            "is a vision or audio projector (mmproj), not a language model; give the model's own file"
        }
        (Some("imatrix"), ..) => "is an importance matrix for quantizing, not a model",
        (Some("adapter"), _, Role::Adapter) => return Ok(()),
        (Some("adapter"), _, Role::Model) => {
            "is a LoRA adapter, not a model; load its base model, and give this file in `adapters`"
        }
        (.., Role::Adapter) => "is not a LoRA adapter: its `general.type` is not `adapter`",
        _ => return Ok(()),
    }
    .into())
}

/// The name of a tensor type that ggml knows and cuca does not.
pub fn unsupported_format(id: u32) -> Option<&'static str> {
    Some(match id {
        9 => "Q8_1",
        15 => "Q8_K",
        24 => "I8",
        25 => "I16",
        26 => "I32",
        27 => "I64",
        28 => "F64",
        31 => "Q4_0_4_4",
        32 => "Q4_0_4_8",
        33 => "Q4_0_8_8",
        _ => return None,
    })
}
