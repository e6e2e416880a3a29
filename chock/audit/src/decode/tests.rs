use proptest::prelude::*;

use super::*;
use crate::raw::Fragments;

fn summary(number: u32, result: i32) -> [u8; Summary::SIZE] {
    Summary { call: 1, pid: 2, number, result, ..Summary::default() }.to_bytes()
}

fn decode(bytes: &[u8]) -> Result<Vec<Event>, DecodeError> {
    let mut events = Vec::new();
    Decoder::default().decode(bytes, &mut events)?;
    Ok(events.into_iter().map(|(_, event)| event).collect())
}

fn paths(bytes: &[u8]) -> Vec<String> {
    decode(bytes).unwrap().iter().map(|event| event.file_access().unwrap().path.to_string()).collect()
}

#[test]
fn interleaved_runs_are_kept_apart_and_the_kernels_copy_wins() {
    let mut out = Vec::new();
    Fragments { out: &mut out, thread: 1 }.item(role::WALKED, 0, b"/one");
    Fragments { out: &mut out, thread: 2 }.item(role::WALKED, 0, b"/two");
    Fragments { out: &mut out, thread: 1 }.item(role::FIRST, 0, b"/changed/since");
    for thread in [2, 1] {
        Fragments { out: &mut out, thread }.item(role::SUMMARY, ending::SYSCALL, &summary(2, 3));
    }
    assert_eq!(paths(&out), ["/two", "/one"]);
}

#[test]
fn only_a_leading_dot_dot_is_applied() {
    for (name, path) in [("./x//y", "/a/b/x/y"), ("../x/../y", "/a/x/../y"), ("../../../..", "/"), (".", "/a/b")] {
        let mut out = Vec::new();
        let mut run = Fragments { out: &mut out, thread: 1 };
        run.item(role::WALKED, 0, name.as_bytes());
        run.add(role::WALKED, 0, part::PARENT, b"b");
        run.add(role::WALKED, 0, part::PARENT, b"a");
        run.item(role::SUMMARY, ending::SYSCALL, &summary(2, 3));
        assert_eq!(paths(&out), [path]);
    }
}

#[test]
fn a_run_that_spans_a_loss_is_marked_as_incomplete() {
    let mut out = Vec::new();
    let mut run = Fragments { out: &mut out, thread: 1 };
    run.item(role::WALKED, 0, b"/sta");
    run.item(role::LOSS, 7, b"full");
    run.add(role::WALKED, 0, part::MORE, b"end");
    run.item(role::SUMMARY, ending::SYSCALL, &summary(2, 3));
    let events = decode(&out).unwrap();
    assert_eq!(events[0], Event::Loss { count: 7, reason: "full".into() });
    assert!(events[1].file_access().unwrap().truncated);
}

#[test]
fn runs_that_never_end_meet_a_ceiling() {
    let mut decoder = Decoder::default();
    let error = (0..1_000_000).find_map(|thread| {
        let mut out = Vec::new();
        Fragments { out: &mut out, thread }.item(role::WALKED, 0, &[b'x'; 1000]);
        decoder.decode(&out, &mut Vec::new()).err()
    });
    assert_eq!(error, Some(DecodeError::TooMuchPending));
}

#[test]
fn a_process_exits_once() {
    let mut out = Vec::new();
    for thread in [1, 2] {
        Fragments { out: &mut out, thread }.item(role::SUMMARY, ending::PROCESS_EXIT, &summary(0, 0));
    }
    assert_eq!(decode(&out).unwrap().len(), 1);
}

fn fragment() -> impl Strategy<Value = (u32, u8, u32, u8, Vec<u8>)> {
    let number = proptest::sample::select(chock_ebpf::syscalls::traced().collect::<Vec<_>>());
    let ending = (number, prop_oneof![any::<i32>(), -40..3, Just(i32::MIN)], any::<u32>(), any::<u64>());
    let ending = ending.prop_map(|(number, result, value, time)| {
        Summary { number, result, value, flags: value, time, ..Summary::default() }.to_bytes().to_vec()
    });
    let bytes = proptest::collection::vec(proptest::sample::select(&b"\0\x01\x02\n/./a\xff"[..]), 0..30);
    prop_oneof![
        4 => (0..2u32, role::WALKED..=role::ADDRESS, 0..8u32, part::START..=part::DETACHED, bytes),
        1 => (0..2u32, Just(role::SUMMARY), 1..4u32, Just(part::START), ending),
    ]
}

proptest! {
    #[test]
    fn well_framed_nonsense_gives_records_that_read_back(fragments in proptest::collection::vec(fragment(), 0..40)) {
        let mut out = Vec::new();
        for (thread, role, word, part, bytes) in fragments {
            Fragments { out: &mut out, thread }.add(role, word, part, &bytes);
        }
        for event in decode(&out)? {
            prop_assert_eq!(serde_json::from_str::<Event>(&serde_json::to_string(&event)?)?, event);
        }
    }

    #[test]
    fn a_cut_fragment_is_refused(length in 1..Head::SIZE + Summary::SIZE) {
        let mut out = Vec::new();
        Fragments { out: &mut out, thread: 1 }.item(role::SUMMARY, ending::SYSCALL, &summary(2, 0));
        prop_assert_eq!(decode(&out[..length]), Err(DecodeError::Malformed("a fragment is cut")));
    }
}
