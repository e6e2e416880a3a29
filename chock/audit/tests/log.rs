//! The log as it lies on disk.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use chock_audit::{
    Ending, Event, FileAccess, Layer, LogError, LogWriter, NetAccess, OpenMode, Process, Protocol, Record, Source,
    Timestamp, Verdict, chain,
};
use serde_json::json;

const VERSION_1: &str = include_str!("fixtures/v1.jsonl");

fn one_of_each_kind() -> Vec<(Source, Event)> {
    let process = Process { call: 1, pid: 2, comm: "sh".into(), program: None };
    let file = |path: &[u8], errno| FileAccess {
        process: process.clone(),
        path: path.into(),
        verdict: Verdict::from_errno(errno),
        ..FileAccess::default()
    };
    let read = |path, errno| FileAccess { access: Some(OpenMode::Read), ..file(path, errno) };
    let pair = |path, target: &str| FileAccess { target: Some(target.into()), ..file(path, 0) };
    let local = |protocol| NetAccess {
        process: Some(process.clone()),
        host: Some("127.0.0.1".into()),
        port: Some(8000),
        address: Some([127, 0, 0, 1].into()),
        protocol: Some(protocol),
        verdict: Verdict::ALLOWED,
        ..NetAccess::default()
    };
    let brokered = NetAccess {
        host: Some("example.com".into()),
        port: Some(443),
        address: Some([192, 0, 2, 1].into()),
        rule: Some("example.com:443".into()),
        sent: Some(517),
        received: Some(4096),
        verdict: Verdict::ALLOWED,
        ..NetAccess::default()
    };
    let start = Event::Start {
        sandbox: "demo".into(),
        project: "/project".into(),
        driver: "microvm".into(),
        trace: "ebpf".into(),
        version: "0.1.0".into(),
        policy: json!({"allow": ["example.com:443"]}),
        enforced: json!({"landlock": 6}),
    };
    let by_landlock = Verdict { layer: Some(Layer::Landlock), ..Verdict::from_errno(libc::EACCES) };
    let inferred = Verdict { inferred: true, ..Verdict::from_errno(libc::EROFS) };
    let seccomp = Verdict::denied_by(Layer::Seccomp);
    let shell = FileAccess { resolved: Some("/usr/bin/dash".into()), args: vec!["sh".into()], ..file(b"/bin/sh", 0) };
    vec![
        (Source::Chock, start),
        (Source::Chock, Event::Call { call: 1, args: vec!["sh".into()], directory: "/project".into(), user: None }),
        (Source::Ebpf, Event::Exec(shell)),
        (Source::Ebpf, Event::Open(read(b"/home/user/.ssh/id_rsa", libc::ENOENT))),
        (Source::Ebpf, Event::Open(FileAccess { verdict: by_landlock, ..read(b"/srv", 0) })),
        (Source::Ebpf, Event::Open(FileAccess { deleted: true, truncated: true, ..read(b"/tmp/gone", 0) })),
        (Source::Ebpf, Event::Create(file(b"/project/line\nbreak\x1b[2J\xff\\", 0))),
        (Source::Syscall, Event::Unlink(FileAccess { verdict: inferred, ..file(b"/usr/bin/env", 0) })),
        (Source::Ebpf, Event::Rename(pair(b"/project/a", "/project/b"))),
        (Source::Ebpf, Event::Link(pair(b"/project/c", "/project/b"))),
        (Source::Ebpf, Event::Symlink(pair(b"/project/d", "b"))),
        (Source::Ebpf, Event::Mkdir(file(b"/project/src", libc::EEXIST))),
        (Source::Ebpf, Event::Rmdir(file(b"/project/old", 0))),
        (Source::Ebpf, Event::Truncate(file(b"/project/b", 4000))),
        (Source::Ebpf, Event::Chmod(FileAccess { mode: Some(0o755), ..file(b"/project/b", 0) })),
        (Source::Ebpf, Event::Bind(local(Protocol::Tcp))),
        (Source::Ebpf, Event::Connect(local(Protocol::Tcp))),
        (Source::Ebpf, Event::Send(local(Protocol::Udp))),
        (Source::Broker, Event::Connect(brokered)),
        (Source::Ebpf, Event::Fork { process: process.clone(), child: 3 }),
        (Source::Chock, Event::Limit { call: 1, limit: "pids".into() }),
        (Source::Chock, Event::Syscall { process: process.clone(), syscall: "mount".into(), verdict: seccomp }),
        (Source::Ebpf, Event::ProcessExit { process: process.clone(), status: None, signal: Some(9) }),
        (Source::Chock, Event::Exit { call: 1, status: 159, signal: Some(31), reason: Ending::Filter }),
        (Source::Ebpf, Event::Loss { count: 1, reason: "the buffer was full".into() }),
        (Source::Chock, Event::Error { call: Some(2), layer: "cgroup".into(), message: "cannot join it".into() }),
        (Source::Chock, Event::Stop),
    ]
}

