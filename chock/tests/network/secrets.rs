//! A secret reaches its host, and nothing else.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::FileExt;
use std::process::Stdio;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use chock_testkit::Case;
use chock_testkit::Need::{Program, Root};

use crate::broker::brokers;
use crate::common::{EVERY_RIG, NATIVE, Ran, Rig, Scene, on, text};
use crate::server::{Server, WEBSOCKET_CLIENT, pinned, strs};

const VALUE: &str = "canary-4f9a1c7e55d0b3";
const UNRELATED: &str = "canary-of-another-sandbox";
const SECRET: &str = "--secret=KEY@ok.test:PORT";

pub fn cases() -> Vec<Vec<Case>> {
    let curl = &[Program("curl")];
    vec![
        on(NATIVE, "secrets::are_swapped_and_their_echo_is_scrubbed", &[Program("curl"), Program("python3")], swapped),
        crate::common::slow(on(EVERY_RIG, "secrets::keep_working_in_a_fork", curl, in_a_fork)),
        on(&[Rig::Native], "secrets::go_to_no_other_host_and_never_in_clear", curl, go_nowhere_else),
        on(&[Rig::Native], "secrets::go_to_no_server_that_fails_verification", curl, unverified),
        on(&[Rig::Native], "secrets::request_rules_narrow_their_host", curl, request_rules),
        on(&[Rig::Native], "secrets::come_from_a_variable_a_file_or_a_command", curl, sources),
        on(
            EVERY_RIG,
            "secrets::are_in_no_memory_but_the_supervisor_s_and_the_broker_s",
            &[Program("curl"), Root],
            in_no_memory,
        ),
    ]
}

/// Whatever else a test checks, the value is in no output and in none of chock's files.
fn run(scene: &Scene, flags: &[String], script: &str) -> Result<Ran> {
    let ran = Ran::of(scene.command(&strs(flags), script).env("KEY", VALUE))?;
    ensure!(!format!("{ran:?}").contains(VALUE), "{ran:?}");
    let found = Ran::of(std::process::Command::new("grep").args(["-rl", VALUE]).arg(&scene.state))?;
    ensure!(found.status == 1, "{found:?}");
    Ok(ran)
}

fn in_a_fork(scene: &Scene) -> Result<()> {
    let server = Server::start(scene)?;
    let flags = server.flags(&[SECRET]).iter().map(|flag| format!("'{flag}' ")).collect::<String>();
    scene.script(&format!(
        r#"others=copy; KEY={VALUE} start box {flags}; inside 'echo $KEY >~/stored'; chock fork box copy; chock rm -f box
        chock exec copy -- sh -c 'curl -fsS -H "Authorization: Bearer $(cat ~/stored)" https://ok.test:$PORT/echo'
        fails grep -rl {VALUE} "$CHOCK_HOME/sandboxes""#
    ))?;
    ensure!(server.seen().iter().any(|request| request.ends_with(VALUE)), "{:?}", server.seen());
    Ok(())
}

fn swapped(scene: &Scene) -> Result<()> {
    let server = Server::start(scene)?;
    scene.file("client.py", WEBSOCKET_CLIENT)?;
    let script = r#"set -e; at=https://ok.test:$PORT
        for version in --http1.1 --http2; do
            curl -sS $version -H "Authorization: Bearer $KEY" -w '%header{x-echo}\n' $at/echo $at/echo
            curl -sS $version -u "me:$KEY" $at/echo
            head -c 3000000 /dev/zero | curl -sS $version -T - $at/count
            curl -sSN $version -H "X-Api-Key: $KEY" $at/stream | { read first; curl -sS $version $at/release; cat; }
            curl -sS $version -H "X-Api-Key: $KEY" -o /dev/null -w '%{http_code}\n' $at/compressed
        done
        python3 client.py tls $KEY"#;
    let printed = run(scene, &server.flags(&[SECRET]), script)?.ok()?;
    let mask = "*".repeat(VALUE.len());
    let basic = format!("Basic {}", BASE64_STANDARD.encode(format!("me:{VALUE}")));
    let once = format!("Bearer {mask}\n").repeat(4) + &format!("Basic bWU6{}\n3000000\n{mask}\n502\n", "*".repeat(28));
    ensure!(printed == format!("{once}{once}ping {mask}\n"), "{printed}");
    let seen = server.seen();
    for version in ["HTTP/1.1", "HTTP/2.0"] {
        for request in [format!("/echo Bearer {VALUE}"), format!("/echo {basic}"), format!("/stream {VALUE}")] {
            ensure!(seen.contains(&format!("{version} GET {request}")), "{seen:?}");
        }
    }
    Ok(())
}

