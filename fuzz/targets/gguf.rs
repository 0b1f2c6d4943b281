//! Opens any bytes as a GGUF file, reads all that it declares, and uses its tokenizer.

#![no_main]

use std::hint::black_box;

use cuca_gguf::{Gguf, Header, Tokenizer, Value};
use cuca_graph::Error;

const TEXT: &str = "<s>It's  1234 é😀\0 </think>\r\n\n<|im_end|> ab";

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let path = std::env::temp_dir().join(format!("cuca-fuzz-{}.gguf", std::process::id()));
    std::fs::write(&path, bytes).expect("the temporary folder can be written");
    let opened = Gguf::open(&path);
    if opened.is_ok() {
        // `cuca plan` reads a download's first bytes, and must not refuse what will load.
        let half = bytes[..bytes.len() / 2].to_vec();
        assert!(Header::from_start(&path, half, bytes.len() as u64).is_ok());
    }
    match opened.and_then(|file| Tokenizer::new(read_all(&file))) {
        Ok(tokenizer) => tokenize(&tokenizer, bytes),
        Err(error) => assert!(matches!(error, Error::ModelFile(_)), "{error}"),
    }
    std::fs::remove_file(path).expect("the file is closed");
});

fn read_all(file: &Gguf) -> &Gguf {
    for (_, value) in file.metadata().iter() {
        if let Value::Array(array) = value {
            black_box(array.values().count());
        }
    }
    for (_, tensor) in file.tensors() {
        let (cols, rows) = tensor.shape.split_last().expect("a tensor has an extent");
        let size = rows.iter().product::<usize>() * tensor.format.row_bytes(*cols);
        assert_eq!(tensor.bytes.len(), size);
        assert!(tensor.bytes.as_ptr().addr().is_multiple_of(8));
    }
    file
}

fn tokenize(tokenizer: &Tokenizer, file: &[u8]) {
    let exists = |&id: &u32| (id as usize) < tokenizer.size();
    assert!(tokenizer.bos().iter().chain(&tokenizer.eos()).chain(tokenizer.ends()).all(exists));
    // The file's own bytes hold its tokens, so they make a text that meets them.
    let own = String::from_utf8_lossy(file);
    let every: Vec<_> = (0..=tokenizer.size() as u32).collect();
    let spelled = tokenizer.decode(&every, true);
    let parts = [(TEXT, true), (&own, false), (&String::from_utf8_lossy(&spelled), true)];
    let poll = &|| Ok(());
    for ids in [tokenizer.encode(TEXT, false, poll), tokenizer.encode_parts(&parts, poll)] {
        let ids = ids.expect("any short text encodes");
        assert!(ids.iter().all(exists));
        black_box(tokenizer.decode(&ids, false));
    }
}
