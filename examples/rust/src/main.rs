//! Answers the kit's requests with the engine.

mod engine;
mod protocol;

use engine::{Format, Weight};
use protocol::{Reply, Request};

fn answer(request: &Request, held: &Request) -> Reply {
    let Some(format) = Format::named(&request.format) else {
        return Reply::Unsupported(request.format.clone());
    };
    match (request.operation.as_str(), Weight::new(format, held.out, held.in_, &held.payload)) {
        (_, Err(why)) => Reply::Refused(why),
        ("weight", _) => Reply::Done,
        ("convert", Ok(weight)) => Reply::Bytes(weight.pack()),
        ("matmul", Ok(weight)) => Reply::Floats(weight.matmul(&request.floats(), request.batch)),
        (other, _) => Reply::Unsupported(other.into()),
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    protocol::serve(answer)
}
