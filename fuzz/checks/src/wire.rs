//! What the inside sends on the control stream, and the tracer's events within it.

use chock_audit::{Decoder, Event};
use chock_wire::{Channel, FromKeeper, ToKeeper};

/// The messages, and whether the stream then broke the protocol.
fn receive(stream: &[u8], piece_bytes: usize) -> (Vec<FromKeeper>, bool) {
    let (mut channel, mut messages) = (Channel::<ToKeeper, FromKeeper>::default(), Vec::new());
    (0..3).for_each(|call| channel.send(&ToKeeper::Kill(call)).unwrap());
    for piece in stream.chunks(piece_bytes) {
        channel.mark_written(channel.unwritten().len().min(piece_bytes));
        channel.feed(piece);
        loop {
            match channel.receive() {
                Ok(Some(message)) => messages.push(message),
                Ok(None) => break,
                Err(_) => return (messages, true),
            }
        }
    }
    (messages, false)
}

/// How the stream is cut makes no difference, and whatever is decoded can be logged and read back.
pub fn wire_frames(data: &[u8]) {
    let whole = receive(data, usize::MAX);
    assert_eq!(whole, receive(data, 7));
    let framed = whole.0.iter().filter_map(|it| if let FromKeeper::Events(raw) = it { Some(&raw[..]) } else { None });
    // The bare input too, so that a change to an event need not mend the lengths around it.
    for batches in [framed.collect(), vec![data]] {
        let (mut decoder, mut events) = (Decoder::default(), Vec::new());
        let _may_be_malformed = batches.into_iter().try_for_each(|raw| decoder.decode(raw, &mut events));
        for (_, mut event) in events {
            let written = serde_json::to_string(&event).unwrap();
            // The tag only joins a connection's records, and is the one field that the log leaves out.
            if let Event::Connect(access) | Event::Bind(access) | Event::Send(access) = &mut event {
                access.tag = None;
            }
            crate::assert_inert(&written);
            assert_eq!(serde_json::from_str::<Event>(&written).unwrap(), event);
        }
    }
}
