//! A small engine: a converter from ROW_MAJOR to INPUT_BLOCK_MAJOR, and a kernel that reads the result.

/// A mistake to switch on, to see what the kit says about it.
fn fault(name: &str) -> bool {
    std::env::var("EXAMPLE_FAULT").is_ok_and(|chosen| chosen == name)
}

#[derive(Clone, Copy)]
pub struct Format {
    elements: usize,
    bytes: usize,
    decode: fn(&[u8], &mut [f32]),
}

impl Format {
    pub fn named(name: &str) -> Option<Format> {
        match name {
            "Q4_0" => Some(Format { elements: 32, bytes: 18, decode: decode_q4_0 }),
            "Q8_0" => Some(Format { elements: 32, bytes: 34, decode: decode_q8_0 }),
            "Q4_K" => Some(Format { elements: 256, bytes: 144, decode: decode_q4_k }),
            _ => None,
        }
    }
}

pub struct Weight<'a> {
    format: Format,
    out: usize,
    blocks: usize,
    data: &'a [u8],
}

impl<'a> Weight<'a> {
    pub fn new(format: Format, out: usize, in_: usize, data: &'a [u8]) -> Result<Self, String> {
        let blocks = in_ / format.elements;
        if blocks * format.elements != in_ {
            return Err("a row ends inside a block".into());
        }
        if data.len() != out * blocks * format.bytes {
            return Err(format!("{} bytes, not {}", data.len(), out * blocks * format.bytes));
        }
        Ok(Weight { format, out, blocks, data })
    }

    fn block(&self, index: usize) -> &[u8] {
        &self.data[index * self.format.bytes..][..self.format.bytes]
    }

    pub fn pack(&self) -> Vec<u8> {
        let moved = self.move_blocks();
        if fault("permuted-twice") {
            return Weight { data: &moved, ..*self }.move_blocks();
        }
        moved
    }

    fn move_blocks(&self) -> Vec<u8> {
        let mut packed = Vec::with_capacity(self.data.len());
        for b in 0..self.blocks {
            for o in 0..self.out {
                packed.extend_from_slice(self.block(o * self.blocks + b));
            }
        }
        packed
    }

    /// y[batch, out] = x[batch, in] times the transpose of this weight.
    pub fn matmul(&self, x: &[f32], batch: usize) -> Vec<f32> {
        let (out, blocks, width) = (self.out, self.blocks, self.format.elements);
        let row_major = fault("wrong-layout");
        let rows = if fault("unwritten-rows") { out - out % 4 } else { out };
        let first = if fault("batch-rows") { batch - 1 } else { 0 };
        let (mut y, mut values) = (vec![0.0; batch * out], vec![0.0; width]);
        for b in 0..blocks {
            for o in 0..rows {
                (self.format.decode)(self.block(if row_major { o * blocks + b } else { b * out + o }), &mut values);
                for row in first..batch {
                    let part = &x[(row * blocks + b) * width..][..width];
                    y[row * out + o] += values.iter().zip(part).map(|(w, x)| w * x).sum::<f32>();
                }
            }
        }
        y
    }
}

/// Scales are finite, so the top exponent needs no case of its own.
fn f16(field: &[u8]) -> f32 {
    let half = u32::from(u16::from_le_bytes([field[0], field[1]]));
    let size = match half & 0x7FFF {
        subnormal @ 0..=0x3FF => subnormal as f32 / (1 << 24) as f32,
        normal => f32::from_bits((normal << 13) + ((127 - 15) << 23)),
    };
    f32::from_bits(size.to_bits() | (half >> 15) << 31)
}

/// Value `i` of `plane(field, 4, run)`.
fn nibble(field: &[u8], run: usize, i: usize) -> f32 {
    f32::from((field[i / (2 * run) * run + i % run] >> (i % (2 * run) / run * 4)) & 15)
}

fn decode_q4_0(block: &[u8], values: &mut [f32]) {
    let scale = f16(block);
    for (i, value) in values.iter_mut().enumerate() {
        *value = scale * (nibble(&block[2..], 16, i) - 8.0);
    }
}

fn decode_q8_0(block: &[u8], values: &mut [f32]) {
    let scale = f16(block);
    for (value, &code) in values.iter_mut().zip(&block[2..]) {
        *value = scale * f32::from(code as i8);
    }
}

fn decode_q4_k(block: &[u8], values: &mut [f32]) {
    let (scale, min, s) = (f16(block), f16(&block[2..]), &block[4..16]);
    let mut sub = [0; 16];
    for j in 0..4 {
        sub[j] = s[j] & 63;
        sub[4 + j] = (s[j + 8] & 15) | (s[j] >> 6) << 4;
        sub[8 + j] = s[j + 4] & 63;
        sub[12 + j] = (s[j + 8] >> 4) | (s[j + 4] >> 6) << 4;
    }
    for (i, value) in values.iter_mut().enumerate() {
        *value = scale * f32::from(sub[i / 32]) * nibble(&block[16..], 32, i) - min * f32::from(sub[8 + i / 32]);
    }
}
