//! The layout-conformance line protocol, version 1. Nothing here depends on the code under test.
#![allow(dead_code)] // few adapters serve every role

use std::error::Error;
use std::io::{self, BufRead, Write};

#[derive(Default)]
pub struct Request {
    pub operation: String,
    pub format: String,
    pub layout: String,
    pub out: usize,
    pub in_: usize,
    pub batch: usize,
    pub payload: Vec<u8>,
}

impl Request {
    pub fn floats(&self) -> Vec<f32> {
        self.payload.chunks_exact(4).map(|b| f32::from_le_bytes([b[0], b[1], b[2], b[3]])).collect()
    }
}

pub enum Reply {
    Done,
    Bytes(Vec<u8>),
    Floats(Vec<f32>),
    /// For `load`: the shape, outermost axis first, and the values.
    Tensor(Vec<usize>, Vec<f32>),
    Refused(String),
    Unsupported(String),
    Error(String),
}

/// `answer` gets each request and the latest `weight` request, which may be the same one.
pub fn serve(mut answer: impl FnMut(&Request, &Request) -> Reply) -> Result<(), Box<dyn Error>> {
    let mut lines = io::stdin().lock().lines();
    let mut weight = Request::default();
    while let (Some(header), Some(digits)) = (lines.next().transpose()?, lines.next().transpose()?) {
        let [sequence, operation, format, layout, out, in_, batch, ..] = header.split(' ').collect::<Vec<_>>()[..]
        else {
            return Err(format!("not a header: {header}").into());
        };
        let nibble = |digit: u8| (digit & 15) + 9 * (digit >> 6);
        let request = Request {
            operation: operation.into(),
            format: format.into(),
            layout: layout.into(),
            out: out.parse()?,
            in_: in_.parse()?,
            batch: batch.parse()?,
            payload: digits.as_bytes().chunks_exact(2).map(|d| nibble(d[0]) << 4 | nibble(d[1])).collect(),
        };
        let outcome = match operation {
            "hello" => "ok 1 1.0.0".into(),
            "ping" => "ok".into(),
            "weight" => {
                weight = request;
                spell(answer(&weight, &weight))
            }
            _ => spell(answer(&request, &weight)),
        };
        let mut replies = io::stdout().lock();
        writeln!(replies, "@layout-reply {sequence} {outcome}")?;
        replies.flush()?;
    }
    Ok(())
}

fn spell(reply: Reply) -> String {
    let float_hex = |values: Vec<f32>| hex(&values.iter().flat_map(|v| v.to_le_bytes()).collect::<Vec<_>>());
    match reply {
        Reply::Done => "ok".into(),
        Reply::Bytes(bytes) => format!("ok {}", hex(&bytes)),
        Reply::Floats(values) => format!("ok {}", float_hex(values)),
        Reply::Tensor(shape, values) => {
            format!("ok {} {}", shape.iter().map(usize::to_string).collect::<Vec<_>>().join("x"), float_hex(values))
        }
        Reply::Refused(why) => format!("refused {why}").replace('\n', " "),
        Reply::Unsupported(what) => format!("unsupported {what}").replace('\n', " "),
        Reply::Error(why) => format!("error {why}").replace('\n', " "),
    }
}

fn hex(bytes: &[u8]) -> String {
    let digit = |nibble: u8| b"0123456789abcdef"[usize::from(nibble)];
    let digits = bytes.iter().flat_map(|byte| [digit(byte >> 4), digit(byte & 15)]).collect();
    String::from_utf8(digits).expect("hex digits are ASCII")
}
