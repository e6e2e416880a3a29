//! Compiles a table to BPF.
//!
//! seccompiler compiles each test of arguments. It would also chain every call number, which the kernel is slow to
//! load, so a binary search over runs of numbers goes in front instead.

use std::io;

use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
};

use super::assemble::{Assembler, JUMP_IF_AT_LEAST, JUMP_IF_EQUAL, LOAD, Label};
use super::{Action, Exception, Listener, Table};
use crate::arch::{AUDIT_ARCH, FIRST_FOREIGN_NUMBER, SECCOMP_TARGET};
use crate::{During, Layer, Result, sys};

const NUMBER_OFFSET: u32 = 0;
const ARCHITECTURE_OFFSET: u32 = 4;
/// The number -1, which a debugger writes to skip a call.
const SKIPPED: u32 = u32::MAX;
/// seccompiler has no action for a listener, so it gets these two stand-ins, which are then replaced.
const USUAL: SeccompAction = SeccompAction::Trace(0);
const EXCEPTIONAL: SeccompAction = SeccompAction::Trace(1);

#[derive(Clone, Debug)]
pub struct Filter {
    program: BpfProgram,
}

impl Table {
    /// A filter in which the kernel kills by itself.
    pub fn compile(&self) -> Result<Filter> {
        self.compile_with(libc::SECCOMP_RET_KILL_PROCESS)
    }

    /// A filter that stops a process at a forbidden call and tells a [`Listener`], which can name the call and kill it.
    pub fn compile_for_listener(&self) -> Result<Filter> {
        self.compile_with(libc::SECCOMP_RET_USER_NOTIF)
    }

    fn compile_with(&self, kill: u32) -> Result<Filter> {
        self.program(kill).map(|program| Filter { program }).during(Layer::Seccomp, "compile the system call filter")
    }

    fn program(&self, kill: u32) -> io::Result<BpfProgram> {
        let verdict = |action| match action {
            Action::Allow => libc::SECCOMP_RET_ALLOW,
            Action::Fail(errno) => libc::SECCOMP_RET_ERRNO | errno.cast_unsigned(),
            Action::Kill => kill,
            Action::Notify => libc::SECCOMP_RET_USER_NOTIF,
        };
        let mut code = Assembler::default();
        let (unlisted, foreign) = (code.verdict(verdict(self.otherwise)), code.verdict(libc::SECCOMP_RET_KILL_PROCESS));
        // Each run is the first number that a block of code answers for.
        let mut runs = vec![(0, unlisted)];
        for (number, entry) in &self.entries {
            let (first, usual) = (u32::try_from(*number).map_err(io::Error::other)?, verdict(entry.action));
            let block = match entry.exception.as_ref().filter(|exception| !exception.cases.is_empty()) {
                Some(exception) => {
                    let tests = tests_of_arguments(*number, exception).map_err(io::Error::other)?;
                    let known = [(ARCHITECTURE_OFFSET, AUDIT_ARCH), (NUMBER_OFFSET, first)];
                    let is_exceptional = |answer| answer == u32::from(EXCEPTIONAL);
                    code.copy(&tests, &known, |it| if is_exceptional(it) { verdict(exception.action) } else { usual })?
                }
                None => code.verdict(usual),
            };
            runs.pop_if(|(start, _)| *start == first);
            runs.extend([(first, block), (first + 1, unlisted)]);
        }
        runs.extend([(FIRST_FOREIGN_NUMBER, foreign), (SKIPPED, unlisted)]);
        runs.dedup_by_key(|(_, block)| *block);

        let search = search(&mut code, &runs);
        let native = code.step(LOAD, NUMBER_OFFSET, search);
        let check = code.branch(JUMP_IF_EQUAL, AUDIT_ARCH, native, foreign);
        let first = code.step(LOAD, ARCHITECTURE_OFFSET, check);
        Ok(code.finish(first))
    }
}

