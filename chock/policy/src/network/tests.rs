use super::*;

fn network(allow: &[&str], deny: &[&str]) -> Network {
    Network {
        allow: allow.iter().map(|text| text.parse().unwrap()).collect(),
        deny: deny.iter().map(|text| text.parse().unwrap()).collect(),
        ..Network::default()
    }
}

fn allows(network: &Network, to: &str) -> bool {
    network.judge(&to.parse().unwrap()).is_ok()
}

fn class_of(network: &Network, address: &str, own: &[IpAddr]) -> Option<AddressClass> {
    match network.vet(SocketAddr::new(address.parse().unwrap(), 443), own) {
        Ok(()) => None,
        Err(Refusal::NotPublic { class, .. }) => Some(class),
        Err(other) => panic!("{address}: {other}"),
    }
}

#[test]
fn an_empty_list_allows_nothing() {
    assert_eq!(Network::default().judge(&"ok.test:443".parse().unwrap()), Err(Refusal::Unlisted));
}

#[test]
fn rules_match_whole_labels_and_one_port() {
    let network = network(&["ok.test", "*.wild.test:8080"], &[]);
    for to in ["ok.test:443", "OK.Test.:443", "a.wild.test:8080", "a.b.wild.test:8080"] {
        assert!(allows(&network, to), "{to}");
    }
    for to in ["notok.test:443", "ok.test.x.test:443", "a.ok.test:443", "ok.test:80"] {
        assert!(!allows(&network, to), "{to}");
    }
    for to in ["wild.test:8080", "awild.test:8080", "a.wild.test:443"] {
        assert!(!allows(&network, to), "{to}");
    }
}

#[test]
fn a_deny_rule_wins_in_every_spelling_and_without_a_port_on_every_port() {
    let network = network(&["*.ok.test", "*.ok.test:80"], &["BAD.ok.test.", "half.ok.test:80"]);
    for to in ["bad.ok.test:443", "Bad.OK.test.:80", "half.ok.test:80"] {
        assert!(matches!(network.judge(&to.parse().unwrap()), Err(Refusal::Denied(_))), "{to}");
    }
    assert!(allows(&network, "half.ok.test:443"));
}

#[test]
fn a_denied_range_is_denied_however_the_address_is_wrapped() {
    let network = network(&["ok.test"], &["203.0.113.0/24"]);
    for address in ["203.0.113.9", "::ffff:203.0.113.9", "64:ff9b::203.0.113.9", "2002:cb00:7109::1"] {
        let to = SocketAddr::new(address.parse().unwrap(), 443);
        assert!(matches!(network.vet(to, &[]), Err(Refusal::Denied(_))), "{address}");
        assert!(network.vet_pinned(to).is_err(), "{address}");
    }
}

#[test]
fn odd_hosts_do_not_parse() {
    let long_label = "a".repeat(64);
    let long_name = "a.".repeat(127) + "a";
    let control = ["", ".", "a..b", "a.b..", "-a.test", "ok.test\0.x.test", "ok.test\n", "ok test", "a@ok.test"];
    let unicode = ["ok\u{3002}test", "\u{43e}k.test", "\u{212a}.test"];
    let numeric = ["127.1", "2130706433", "0x7f000001", "0X7F.1", "0177.0.0.1", "1.2.3.4.", "1.2.3.256", "a.0x"];
    let six = ["[fe80::1%eth0]", "[::1", "[ok.test]", "[1.2.3.4]"];
    for text in [&control[..], &unicode, &numeric, &six, &[&long_label, &long_name]].concat() {
        let error = text.parse::<Host>().expect_err(text).to_string();
        assert!(error.contains("; ") && !error.contains(['\0', '\n']), "{error}");
    }
}

#[test]
fn bad_rules_say_how_to_write_them() {
    for (text, remedy) in [
        ("https://ok.test", "only its host and port"),
        ("*", "*.example.com"),
        ("a*.test", "*.example.com"),
        ("ok.test:0", "1 to 65535"),
        ("ok.test:+1", "1 to 65535"),
        ("ok.test/path", "10.0.0.0/8"),
        ("010.0.0.0/8", "10.0.0.0/8"),
        ("10.0.0.1/8", "first address"),
        ("::1:443", "brackets"),
        ("@nmp", "@npm"),
    ] {
        let error = text.parse::<Allow>().expect_err(text).to_string();
        assert!(error.contains(remedy), "{error}");
    }
}