/// The records of a log, having checked its numbers and its chain.
fn read_chain(log: &str) -> Result<Vec<Record>, Box<dyn std::error::Error>> {
    let mut head = chain::ORIGIN;
    let mut records = Vec::new();
    for (seq, line) in (1..).zip(log.lines()) {
        let (body, claimed) = chain::split(line.as_bytes()).ok_or("no hash")?;
        head = chain::link(&head, body);
        let record: Record = serde_json::from_str(line)?;
        if (claimed, record.seq) != (head, seq) {
            return Err(format!("line {seq} is out of the chain").into());
        }
        records.push(record);
    }
    Ok(records)
}

#[test]
fn version_1_reads_back() {
    let events: Vec<_> =
        read_chain(VERSION_1).unwrap().into_iter().map(|record| (record.source, record.event)).collect();
    assert_eq!(events, one_of_each_kind());
}

#[test]
fn the_writer_writes_version_1_for_its_owner_only() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("log");
    let mut log = LogWriter::open(&path).unwrap();
    for (tick, (source, event)) in (0..).zip(one_of_each_kind()) {
        log.append_at(Timestamp::from_unix_micros(1_800_000_000_000_000 + tick), source, event).unwrap();
    }
    log.flush().unwrap();
    assert_eq!(fs::read_to_string(&path).unwrap(), VERSION_1);
    assert_eq!(fs::metadata(&path).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn an_edit_shows_at_its_own_line() {
    let error = read_chain(&VERSION_1.replace("id_rsa", "config")).unwrap_err();
    assert_eq!(error.to_string(), "line 4 is out of the chain");
}

#[test]
fn a_log_cut_anywhere_is_continued_and_the_cut_is_recorded() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("log");
    let two_lines: String = VERSION_1.split_inclusive('\n').take(2).collect();
    for length in 0..=two_lines.len() {
        let kept = &two_lines[..length];
        fs::write(&path, kept).unwrap();
        LogWriter::open(&path).unwrap().append(Source::Chock, Event::Stop).unwrap();
        let records = read_chain(&fs::read_to_string(&path).unwrap()).unwrap();
        let losses = records.iter().filter(|record| matches!(record.event, Event::Loss { .. })).count();
        assert_eq!(losses, usize::from(!kept.is_empty() && !kept.ends_with('\n')), "cut at {length}");
        assert_eq!(records.len(), kept.matches('\n').count() + losses + 1, "cut at {length}");
    }
}

#[test]
fn zeros_that_a_power_cut_left_are_cut_off() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let lines: Vec<_> = VERSION_1.split_inclusive('\n').collect();
    let zeros = "\0".repeat(5000);
    for tail in [zeros.clone(), format!("{}{zeros}", &lines[1][..30]), format!("{zeros}{}", &lines[1][30..])] {
        fs::write(&file, [lines[0], &tail].concat()).unwrap();
        drop(LogWriter::open(file.path()).unwrap());
        let records = read_chain(&fs::read_to_string(&file).unwrap()).unwrap();
        assert!(matches!(records[..], [_, Record { event: Event::Loss { .. }, .. }]));
    }
}

#[test]
fn a_log_is_continued_after_a_very_long_record() {
    let file = tempfile::NamedTempFile::new().unwrap();
    for _ in 0..3 {
        let call = Event::Call { call: 1, args: vec!["x".repeat(100_000).into()], directory: "/".into(), user: None };
        LogWriter::open(file.path()).unwrap().append(Source::Chock, call).unwrap();
    }
    assert_eq!(read_chain(&fs::read_to_string(file.path()).unwrap()).unwrap().len(), 3);
}

#[test]
fn a_file_of_another_kind_is_refused_and_left_alone() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let newer = VERSION_1.replace(r#""v":1"#, r#""v":2"#);
    for content in ["notes", "notes\n", "\n", "{\"v\":1,\"seq\":1}\n", &newer, &format!("{VERSION_1}notes")] {
        fs::write(file.path(), content).unwrap();
        assert!(matches!(LogWriter::open(file.path()), Err(LogError::Foreign { .. })), "{content}");
        assert_eq!(fs::read_to_string(file.path()).unwrap(), content);
    }
}

#[test]
fn a_log_has_one_writer_at_a_time() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let first = LogWriter::open(file.path()).unwrap();
    assert!(matches!(LogWriter::open(file.path()), Err(LogError::Busy { .. })));
    drop(first);
    LogWriter::open(file.path()).unwrap();
}

#[test]
fn a_reader_that_looks_for_a_writer_is_not_taken_for_one() {
    let file = tempfile::NamedTempFile::new().unwrap();
    // As if `has_writer` were interrupted halfway.
    file.as_file().lock_shared().unwrap();
    std::thread::scope(|scope| {
        let opening = scope.spawn(|| LogWriter::open(file.path()));
        std::thread::sleep(std::time::Duration::from_millis(100));
        file.as_file().unlock().unwrap();
        opening.join().unwrap().unwrap();
    });
}

#[test]
fn a_failed_write_is_reported_and_ends_the_log() {
    let mut log = LogWriter::open(Path::new("/dev/full")).unwrap();
    log.append(Source::Chock, Event::Stop).unwrap();
    let error = log.flush().unwrap_err().to_string();
    assert!(error.starts_with("cannot write the audit log /dev/full: No space left"), "{error}");
    assert!(log.append(Source::Chock, Event::Stop).is_err());
}
