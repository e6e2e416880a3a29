//! System call filters. A [`Table`] is data; it compiles to BPF, and a test holds the two equal.

mod assemble;
mod broker_table;
mod call_table;
mod compile;
mod listener;
mod monitor_table;
mod reporting;
mod unpacking_table;

use std::collections::BTreeMap;

use chock_policy::plan::SeccompReport;

pub use self::call_table::CallOptions;
pub use self::compile::Filter;
pub use self::listener::{Listener, Notification};
pub use self::reporting::Mark;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Allow,
    Fail(i32),
    Kill,
    /// Holds the call for the filter's listener, which answers it.
    Notify,
}

/// Holds when an argument, under `mask`, equals `value`. The kernel ignores the high 32 bits of an `int`, so only the test
/// of a pointer may look at them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    pub argument: u8,
    pub mask: u64,
    pub value: u32,
}

impl Test {
    pub const fn equals(argument: u8, value: u32) -> Self {
        Self { argument, mask: u32::MAX as u64, value }
    }

    pub const fn has(argument: u8, bits: u32) -> Self {
        Self { argument, mask: bits as u64, value: bits }
    }

    pub const fn lacks(argument: u8, bits: u32) -> Self {
        Self { argument, mask: bits as u64, value: 0 }
    }

    pub const fn is_null(argument: u8) -> Self {
        Self { argument, mask: u64::MAX, value: 0 }
    }

    fn holds(self, arguments: &[u64; 6]) -> bool {
        arguments.get(usize::from(self.argument)).is_some_and(|given| given & self.mask == u64::from(self.value))
    }
}

/// Another action, for arguments that pass every test of any one case.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Exception {
    pub cases: Vec<Vec<Test>>,
    pub action: Action,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    pub name: &'static str,
    pub reason: &'static str,
    pub action: Action,
    pub exception: Option<Exception>,
}

#[derive(Clone, Debug)]
pub struct Table {
    pub entries: BTreeMap<i64, Entry>,
    /// What a call that is not listed gets.
    pub otherwise: Action,
}

impl Table {
    pub fn decide(&self, number: i64, arguments: &[u64; 6]) -> Action {
        let Some(entry) = self.entries.get(&number) else { return self.otherwise };
        let applies =
            |exception: &&Exception| exception.cases.iter().any(|case| case.iter().all(|test| test.holds(arguments)));
        entry.exception.as_ref().filter(applies).map_or(entry.action, |exception| exception.action)
    }

    pub fn report(&self) -> SeccompReport {
        let mut report = SeccompReport::default();
        for entry in self.entries.values() {
            *match (&entry.exception, entry.action) {
                (Some(_), _) => &mut report.by_argument,
                (None, Action::Allow | Action::Notify) => &mut report.allowed,
                (None, Action::Fail(_)) => &mut report.refused,
                (None, Action::Kill) => &mut report.killed,
            } += 1;
        }
        report
    }

    /// Lists calls that share an action and a reason. A later entry replaces an earlier one.
    pub fn add(&mut self, action: Action, reason: &'static str, calls: &[(i64, &'static str)]) {
        // A negative number stands for a call that this architecture lacks.
        for (number, name) in calls.iter().filter(|(number, _)| *number >= 0) {
            let name = name.trim_start_matches("SYS_");
            self.entries.insert(*number, Entry { name, reason, action, exception: None });
        }
    }

    /// Gives a listed call another action for some arguments.
    pub fn except(&mut self, number: i64, action: Action, reason: &'static str, cases: Vec<Vec<Test>>) {
        if let Some(entry) = self.entries.get_mut(&number) {
            (entry.reason, entry.exception) = (reason, Some(Exception { cases, action }));
        }
    }
}

/// Numbers and names, from the constants in scope.
macro_rules! calls {
    ($($call:ident)+) => { &[$(($call, stringify!($call))),+] };
}
use calls;