#[test]
fn values_print_as_they_parse() {
    for text in ["ok.test", "*.ok.test:80", "10.0.0.0/8:5432", "[fd00::/8]:22", "[::1]", "[::1]:80", "@pypi"] {
        assert_eq!(text.parse::<Allow>().unwrap().to_string(), text);
    }
    assert_eq!("[::ffff:1.2.3.4]:80".parse::<Destination>().unwrap().to_string(), "1.2.3.4:80");
    assert_eq!("A.test=[::1]".parse::<Pin>().unwrap().to_string(), "a.test=::1");
    assert_eq!("http://proxy.test:3128/".parse::<ProxyUrl>().unwrap().to_string(), "http://proxy.test:3128");
}

#[test]
fn every_preset_is_a_list_of_exact_names() {
    for name in Preset::names() {
        let preset: Preset = format!("@{name}").parse().unwrap();
        assert!(!preset.rules().is_empty());
        assert!(preset.rules().iter().all(|rule| matches!(rule.hosts, Hosts::One(Host::Name(_)))), "{name}");
    }
    assert!(allows(&network(&["@pypi"], &[]), "pypi.org:443"));
}

#[test]
fn special_addresses_are_classified() {
    use AddressClass::*;
    let own = ["203.0.113.5".parse().unwrap()];
    for (class, addresses) in [
        (Some(Loopback), &["127.0.0.1", "127.9.9.9", "::1", "::ffff:127.0.0.1", "64:ff9b::7f00:1"][..]),
        (Some(Private), &["10.0.0.1", "172.31.255.255", "192.168.1.1", "100.64.0.1", "fd12::1", "2002:a00:1::"]),
        (Some(LinkLocal), &["169.254.0.1", "fe80::1"]),
        (Some(Metadata), &["169.254.169.254", "::ffff:169.254.169.254", "fd00:ec2::254", "168.63.129.16"]),
        (Some(Reserved), &["0.0.0.0", "::", "::127.0.0.1", "224.0.0.1", "255.255.255.255", "ff02::1", "2001::1"]),
        (Some(Own), &["203.0.113.5", "::ffff:203.0.113.5"]),
        (None, &["203.0.113.6", "172.32.0.1", "2001:db8::1", "64:ff9b::203.0.113.6"]),
    ] {
        for address in addresses {
            assert_eq!(class_of(&Network::default(), address, &own), class, "{address}");
        }
    }
}

#[test]
fn only_a_narrow_rule_opens_a_special_address() {
    let own = ["10.0.0.5".parse().unwrap()];
    let network = network(&["0.0.0.0/0", "10.0.0.0/8", "169.254.0.0/16", "192.168.0.7", "172.16.0.1:80"], &[]);
    for open in ["10.1.2.3", "169.254.0.1", "192.168.0.7"] {
        assert_eq!(class_of(&network, open, &own), None, "{open}");
    }
    for closed in ["127.0.0.1", "192.168.0.8", "169.254.169.254", "10.0.0.5", "172.16.0.1"] {
        assert!(class_of(&network, closed, &own).is_some(), "{closed}");
    }
}

#[test]
fn a_secret_allows_its_host_and_a_pin_allows_nothing() {
    let network = Network {
        secrets: vec!["KEY@api.test".parse().unwrap()],
        resolve: vec!["db.test=10.0.0.1".parse().unwrap()],
        ..Network::default()
    };
    assert!(allows(&network, "api.test:443"));
    assert!(!allows(&network, "api.test:80") && !allows(&network, "db.test:443"));
}

#[test]
fn errors_do_not_repeat_what_may_be_a_value() {
    for error in [
        "KEY=hunter2@api.test".parse::<Secret>().unwrap_err(),
        "hunter2".parse::<Secret>().unwrap_err(),
        "http://me:hunter2@proxy.test".parse::<ProxyUrl>().unwrap_err(),
    ] {
        assert!(!error.to_string().contains("hunter2"), "{error}");
    }
    assert!("KEY@*.test".parse::<Secret>().is_err() && "KEY@10.0.0.1".parse::<Secret>().is_err());
}

