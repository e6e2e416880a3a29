//! The one way into a sandbox: a call starts only once it has been admitted here.

use std::path::PathBuf;
use std::sync::Arc;

use chock_audit::{Source, Subject};
use chock_broker::Answer;
use chock_policy::{ApproveFor, Approver, Settings, Timeout};
use chock_wire::Call;

use super::calls::{CallOptions, Calls};
use crate::approval;
use crate::audit::SharedLog;
use crate::error::{Error, ErrorKind, Result};
use crate::state::Stored;

/// A call that the approver, if there is one, has allowed.
#[derive(Debug)]
pub struct Admitted {
    pub(super) call: Call,
    pub options: CallOptions,
}

/// Asks the approver. It is separate from the `Sandbox`, so that no lock on that is held while a person decides.
#[derive(Debug)]
pub struct Gate {
    approver: Option<Approver>,
    is_asked_about_calls: bool,
    patience: Timeout,
    has_all_users: bool,
    /// Where a relative directory starts.
    directory: PathBuf,
    stored: Stored,
    log: SharedLog,
    calls: Arc<Calls>,
}

impl Gate {
    pub fn new(settings: &Settings, directory: PathBuf, stored: Stored, log: SharedLog, calls: Arc<Calls>) -> Self {
        let approver = settings.approver().map(|(approver, _)| approver.clone());
        let is_asked_about_calls = approver.is_some() && settings.approve_for() == ApproveFor::All;
        let (patience, has_all_users) = (settings.approval_timeout(), settings.has_all_users());
        Self { approver, is_asked_about_calls, patience, has_all_users, directory, stored, log, calls }
    }

    /// Where the questions go, if that is a prompt at which nobody is yet.
    pub fn reminder(&self) -> Option<&'static str> {
        (self.approver == Some(Approver::Prompt) && !approval::prompt::is_attended(&self.stored))
            .then_some("this sandbox waits for approval; run `chock approve` in another terminal")
    }

    /// Asks the approver, and has the decision in the log before it returns.
    pub fn ask(&self, subject: Subject, is_withdrawn: &dyn Fn() -> bool) -> Answer {
        let Some(approver) = &self.approver else { return Answer::Failed("the sandbox has no approver".into()) };
        let (answer, event) = approval::ask(&self.stored, approver, self.patience, subject, is_withdrawn);
        match self.log.record_now(Source::Chock, event) {
            Ok(()) => answer,
            Err(error) => Answer::Failed(error.to_string()),
        }
    }

    pub fn admit(&self, mut call: Call, is_withdrawn: &dyn Fn() -> bool) -> Result<Admitted> {
        call.directory =
            if call.directory.is_empty() { self.directory.clone() } else { self.directory.join(&call.directory) }
                .into();
        if call.user.is_some() && !self.has_all_users {
            let cause = "this sandbox has only one user; start one with `--user root`, or with `--image`";
            return Err(Error::new(ErrorKind::Policy, cause));
        }
        if self.is_asked_about_calls {
            self.calls.check_open()?;
            let subject = Subject {
                args: call.args.iter().map(|argument| argument.as_os_str().into()).collect(),
                directory: Some(call.directory.as_os_str().into()),
                variables: call.environment.iter().map(|(name, _)| name.as_os_str().into()).collect(),
                user: call.user.as_ref().map(|user| user.to_string().into()),
                ..Subject::default()
            };
            let answer = self.ask(subject, &|| is_withdrawn() || self.calls.check_open().is_err());
            if let Answer::Deny(reason) | Answer::Failed(reason) = answer {
                return Err(Error::new(ErrorKind::Denied, format_args!("refused the call: {reason}")));
            }
        }
        Ok(Admitted { call, options: CallOptions::default() })
    }
}