/// A whole filter for one call, which answers [`USUAL`] or [`EXCEPTIONAL`].
fn tests_of_arguments(
    number: i64,
    exception: &Exception,
) -> std::result::Result<BpfProgram, seccompiler::BackendError> {
    let condition = |test: &super::Test| {
        let (width, comparison) = match u32::try_from(test.mask) {
            Ok(u32::MAX) => (SeccompCmpArgLen::Dword, SeccompCmpOp::Eq),
            Ok(_) => (SeccompCmpArgLen::Dword, SeccompCmpOp::MaskedEq(test.mask)),
            Err(_) => (SeccompCmpArgLen::Qword, SeccompCmpOp::MaskedEq(test.mask)),
        };
        SeccompCondition::new(test.argument, width, comparison, test.value.into())
    };
    let rules = exception
        .cases
        .iter()
        .map(|case| SeccompRule::new(case.iter().map(condition).collect::<std::result::Result<_, _>>()?));
    let rules = [(number, rules.collect::<std::result::Result<_, _>>()?)].into();
    SeccompFilter::new(rules, USUAL, EXCEPTIONAL, SECCOMP_TARGET)?.try_into()
}

/// `runs` must not be empty.
fn search(code: &mut Assembler, runs: &[(u32, Label)]) -> Label {
    let (low, high) = runs.split_at(runs.len() / 2);
    let (first, block) = high[0];
    if low.is_empty() {
        return block;
    }
    let (high, low) = (search(code, high), search(code, low));
    code.branch(JUMP_IF_AT_LEAST, first, high, low)
}

impl Filter {
    /// Filters this thread, and every thread and process that it starts from now on.
    pub fn install(&self) -> Result<()> {
        seccompiler::apply_filter(&self.program)
            .map_err(io::Error::other)
            .during(Layer::Seccomp, "install the system call filter")
    }

    /// The same, for a filter from [`Table::compile_for_listener`].
    pub fn install_with_listener(&self) -> Result<Listener> {
        rustix::thread::set_no_new_privs(true).during(Layer::Seccomp, "install the system call filter")?;
        sys::install_with_listener(&self.program)
            .map(Listener::from)
            .during(Layer::Seccomp, "install the system call filter")
            .map_err(|error| match error.errno() {
                Some(libc::EINVAL) => error.remedy(
                    "this kernel lacks SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV, as RHEL 9's does, and without it a signal \
                     could repeat a system call; use `--trace off`, `--driver microvm` or a newer kernel",
                ),
                Some(libc::EBUSY) => error.remedy(
                    "Chock has inherited a seccomp listener, and a process can have only one; on WSL2 set \
                     `networkingMode=nat` in .wslconfig, or use `--trace off` or `--driver microvm`",
                ),
                _ => error,
            })
    }
}

#[cfg(test)]
mod tests {
    use libc::{SECCOMP_RET_ALLOW, SECCOMP_RET_ERRNO, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_USER_NOTIF};
    use seccompiler::sock_filter;

    use super::*;
    use crate::seccomp::assemble::{AND, JUMP, RETURN};
    use crate::seccomp::{CallOptions, Entry, Mark, Test};

