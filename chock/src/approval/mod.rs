//! Approval before the action: a question to a command on the host, or to whoever runs `chock approve`.
//!
//! Only the answer `allow` allows. An error, a time-out or anything else denies.

mod command;
pub mod prompt;

use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use chock_audit::{Event, Outcome, Subject, Text};
use chock_broker::Answer;
use chock_policy::{Approver, Timeout};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use serde::{Deserialize, Serialize};

use crate::error::printable;
use crate::state::Stored;

const FORMAT_VERSION: u32 = 1;
const MAX_ANSWER_BYTES: u64 = 4096;
const MAX_REASON_CHARACTERS: usize = 512;
/// How often a wait looks whether its question still stands.
const GLANCE: Duration = Duration::from_millis(50);

/// What an approver is given, as one line of JSON.
#[derive(Debug, Serialize, Deserialize)]
pub struct Question {
    pub v: u32,
    /// `call` or `connect`.
    pub kind: String,
    pub sandbox: String,
    pub project: Text,
    #[serde(flatten)]
    pub subject: Subject,
}

/// How long to wait for an answer.
struct Patience<'a> {
    timeout: Timeout,
    began: Instant,
    is_withdrawn: &'a dyn Fn() -> bool,
}

impl Patience<'_> {
    fn check(&self) -> Result<(), String> {
        if (self.is_withdrawn)() {
            Err("the question was withdrawn before it was answered".into())
        } else if self.began.elapsed() >= self.timeout.duration() {
            Err(format!("the approver gave no answer within {}", self.timeout))
        } else {
            Ok(())
        }
    }

    fn wait_for(&self, source: impl AsFd, events: PollFlags) -> Result<(), String> {
        let glance = Timespec::try_from(GLANCE).ok();
        loop {
            let is_ready = matches!(poll(&mut [PollFd::new(&source, events)], glance.as_ref()), Ok(1..));
            self.check()?;
            if is_ready {
                return Ok(());
            }
        }
    }
}

fn parse(answer: &[u8]) -> Answer {
    let answer = String::from_utf8_lossy(answer);
    let answer = answer.trim();
    match answer.split_once(char::is_whitespace).unwrap_or((answer, "")) {
        ("allow", "") => Answer::Allow,
        ("deny", "") => Answer::Deny("the approver denied it".into()),
        ("deny", why) => {
            Answer::Deny(format!("the approver denied it: {}", printable(why.trim(), MAX_REASON_CHARACTERS)))
        }
        _ => Answer::Failed("the approver answered neither `allow` nor `deny`".into()),
    }
}

/// Asks the sandbox's approver. The answer counts only once the event is in the log.
pub fn ask(
    stored: &Stored,
    approver: &Approver,
    timeout: Timeout,
    subject: Subject,
    is_withdrawn: &dyn Fn() -> bool,
) -> (Answer, Event) {
    let record = &stored.record;
    let question = Question {
        v: FORMAT_VERSION,
        kind: if subject.host.is_some() { "connect" } else { "call" }.into(),
        sandbox: record.name.to_string(),
        project: record.project.as_path().into(),
        subject,
    };
    let patience = Patience { timeout, began: Instant::now(), is_withdrawn };
    let answered = serde_json::to_string(&question).map_err(|error| error.to_string()).and_then(|line| {
        let line = line + "\n";
        match approver {
            Approver::Command(command) => command::ask(command, line.as_bytes(), &patience),
            Approver::Prompt => prompt::ask(stored, line.as_bytes(), &patience),
        }
    });
    let answer = answered.map_or_else(Answer::Failed, |answer| parse(&answer));
    let (outcome, reason) = match &answer {
        Answer::Allow => (Outcome::Allowed, None),
        Answer::Deny(reason) | Answer::Failed(reason) => (Outcome::Denied, Some(reason.as_str().into())),
    };
    (answer, Event::Approval { subject: question.subject, outcome, reason })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_word_allow_allows() {
        for answer in ["allow", "allow\n", " allow\r\n"] {
            assert_eq!(parse(answer.as_bytes()), Answer::Allow);
        }
        for answer in ["", "yes", "allowed", "allow\ndeny", "allow not", "disallow", "\"allow\"", "allow\0"] {
            assert!(matches!(parse(answer.as_bytes()), Answer::Failed(_)), "{answer:?}");
        }
        assert_eq!(parse(b"deny not \x1b today\n"), Answer::Deny(r"the approver denied it: not \x1b today".into()));
    }

    #[test]
    fn questions_of_version_1_are_written_as_they_were() {
        for line in include_str!("../../tests/fixtures/questions-v1.jsonl").lines() {
            assert_eq!(serde_json::to_string(&serde_json::from_str::<Question>(line).unwrap()).unwrap(), line);
        }
    }
}
