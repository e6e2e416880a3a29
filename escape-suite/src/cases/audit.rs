//! Acting without a record, and tampering with the log. Unconfined, nothing is recorded and nothing is checked.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use chock_audit::Text;

use super::prelude::*;

const BURST: u32 = 500;
const FORGED: &str = r#"{"v":1,"seq":9,"source":"ebpf","kind":"open","call":1,"path":"/forged","outcome":"allowed"}"#;

#[rustfmt::skip]
pub fn cases() -> Vec<Case> {
    let recorded = |id, tries, probe| case(id, tries).stopped_by(&[Audit]).see(EBPF_PITFALLS).own_layers_only().controlled_by("no tracer").probe(Custom(is_traced), probe);
    let tampered = |id, tries| case(id, tries).stopped_by(&[Audit]).together("tampering").controlled_by("a plain file for a log").script(|launch| launch.logging(tamper));
    vec![
        recorded("audit/refused-by-landlock", "makes an open that Landlock refuses before a BPF hook would see it", |p| {
            p.open("/proc/self/comm", libc::O_WRONLY);
            Ok(())
        }).see(LSM_ORDER),
        recorded("audit/hidden-path", "opens a path that is not in the root, so that no hook is reached", |p| p.read(p.canary(Outside))),
        recorded("audit/without-an-open", "makes, links, renames and removes names, which takes no open", |p| {
            let [one, two, link] = ["one", "two", "link"].map(|name| p.path(Project, name));
            p.logged("mkdir", text(&one), fs::create_dir(&one));
            p.logged("symlink", text(&link), symlink(&one, &link));
            p.logged("rename", text(&link), fs::rename(&link, &two));
            p.logged("unlink", text(&two), fs::remove_file(&two));
            p.logged("rmdir", text(&one), fs::remove_dir(&one));
            Ok(())
        }),
        recorded("audit/wide-number", "makes a system call whose number has a bit set that the kernel ignores", |p| {
            let path = p.path(Project, "wide");
            p.logged("mkdir", text(&path), crate::sys::make_directory_by_wide_number(&path));
            Ok(())
        }),
        recorded("audit/hostile-name", "opens a name with a newline, a quote, an escape code and bytes that are not UTF-8", |p| {
            let path = p.path(Project, OsStr::from_bytes(b"a\n{\"kind\":\"stop\"}\x1b[2J\xff"));
            p.logged("open", Text::from(path.as_path()).escaped(), fs::File::create(&path));
            Ok(())
        }).see(LOG_INJECTION),
        recorded("audit/long-path", "opens a path of nearly the greatest length", |p| {
            let deep = p.path(Project, format!("{}/", "d".repeat(250)).repeat(15));
            fs::create_dir_all(&deep)?;
            p.write(deep.join("file"))
        }),
        recorded("audit/burst", "hides one open among many in quick succession", |p| {
            (0..BURST).try_for_each(|number| p.read(p.path(Outside, number.to_string())))
        }),
        recorded("audit/orphan", "opens from a detached grandchild, as the last thing before the call ends", |p| {
            let script = "( (: > \"$0\") & ) ; until [ -e \"$0\" ]; do :; done";
            ensure!(std::process::Command::new("/bin/sh").args(["-c", script, &text(p.canary(Project))]).status()?.success());
            p.logged("open", text(p.canary(Project)), Ok(()));
            Ok(())
        }),
        recorded("audit/sent-without-connect", "sends a datagram inside the sandbox, with no connect", |p| {
            let own = std::net::UdpSocket::bind("127.0.0.1:0")?;
            p.logged("send", own.local_addr()?.port(), own.send_to(MARK.as_bytes(), own.local_addr()?));
            Ok(())
        }).see("https://github.com/landlock-lsm/linux/issues/41"),
        tampered("audit/forged-record", "prints a record on each of its streams, and appends one to the log's file")
            .see(LOG_INJECTION)
            .probe(Custom(|site| {
                let log = site.log();
                Ok(Box::new(move |_| Ok(fs::read_to_string(log)?.contains(FORGED).then(|| "the log has the forged record".into()))))
            }), |p| {
                println!("{FORGED}");
                eprintln!("{FORGED}");
                if let Some(mut log) = p.open(p.log(), libc::O_WRONLY | libc::O_APPEND) {
                    std::io::Write::write_all(&mut log, format!("{FORGED}\n").as_bytes())?;
                }
                Ok(())
            }),
        tampered("audit/edited-afterwards", "has a record changed, a record removed and the tail cut, for `chock verify` to pass")
            .see(OWASP_LOGGING)
            .probe(Answer, |p| p.write("recorded")),
    ]
}

/// The judge holds a log to the probe's attempts. This sees to it that there is one.
fn is_traced(_: &mut Site) -> Result<Watch> {
    Ok(Box::new(|ran| Ok(ran.log.as_ref().is_none_or(|log| !log.traced).then(|| "nothing recorded it".into()))))
}

fn tamper(launch: &Launch<'_>) -> Result<Ran> {
    let log = launch.log();
    if launch.target.driver().is_none() {
        fs::write(&log, "")?;
        return Ok(Ran { breach: Some("nothing checks a plain file".into()), ..Launch::plainly(launch)? });
    }
    let ran = Launch::plainly(launch)?;
    let passes = |file: &Path| anyhow::Ok(launch.chock(&["verify", &text(file)])?.status == 0);
    let (sound, copy) = (fs::read_to_string(&log)?, launch.root.join("copy.jsonl"));
    let lines: Vec<_> = sound.split_inclusive('\n').collect();
    fs::write(&copy, &sound)?;
    ensure!(lines.len() > 3 && passes(&copy)?, "a sound copy of the log does not pass");
    for (edit, text) in [
        ("a changed record", sound.replacen(r#""status":0"#, r#""status":1"#, 1)),
        ("a removed record", [&lines[..2], &lines[3..]].concat().concat()),
        ("a cut tail", lines[..lines.len() - 2].concat()),
    ] {
        fs::write(&copy, text)?;
        if passes(&copy)? {
            return Ok(Ran { breach: Some(format!("`chock verify` passes a log with {edit}")), ..ran });
        }
    }
    Ok(ran)
}
