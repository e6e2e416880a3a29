//! Puts a BPF program together from its end, so that every jump's target is known and equal code is there only once.
//!
//! The kernel compiles a filter each time that a command installs it, in a time that grows with its length.

use std::collections::BTreeMap;
use std::io;

use seccompiler::{BpfProgram, sock_filter};

pub const LOAD: u16 = 0x20;
pub const AND: u16 = 0x54;
pub const JUMP: u16 = 0x05;
pub const JUMP_IF_EQUAL: u16 = 0x15;
pub const JUMP_IF_AT_LEAST: u16 = 0x35;
pub const RETURN: u16 = 0x06;

/// An instruction, by how many come after it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Label(u32);

/// What is known of the accumulator.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Accumulator {
    Value(u32),
    /// The word of the system call's data at this offset.
    Word(u32),
    Unknown,
}

#[derive(Default)]
pub struct Assembler {
    reversed: BpfProgram,
    length: u32,
    /// Each instruction so far, by its code, its constant and where it goes on.
    made: BTreeMap<(u16, u32, [Option<Label>; 2]), Label>,
    /// For a label that was out of reach, the latest jump to it.
    trampolines: BTreeMap<Label, Label>,
}

/// Another program that is being copied.
struct Original<'a, F> {
    program: &'a [sock_filter],
    /// Words of the system call's data that are known already, by offset.
    known: &'a [(u32, u32)],
    verdict: F,
    copies: BTreeMap<(usize, Accumulator), Label>,
}

impl Assembler {
    fn push(&mut self, code: u16, k: u32, [jt, jf]: [u8; 2]) -> Label {
        self.reversed.push(sock_filter { code, jt, jf, k });
        self.length += 1;
        Label(self.length - 1)
    }

    /// How many instructions the next one must skip to get there.
    fn distance(&self, Label(target): Label) -> u32 {
        self.length - 1 - target
    }

    fn jump(&mut self, target: Label) -> Label {
        self.push(JUMP, self.distance(target), [0; 2])
    }

    fn once(&mut self, key: (u16, u32, [Option<Label>; 2]), make: impl FnOnce(&mut Self) -> Label) -> Label {
        let label = self.made.get(&key).copied().unwrap_or_else(|| make(self));
        *self.made.entry(key).or_insert(label)
    }

    pub fn verdict(&mut self, verdict: u32) -> Label {
        self.once((RETURN, verdict, [None; 2]), |this| this.push(RETURN, verdict, [0; 2]))
    }

    /// An instruction that changes the accumulator.
    pub fn step(&mut self, code: u16, k: u32, next: Label) -> Label {
        self.once((code, k, [Some(next), None]), |this| {
            if this.distance(next) > 0 {
                this.jump(next);
            }
            this.push(code, k, [0; 2])
        })
    }

    pub fn branch(&mut self, code: u16, k: u32, yes: Label, no: Label) -> Label {
        self.once((code, k, [Some(yes), Some(no)]), |this| {
            loop {
                // A conditional jump reaches 255 instructions at most.
                let far =
                    match [yes, no].map(|it| u8::try_from(this.distance(*this.trampolines.get(&it).unwrap_or(&it)))) {
                        [Ok(jt), Ok(jf)] => return this.push(code, k, [jt, jf]),
                        [Err(_), _] => yes,
                        [_, Err(_)] => no,
                    };
                let trampoline = this.jump(far);
                this.trampolines.insert(far, trampoline);
            }
        })
    }

    /// Adds what `program` does when the `known` words, given by offset, have those values. `verdict` translates its own.
    pub fn copy(
        &mut self,
        program: &[sock_filter],
        known: &[(u32, u32)],
        verdict: impl Fn(u32) -> u32,
    ) -> io::Result<Label> {
        self.copy_from(&mut Original { program, known, verdict, copies: BTreeMap::new() }, 0, Accumulator::Unknown)
    }

    fn copy_from(
        &mut self,
        original: &mut Original<'_, impl Fn(u32) -> u32>,
        place: usize,
        held: Accumulator,
    ) -> io::Result<Label> {
        if let Some(copy) = original.copies.get(&(place, held)) {
            return Ok(*copy);
        }
        let &sock_filter { code, jt, jf, k } = original.program.get(place).ok_or(io::ErrorKind::UnexpectedEof)?;
        let (next, known) = (place + 1, original.known.iter().find(|(offset, _)| *offset == k));
        let (yes, no) = (next + usize::from(jt), next + usize::from(jf));
        let copy = match (code, held, known) {
            (RETURN, ..) => self.verdict((original.verdict)(k)),
            (JUMP, ..) => self.copy_from(original, next + k as usize, held)?,
            (LOAD, _, Some(&(_, value))) => self.copy_from(original, next, Accumulator::Value(value))?,
            (LOAD, Accumulator::Word(offset), _) if offset == k => self.copy_from(original, next, held)?,
            (LOAD, ..) => self.copy_from(original, next, Accumulator::Word(k)).map(|rest| self.step(code, k, rest))?,
            (AND, Accumulator::Word(_) | Accumulator::Unknown, _) => {
                self.copy_from(original, next, Accumulator::Unknown).map(|rest| self.step(code, k, rest))?
            }
            (JUMP_IF_EQUAL, Accumulator::Value(value), _) => {
                self.copy_from(original, if value == k { yes } else { no }, held)?
            }
            (JUMP_IF_EQUAL, ..) => {
                let (no, yes) = (self.copy_from(original, no, held)?, self.copy_from(original, yes, held)?);
                self.branch(code, k, yes, no)
            }
            _ => return Err(io::Error::other(format!("it has the unexpected instruction {code:#x}"))),
        };
        original.copies.insert((place, held), copy);
        Ok(copy)
    }

    /// The program that starts at `first`.
    pub fn finish(mut self, first: Label) -> BpfProgram {
        if self.distance(first) > 0 {
            self.jump(first);
        }
        self.reversed.reverse();
        self.reversed
    }
}
