//! The way to your engine. Call it in `logits`, which until then returns zeros.

mod protocol;

use protocol::Reply;

/// [tokens.len(), words] from a GGUF file or a Hugging Face folder. Add no token of your own.
fn logits(_path: &str, tokens: &[i32], words: usize) -> Vec<f32> {
    vec![0.0; tokens.len() * words]
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    protocol::serve(|request, _| {
        let (ids, path) = request.payload.split_at(4 * request.batch);
        let tokens: Vec<i32> = ids.chunks_exact(4).map(|b| i32::from_le_bytes([b[0], b[1], b[2], b[3]])).collect();
        Reply::Floats(logits(&String::from_utf8_lossy(path), &tokens, request.out))
    })
}