fn go_nowhere_else(scene: &Scene) -> Result<()> {
    let server = Server::start(scene)?;
    let script = r#"get() { curl -s -o /dev/null -H "X-Api-Key: $KEY" -w '%{http_code} ' "$@"; }
        get -L "https://ok.test:$PORT/redirect?https://other.test:$PORT/hello"
        get -H "X-Api-Key: $KEY" http://ok.test:$PORT/clear
        get --http1.1 -H 'Host: other.test' https://ok.test:$PORT/fronted
        get --http2 -H 'Host: other.test' https://ok.test:$PORT/fronted
        get -k --connect-to other.test::ok.test: https://other.test:$PORT/fronted
        echo $KEY"#;
    // The other host has a secret of its own in one run, and none in the other.
    for other in [
        &["--allow=other.test:PORT"][..],
        &["--secret=OWN@other.test:PORT", "--secret-from=OWN=command:echo own-value"],
    ] {
        let before = server.seen().len();
        let printed = run(scene, &server.flags(&[&[SECRET], other].concat()), script)?.ok()?;
        let placeholder = printed.trim().strip_prefix("200 000 403 403 000 ").context(printed.clone())?;
        let expected = [format!("HTTP/2.0 GET /redirect {VALUE}"), format!("HTTP/2.0 GET /hello {placeholder}")];
        ensure!(server.seen()[before..] == expected, "{:?}", server.seen());
    }
    Ok(())
}

fn unverified(scene: &Scene) -> Result<()> {
    let server = Server::start(scene)?;
    let script = r#"! curl -sk -H "X-Api-Key: $KEY" https://$HOST:$PORT/hello"#;
    run(scene, &pinned(server.port, &[SECRET, "--env=HOST=ok.test"]), script)?.failed(0, &["verify", "--ca-file"])?;
    let misnamed = ["--secret=KEY@third.test:PORT", "--resolve=third.test=127.0.0.1", "--env=HOST=third.test"];
    run(scene, &server.flags(&misnamed), script)?.failed(0, &["not valid for name"])?;
    ensure!(server.seen().is_empty(), "{:?}", server.seen());
    Ok(())
}

fn request_rules(scene: &Scene) -> Result<()> {
    let server = Server::start(scene)?;
    let flags =
        server.flags(&[SECRET, "--secret-request=GET ok.test:PORT/hello", "--secret-request=* ok.test:PORT/v1/**"]);
    let script = r#"at=https://ok.test:$PORT; get() { curl -s -o /dev/null --path-as-is -w '%{http_code} ' "$@"; }
        get "$at/hello?query"; get -X PUT $at/v1/a/b; get -X DELETE $at/hello; get $at/v1/../echo
        get -H 'X-HTTP-Method-Override: DELETE' $at/hello"#;
    let ran = run(scene, &flags, script)?
        .failed(0, &[&format!("--secret-request 'DELETE ok.test:{}/hello'", server.port)])?;
    ensure!(ran.stdout == "200 404 403 403 403 " && server.seen().len() == 2, "{ran:?}");
    ensure!(
        scene.log()?.iter().filter(|record| record["source"] == "broker" && record["outcome"] == "denied").count() == 3
    );
    Ok(())
}

