//! candle's dequantizer and quantized matmul on the CPU, served over the line protocol of docs/reference/line-protocol.md.

use std::borrow::Cow;
use std::io::{self, BufRead, Write};
use std::sync::Arc;

use candle_core::quantized::{GgmlDType, QMatMul, QStorage, QTensor};
use candle_core::{Device, Module, Tensor};

/// The status word of a reply that is not `ok`, and its reason.
struct Declined(&'static str, String);

impl<E: std::error::Error> From<E> for Declined {
    fn from(error: E) -> Self {
        Declined("error", error.to_string().replace('\n', " "))
    }
}

struct Weight {
    tensor: Arc<QTensor>,
    kernel: QMatMul,
}

fn dtype(format: &str) -> Result<GgmlDType, Declined> {
    Ok(match format {
        "F32" => GgmlDType::F32,
        "F16" => GgmlDType::F16,
        "BF16" => GgmlDType::BF16,
        "Q4_0" => GgmlDType::Q4_0,
        "Q4_1" => GgmlDType::Q4_1,
        "Q5_0" => GgmlDType::Q5_0,
        "Q5_1" => GgmlDType::Q5_1,
        "Q8_0" => GgmlDType::Q8_0,
        "Q2_K" => GgmlDType::Q2K,
        "Q3_K" => GgmlDType::Q3K,
        "Q4_K" => GgmlDType::Q4K,
        "Q5_K" => GgmlDType::Q5K,
        "Q6_K" => GgmlDType::Q6K,
        _ => return Err(Declined("unsupported", format!("format {format}"))),
    })
}

fn from_hex(text: &str) -> Result<Vec<u8>, Declined> {
    let pairs = (0..text.len() / 2).map(|at| u8::from_str_radix(&text[2 * at..2 * at + 2], 16));
    Ok(pairs.collect::<Result<_, _>>()?)
}

fn to_hex(numbers: &Tensor) -> Result<String, Declined> {
    let values = numbers.flatten_all()?.to_vec1::<f32>()?;
    let bytes = values.iter().flat_map(|value| value.to_le_bytes());
    let digits = bytes.flat_map(|byte| [byte >> 4, byte & 15]);
    Ok(digits.map(|digit| b"0123456789abcdef"[digit as usize] as char).collect())
}

fn answer(header: &[&str], payload: &str, held: &mut Option<Weight>) -> Result<String, Declined> {
    let [_, operation, format, layout, out, columns, batch, ..] = *header else {
        return Err(Declined("error", "the header is too short".into()));
    };
    let (out, columns, batch): (usize, usize, usize) = (out.parse()?, columns.parse()?, batch.parse()?);
    match (operation, held.as_ref()) {
        ("hello", _) => Ok("1 1.0.0".into()),
        ("ping", _) => Ok(String::new()),
        ("weight", _) if layout == "ROW_MAJOR" => {
            let storage = QStorage::from_data(Cow::Owned(from_hex(payload)?), &Device::Cpu, dtype(format)?)?;
            let tensor = Arc::new(QTensor::new(storage, (out, columns))?);
            let kernel = QMatMul::from_arc(tensor.clone())?;
            *held = Some(Weight { tensor, kernel });
            Ok(String::new())
        }
        ("decode", Some(weight)) => to_hex(&weight.tensor.dequantize(&Device::Cpu)?),
        ("matmul", Some(weight)) => {
            let bytes = from_hex(payload)?;
            let x = bytes.chunks_exact(4).map(|b| f32::from_le_bytes([b[0], b[1], b[2], b[3]]));
            to_hex(&weight.kernel.forward(&Tensor::from_vec(x.collect(), (batch, columns), &Device::Cpu)?)?)
        }
        _ => Err(Declined("unsupported", format!("{operation} in {layout}"))),
    }
}

fn main() -> io::Result<()> {
    let (mut lines, mut stdout, mut held) = (io::stdin().lock().lines(), io::stdout().lock(), None);
    while let (Some(header), Some(payload)) = (lines.next().transpose()?, lines.next().transpose()?) {
        let header: Vec<&str> = header.split(' ').collect();
        let (status, text) = match answer(&header, &payload, &mut held) {
            Ok(result) => ("ok", result),
            Err(Declined(status, reason)) => (status, reason),
        };
        writeln!(stdout, "@layout-reply {} {status} {text}", header[0])?;
        stdout.flush()?;
    }
    Ok(())
}
