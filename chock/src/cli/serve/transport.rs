//! JSON-RPC 2.0 on standard input and output, one message a line.

use std::io::{self, BufRead, Read};
use std::sync::Mutex;

use chock_common::lock;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::messages::{Answer, Failure, Outcome, Request};

const MAX_LINE_BYTES: u64 = 16 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Envelope {
    jsonrpc: String,
    /// A request without one gets no answer.
    id: Option<Value>,
    method: String,
    params: Option<Value>,
}

#[derive(Serialize)]
struct Response<'a> {
    jsonrpc: &'static str,
    id: &'a Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    result: Option<&'a Answer>,
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<&'a Failure>,
}

fn parse(line: &[u8]) -> (Option<Value>, Outcome<Request>) {
    let envelope = match serde_json::from_slice::<Envelope>(line) {
        Ok(envelope) if envelope.jsonrpc == "2.0" => envelope,
        Ok(other) => return (other.id, Err(Failure::of_request(Failure::INVALID, "`jsonrpc` must be \"2.0\""))),
        Err(error) => {
            let code = if error.is_data() { Failure::INVALID } else { Failure::UNPARSED };
            return (
                Some(Value::Null),
                Err(Failure::of_request(code, format!("this is not one request on one line: {error}"))),
            );
        }
    };
    let mut request = json!({ "method": envelope.method });
    request["params"] = envelope.params.unwrap_or_else(|| json!({}));
    let request = serde_json::from_value(request).map_err(|error| {
        let is_unknown = error.to_string().starts_with("unknown variant");
        Failure::of_request(if is_unknown { Failure::UNKNOWN_METHOD } else { Failure::BAD_PARAMETERS }, error)
    });
    (envelope.id, request)
}

/// The next request with its id, or `None` once the client has gone.
pub fn receive(input: &mut impl BufRead) -> io::Result<Option<(Option<Value>, Outcome<Request>)>> {
    let mut line = Vec::new();
    while line.trim_ascii().is_empty() {
        line.clear();
        if input.take(MAX_LINE_BYTES).read_until(b'\n', &mut line)? == 0 {
            return Ok(None);
        }
    }
    if line.len() as u64 == MAX_LINE_BYTES && !line.ends_with(b"\n") {
        input.skip_until(b'\n')?;
        let failure =
            Failure::of_request(Failure::INVALID, "the request is over 16 MiB; send the data in parts, with `write`");
        return Ok(Some((Some(Value::Null), Err(failure))));
    }
    Ok(Some(parse(line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line))))
}

/// Blocks while the client does not read. Nothing is sent unasked, so no more can pile up than the client has asked for.
pub fn answer(id: Option<&Value>, outcome: &Outcome) {
    static TURN: Mutex<()> = Mutex::new(());
    let Some(id) = id else { return };
    let response = Response { jsonrpc: "2.0", id, result: outcome.as_ref().ok(), error: outcome.as_ref().err() };
    let mut line = serde_json::to_vec(&response).unwrap_or_default();
    line.push(b'\n');
    let _turn = lock(&TURN);
    // A client that has gone is noticed on the input.
    _ = crate::files::write_all(io::stdout(), &line);
}