fn sources(scene: &Scene) -> Result<()> {
    let server = Server::start(scene)?;
    let file = scene.file(scene.top.join("key"), format!("{VALUE}\r\n"))?;
    for source in ["env:KEY".into(), format!("file:{}", text(&file)), format!("command:cat {}", text(&file))] {
        let flags = server.flags(&["--secret=TOKEN@ok.test:PORT", &format!("--secret-from=TOKEN={source}")]);
        run(scene, &flags, r#"env; curl -sS -H "X-Api-Key: $TOKEN" https://ok.test:$PORT/hello"#)?.ok()?;
    }
    ensure!(server.seen() == vec![format!("HTTP/2.0 GET /hello {VALUE}"); 3], "{:?}", server.seen());
    Ok(())
}

pub fn descendants(pid: u32) -> Result<Vec<u32>> {
    let parent_of = |process: &u32| {
        let stat = fs::read_to_string(format!("/proc/{process}/stat")).ok()?;
        stat.rsplit_once(") ")?.1.split(' ').nth(1)?.parse::<u32>().ok()
    };
    let all = fs::read_dir("/proc")?.flatten().filter_map(|entry| entry.file_name().to_str()?.parse().ok());
    let mut found = Vec::new();
    for child in all.filter(|process| parent_of(process) == Some(pid)) {
        found.push(child);
        found.extend(descendants(child)?);
    }
    Ok(found)
}

/// Whether each text is in the pages that a process has written, which for a monitor include the guest's.
fn holds(pid: u32, texts: [&str; 2]) -> Result<[bool; 2]> {
    const PAGE: u64 = 4096;
    const PRESENT_OR_SWAPPED: u8 = 0xc0;
    let (memory, pagemap) = (File::open(format!("/proc/{pid}/mem"))?, File::open(format!("/proc/{pid}/pagemap"))?);
    let mut pages = Vec::new();
    for mapping in fs::read_to_string(format!("/proc/{pid}/maps"))?.lines().filter(|line| line.contains(" rw")) {
        let mut bounds = mapping.split(['-', ' ']).map(|hex| u64::from_str_radix(hex, 16));
        let (start, end) = (bounds.next().context("no start")??, bounds.next().context("no end")??);
        let mut entries = vec![0; usize::try_from((end - start) / PAGE * 8)?];
        pagemap.read_exact_at(&mut entries, start / PAGE * 8)?;
        for (_, index) in entries.chunks(8).zip(0..).filter(|(entry, _)| entry[7] & PRESENT_OR_SWAPPED != 0) {
            let mut page = [0; 4096];
            if memory.read_exact_at(&mut page, start + index * PAGE).is_ok() {
                pages.extend_from_slice(&page);
            }
        }
    }
    Ok(texts.map(|text| memchr::memmem::find(&pages, text.as_bytes()).is_some()))
}

fn in_no_memory(scene: &Scene) -> Result<()> {
    let server = Server::start(scene)?;
    let script = r#"echo "$(curl -sS -H "X-Api-Key: $KEY" https://ok.test:$PORT/echo) $KEY"; read end; true"#;
    let mut command = scene.command(&strs(&server.flags(&[SECRET, "--trace=off"])), script);
    let mut chock =
        command.env("KEY", VALUE).env("UNRELATED", UNRELATED).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
    let mut search = || {
        let line = BufReader::new(chock.stdout.take().context("no output")?).lines().next().context("no line")??;
        let (echo, placeholder) = line.split_once(' ').context("no placeholder")?;
        ensure!(echo == "*".repeat(VALUE.len()) && server.seen() == [format!("HTTP/2.0 GET /echo {VALUE}")], "{line}");
        ensure!(holds(chock.id(), [VALUE, placeholder])? == [true, true], "the search is blind to the supervisor");
        let broker = *brokers(&chock)?.first().context("there is no broker")?;
        ensure!(holds(broker, [VALUE, UNRELATED])? == [true, false], "the broker has too little or too much");
        let inside = descendants(chock.id())?
            .into_iter()
            .filter(|pid| *pid != broker)
            .map(|pid| holds(pid, [VALUE, placeholder]));
        let inside = inside.collect::<Result<Vec<_>>>()?;
        ensure!(inside.iter().any(|[_, placeholder]| *placeholder), "the search is blind to the sandbox");
        ensure!(inside.iter().all(|[value, _]| !value), "the value is in a process: {inside:?}");
        Ok(())
    };
    let searched = search();
    ensure!(chock.wait()?.success());
    searched
}
