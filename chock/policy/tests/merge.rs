//! Precedence between sources, and what an untrusted one can do.

use chock_policy::{Context, Driver, HostSize, Layer, Origin, Settings, Sources, Trace};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn layer(settings: &[(&str, &str)]) -> Layer {
    let context = Context { home: None, directory: "/src".into() };
    let mut layer = Layer::default();
    for (key, value) in settings {
        layer.set(key, value, &context, Origin::flag(key)).unwrap();
    }
    layer
}

#[test]
fn a_later_source_wins_and_lists_add_up() {
    let trusted = vec![layer(&[("pids", "10"), ("files", "100"), ("read", "/a")]), layer(&[("pids", "20")])];
    let flags = layer(&[("files", "200"), ("read", "b")]);
    let policy = Settings::merge(Sources { trusted, flags, ..Sources::default() }).unwrap().to_json();
    assert_eq!((&policy["pids"], &policy["files"]), (&20.into(), &200.into()));
    assert_eq!(policy["read"], serde_json::json!(["/a", "/src/b"]));
}

#[test]
fn a_guest_is_sized_from_its_host_within_bounds() {
    let sized = |gibibytes: u64, processors| {
        let (flags, host) = (layer(&[("driver", "microvm")]), HostSize { memory_bytes: gibibytes << 30, processors });
        let limits = Settings::merge(Sources { flags, host, ..Sources::default() }).unwrap().limits();
        (limits.memory_bytes.value >> 30, limits.cpu_thousandths.unwrap().value / 1000)
    };
    assert_eq!([sized(1, 1), sized(12, 6), sized(512, 128)], [(2, 1), (6, 6), (8, 16)]);
}

#[test]
fn an_untrusted_file_narrows_and_the_rest_is_listed() {
    let untrusted = layer(&[("read", "/home"), ("pids", "9"), ("cpus", "8"), ("hide", "*.key"), ("driver", "microvm")]);
    let policy = Settings::merge(Sources { untrusted, ..Sources::default() }).unwrap();
    assert_eq!((policy.driver(), policy.pids().value, policy.hidden().count()), (Driver::Microvm, 9, 1));
    assert_eq!(policy.ignored().iter().map(|entry| entry.key.name).collect::<Vec<_>>(), ["read", "cpus"]);
}

#[test]
fn every_key_of_one_value_shows_its_default_unless_it_has_none() {
    let shown = Settings::default().to_json();
    let mut missing: Vec<_> =
        chock_policy::KEYS.iter().map(|key| key.name).filter(|key| shown[key].is_null()).collect();
    missing.sort_unstable();
    assert_eq!(
        missing,
        [
            "approve",
            "audit",
            "cpus",
            "home",
            "image",
            "keep-logs",
            "name",
            "no-project",
            "project",
            "proxy",
            "proxy-credentials",
            "timeout",
            "user"
        ]
    );
}

#[rustfmt::skip]
const SETTINGS: &[(&str, &str)] = &[
    ("driver", "native"), ("driver", "microvm"), ("trace", "off"), ("trace", "ebpf"), ("trace", "syscall"), ("in-place", "true"),
    ("in-place", "false"), ("debug", "true"), ("debug", "false"), ("toolchains", "true"), ("toolchains", "false"),
    ("read", "/r"), ("write", "/w"), ("device", "/dev/kvm"), ("env", "TOKEN"), ("hide", "x"), ("project", "/"),
    ("show", ".env"), ("credential", "*.token"),
    ("audit", "/a"), ("name", "n"), ("memory", "1g"), ("memory", "4g"), ("memory", "64g"), ("pids", "5"),
    ("pids", "50000"), ("cpus", "0.5"), ("cpus", "16"), ("disk", "1g"), ("disk", "16g"), ("disk", "1t"), ("files", "64"),
    ("files", "100000"), ("timeout", "1s"), ("timeout", "1h"), ("allow", "a.test"), ("allow", "*.b.test"),
    ("deny", "a.test"), ("publish", "3000"), ("resolve", "a.test=10.0.0.1"), ("secret", "KEY@a.test"),
    ("proxy", "http://proxy.test:3128"), ("ca-file", "/ca.pem"),
    ("approve", "prompt"), ("approve", "command:true"), ("approve-timeout", "1h"),
];

fn some_settings() -> impl Strategy<Value = Layer> {
    prop::collection::vec(prop::sample::select(SETTINGS), 0..8).prop_map(|settings| layer(&settings))
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 1000, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn an_untrusted_file_never_widens(trusted in some_settings(), untrusted in some_settings(), flags in some_settings()) {
        let sources = Sources { trusted: vec![trusted], flags, ..Sources::default() };
        // Some mixtures contradict themselves, and a refusal grants nothing.
        let (before, after) = (Settings::merge(sources.clone()), Settings::merge(Sources { untrusted, ..sources }));
        prop_assume!(after.is_ok());
        let (before, after) = (before.unwrap(), after.unwrap());
        let (old, new) = (before.to_json(), after.to_json());
        let network = ["allow", "publish", "resolve", "secret", "proxy", "ca-file"];
        let others = ["read", "write", "show", "device", "env", "project", "audit", "name", "approve", "approve-timeout"];
        for key in network.into_iter().chain(others) {
            prop_assert_eq!(&new[key], &old[key]);
        }
        prop_assert!(before.network().deny.iter().all(|rule| after.network().deny.contains(rule)));
        prop_assert!(after.hidden().count() >= before.hidden().count());
        prop_assert!(before.driver() == Driver::Native || after.driver() == Driver::Microvm);
        prop_assert!(before.trace() == Trace::Off || after.trace() != Trace::Off);
        prop_assert!(after.in_place() <= before.in_place() && after.debug() <= before.debug());
        prop_assert!(after.toolchains() <= before.toolchains());
        prop_assert!(after.memory().value <= before.memory().value && after.disk().value <= before.disk().value);
        prop_assert!(after.driver() == Driver::Microvm || after.scratch() <= before.scratch());
        prop_assert!(after.pids().value <= before.pids().value && after.files().value <= before.files().value);
        prop_assert!(before.cpus().is_none_or(|most| after.cpus().is_some_and(|cpus| cpus.value <= most.value)));
        prop_assert!(before.timeout().is_none_or(|most| after.timeout().is_some_and(|timeout| timeout <= most)));
    }
}