    /// Runs a filter as the kernel would.
    fn run(filter: &Filter, architecture: u32, number: u32, arguments: [u64; 6]) -> u32 {
        let mut data = [number.to_le_bytes(), architecture.to_le_bytes(), [0; 4], [0; 4]].concat();
        data.extend(arguments.iter().flat_map(|argument| argument.to_le_bytes()));
        let (mut accumulator, mut next) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = filter.program[next];
            let branch = |taken| usize::from(if taken { jt } else { jf });
            next += 1;
            match code {
                LOAD => accumulator = u32::from_le_bytes(data[k as usize..][..4].try_into().unwrap()),
                AND => accumulator &= k,
                JUMP => next += k as usize,
                JUMP_IF_EQUAL => next += branch(accumulator == k),
                JUMP_IF_AT_LEAST => next += branch(accumulator >= k),
                RETURN => return k,
                _ => panic!("unknown instruction {code:#x}"),
            }
        }
    }

    /// Arguments that pass each case of an entry, that narrowly miss it, and both with the high bits set.
    fn samples(entry: Option<&Entry>) -> Vec<[u64; 6]> {
        let mut samples = vec![[0; 6], [u64::MAX; 6]];
        for case in entry.and_then(|entry| entry.exception.as_ref()).iter().flat_map(|exception| &exception.cases) {
            let mut passing = [0; 6];
            for test in case.iter() {
                passing[usize::from(test.argument)] |= u64::from(test.value);
            }
            samples.push(passing);
            for (test, bit) in case.iter().flat_map(|test| (0..64).map(move |bit| (test, bit))) {
                samples.push(passing);
                samples.last_mut().unwrap()[usize::from(test.argument)] ^= 1 << bit;
            }
        }
        samples
    }

    fn tables() -> Vec<Table> {
        let options = [(false, false), (true, true)].map(|(debug, refuse_set_id)| CallOptions {
            debug,
            refuse_set_id,
            has_root: debug,
        });
        let monitor =
            Table::for_monitor(&[(libc::SYS_read, "read", "test"), (libc::SYS_mmap, "mmap", "test")], &[0xae80]);
        let reporting = Table::for_call(options[0]).reporting(&[libc::SYS_openat, libc::SYS_sendmsg], Mark([7, 8]));
        let everything = Table::for_call(options[1]).reporting(&Vec::from_iter(0..1024), Mark([7, 8]));
        // No two of its calls share code, so most jumps need a trampoline.
        let mut long = Table::for_call(options[0]);
        for number in 0..400_u32 {
            let cases = vec![vec![Test::equals(0, number), Test::has(1, 6)], vec![Test::equals(0, 1)]];
            long.except(number.into(), Action::Fail(number.cast_signed() + 1), "test", cases);
        }
        options.into_iter().map(Table::for_call).chain([monitor, reporting, everything, long]).collect()
    }

    #[test]
    fn the_filter_equals_its_table_for_every_number() {
        for table in tables() {
            for (filter, kill) in
                [(table.compile(), SECCOMP_RET_KILL_PROCESS), (table.compile_for_listener(), SECCOMP_RET_USER_NOTIF)]
            {
                let filter = filter.unwrap();
                for number in (0..1024).chain([FIRST_FOREIGN_NUMBER - 1, SKIPPED]) {
                    for arguments in samples(table.entries.get(&number.into())) {
                        let expected = match table.decide(number.into(), &arguments) {
                            Action::Allow => SECCOMP_RET_ALLOW,
                            Action::Fail(errno) => SECCOMP_RET_ERRNO | errno.cast_unsigned(),
                            Action::Kill => kill,
                            Action::Notify => SECCOMP_RET_USER_NOTIF,
                        };
                        assert_eq!(run(&filter, AUDIT_ARCH, number, arguments), expected, "{number} {arguments:x?}");
                    }
                }
            }
        }
    }

    #[test]
    fn every_call_of_a_foreign_abi_kills() {
        const I386: u32 = 0x4000_0003;
        for filter in tables().iter().map(|table| table.compile_for_listener().unwrap()) {
            for number in 0..1024 {
                assert_eq!(run(&filter, I386, number, [0; 6]), SECCOMP_RET_KILL_PROCESS);
                assert_eq!(run(&filter, AUDIT_ARCH, FIRST_FOREIGN_NUMBER | number, [0; 6]), SECCOMP_RET_KILL_PROCESS);
            }
        }
    }

    #[test]
    fn the_dangerous_calls_kill_whatever_the_options() {
        let table = Table::for_call(CallOptions { debug: true, ..CallOptions::default() });
        assert!(table.report().killed >= 31);
        for call in [
            libc::SYS_mount,
            libc::SYS_fsopen,
            libc::SYS_setns,
            libc::SYS_bpf,
            libc::SYS_keyctl,
            libc::SYS_open_by_handle_at,
        ] {
            assert_eq!(table.decide(call, &[0; 6]), Action::Kill);
        }
    }
}