#[test]
fn request_rules_match_segments_and_no_ambiguous_path() {
    let rule: RequestRule = "GET a.test/repos/*/issues/**".parse().unwrap();
    for path in ["/repos/a/issues", "/repos/a/issues/", "/repos/a/issues/1/comments"] {
        assert!(rule.matches("GET", path) && !rule.matches("POST", path), "{path}");
    }
    for tail in ["x", "/../keys", "/%2E%2e/keys", "/..;/keys", "/a%2fb", "/..\\keys", "//x"] {
        assert!(!rule.matches("GET", &format!("/repos/a/issues{tail}")), "{tail}");
    }
    let exact: RequestRule = "* a.test/v1/messages".parse().unwrap();
    assert!(exact.matches("PUT", "/v1/messages") && !exact.matches("PUT", "/v1/messages/1"));
    for text in ["a/v1", "get a/v1", "GET a", "GET /v1", "GET a/v1*", "GET a/**/a", "GET a/a?b", "GET https://a/b"] {
        assert!(text.parse::<RequestRule>().is_err(), "{text}");
    }
}

fn merged(flags: &[(&str, &str)], untrusted: &[(&str, &str)]) -> Result<crate::Settings, crate::Error> {
    let layer = |settings: &[(&str, &str)]| {
        let context = crate::Context { home: None, directory: "/src".into() };
        let mut layer = crate::Layer::default();
        for (key, value) in settings {
            layer.set(key, value, &context, crate::Origin::flag(key)).unwrap();
        }
        layer
    };
    crate::Settings::merge(crate::Sources { flags: layer(flags), untrusted: layer(untrusted), ..Default::default() })
}

const EVERY_KEY: &[(&str, &str)] = &[
    ("allow", "@pypi"),
    ("deny", "bad.test"),
    ("resolve", "api.test=10.0.0.1"),
    ("publish", "3000"),
    ("secret", "KEY@api.test"),
    ("secret-from", "KEY=command:vault read hunter2"),
    ("secret-request", "GET api.test/v1/**"),
    ("proxy", "http://proxy.test:3128"),
    ("proxy-credentials", "file:proxy.txt"),
    ("no-proxy", "*.corp.test"),
    ("ca-file", "corp.pem"),
];

#[test]
fn an_untrusted_file_can_only_deny() {
    assert_eq!(merged(&[], EVERY_KEY).unwrap().network(), network(&[], &["bad.test"]));
}

#[test]
fn a_stored_policy_keeps_the_network_and_a_shown_one_spells_out_presets_but_not_commands() {
    let policy = merged(EVERY_KEY, &[]).unwrap();
    let stored = crate::Layer::from_file("/p.toml".as_ref(), policy.to_toml().as_bytes(), None).unwrap();
    let reloaded = crate::Settings::merge(crate::Sources { trusted: vec![stored], ..Default::default() }).unwrap();
    assert_eq!(reloaded.network(), policy.network());
    assert_eq!(policy.to_json()["allow"], serde_json::json!(["pypi.org", "files.pythonhosted.org"]));
    assert!(!policy.to_json().to_string().contains("hunter2"));
}

#[test]
fn a_shown_command_has_only_a_program_that_comes_first() {
    let shown = |line: &str| super::Source::Command(line.into()).shown();
    assert_eq!(shown("$HOME/bin/get-token hunter2"), "command:$HOME/bin/get-token ...");
    for line in
        ["PASS='my hunter2' get", "PASS=my\\ hunter2 get", "PASS=$(echo hunter2) get", "get<<<hunter2", "'get'hunter2"]
    {
        assert_eq!(shown(line), "command:...", "{line}");
    }
}

#[test]
fn settings_that_contradict_each_other_are_refused() {
    for (flags, cause) in [
        (&[("allow", "localhost:3000"), ("publish", "3000")][..], "loop"),
        (&[("secret", "KEY@api.test"), ("env", "KEY")], "would show"),
        (&[("secret", "KEY@api.test"), ("secret-from", "KEY=env:OTHER"), ("env", "OTHER")], "would show"),
        (&[("secret-from", "KEY=env:OTHER")], "no secret"),
        (&[("secret", "KEY@api.test"), ("secret-request", "GET typo.test/")], "no secret"),
        (&[("proxy-credentials", "env:LOGIN")], "no proxy"),
    ] {
        let error = merged(flags, &[]).unwrap_err().to_string();
        assert!(error.contains(cause), "{error}");
    }
}
