//! candle's quantized llama and qwen2 as an engine. They return the last token's logits, so they get one at a time.

#[path = "../../../rust/src/protocol.rs"]
mod protocol;

use candle_core::quantized::gguf_file::Content;
use candle_core::{Device, Result, Tensor};
use candle_transformers::models::{quantized_llama, quantized_qwen2};
use protocol::Reply;

fn logits(path: &str, tokens: &[u32]) -> Result<Vec<f32>> {
    let mut file = std::fs::File::open(path)?;
    let content = Content::read(&mut file)?;
    let mut forward: Box<dyn FnMut(&Tensor, usize) -> Result<Tensor>> =
        if content.metadata.contains_key("qwen2.block_count") {
            let mut model = quantized_qwen2::ModelWeights::from_gguf(content, &mut file, &Device::Cpu)?;
            Box::new(move |x, position| model.forward(x, position))
        } else {
            let mut model = quantized_llama::ModelWeights::from_gguf(content, &mut file, &Device::Cpu)?;
            Box::new(move |x, position| model.forward(x, position))
        };
    let mut all = Vec::new();
    for (position, &token) in tokens.iter().enumerate() {
        all.extend(forward(&Tensor::new(&[[token]], &Device::Cpu)?, position)?.flatten_all()?.to_vec1::<f32>()?);
    }
    Ok(all)
}

fn main() -> std::result::Result<(), Box<dyn std::error::Error>> {
    protocol::serve(|request, _| {
        let (ids, path) = request.payload.split_at(4 * request.batch);
        let tokens: Vec<u32> = ids.chunks_exact(4).map(|b| u32::from_le_bytes([b[0], b[1], b[2], b[3]])).collect();
        match logits(&String::from_utf8_lossy(path), &tokens) {
            Ok(values) => Reply::Floats(values),
            Err(error) => Reply::Error(error.to_string()),
        }
    })
}
