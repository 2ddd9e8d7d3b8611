//! Stand-ins for your converter and kernel, for Q8_0. Replace `pack` and `matmul` with calls to your own code.

mod protocol;

use protocol::{Reply, Request};

const ELEMENTS: usize = 32;
const BYTES: usize = 34; // of a block: an fp16 scale, then 32 signed codes

/// ROW_MAJOR to INPUT_BLOCK_MAJOR: block (o, b) moves to index b * out + o.
fn pack(w: &Request) -> Vec<u8> {
    let blocks = w.in_ / ELEMENTS;
    let source = |index: usize| &w.payload[(index % w.out * blocks + index / w.out) * BYTES..][..BYTES];
    (0..w.out * blocks).flat_map(source).copied().collect()
}

/// y[batch, out] from x[batch, in] and a weight in INPUT_BLOCK_MAJOR.
fn matmul(w: &Request, x: &[f32]) -> Vec<f32> {
    let mut y = vec![0.0; x.len() / w.in_ * w.out];
    for (index, block) in w.payload.chunks_exact(BYTES).enumerate() {
        let (exponent, mantissa) = (i32::from(block[1] >> 2 & 31), f32::from(block[1] & 3) * 256.0 + block[0] as f32);
        let size = if exponent == 0 { 2.0 * mantissa } else { 1024.0 + mantissa } * 2f32.powi(exponent - 25);
        let scale = if block[1] >> 7 == 1 { -size } else { size };
        for (row, values) in x.chunks_exact(w.in_).enumerate() {
            let terms = block[2..].iter().zip(&values[index / w.out * ELEMENTS..]);
            y[row * w.out + index % w.out] += scale * terms.map(|(&code, x)| f32::from(code as i8) * x).sum::<f32>();
        }
    }
    y
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    protocol::serve(|request, weight| match (request.format.as_str(), request.operation.as_str()) {
        ("Q8_0", "weight") => Reply::Done, // upload or prepack it here
        ("Q8_0", "convert") => Reply::Bytes(pack(weight)),
        ("Q8_0", "matmul") => Reply::Floats(matmul(weight, &request.floats())),
        (format, operation) => Reply::Unsupported(format!("{operation} for {format}")),
    })
}
