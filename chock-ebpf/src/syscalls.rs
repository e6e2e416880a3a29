//! The system calls that are traced, and where each keeps its arguments. Both tracers work from this table.

use crate::arch::number;

/// In place of a number: the architecture has no such system call.
const ABSENT: u32 = u32::MAX;

pub const CREAT: u32 = number(85, ABSENT);
pub const EXECVE: u32 = number(59, 221);
/// Its flags are behind a pointer.
pub const OPENAT2: u32 = number(437, 437);
pub const CONNECT: u32 = number(42, 203);
pub const SENDTO: u32 = number(44, 206);
pub const SENDMMSG: u32 = number(307, 269);

/// Each traced system call's number, name and shape. `shape` takes the operation, its first and second path, and the
/// indexes of its value and flags arguments. `named(1)` is a path in argument 1, and `at(0, 1)` is one that starts at the
/// directory in argument 0.
const TRACED: &[(u32, &str, Shape)] = {
    use Operation::*;
    &[
        (number(2, ABSENT), "open", shape(Open, named(0), NOWHERE, NONE, 1)),
        (CREAT, "creat", shape(Open, named(0), NOWHERE, NONE, NONE)),
        (number(257, 56), "openat", shape(Open, at(0, 1), NOWHERE, NONE, 2)),
        (OPENAT2, "openat2", shape(Open, at(0, 1), NOWHERE, NONE, 2)),
        (EXECVE, "execve", shape(Exec, named(0), NOWHERE, 1, NONE)),
        (number(322, 281), "execveat", shape(Exec, at(0, 1), NOWHERE, 2, 4)),
        (number(133, ABSENT), "mknod", shape(Create, named(0), NOWHERE, 1, NONE)),
        (number(259, 33), "mknodat", shape(Create, at(0, 1), NOWHERE, 2, NONE)),
        (number(87, ABSENT), "unlink", shape(Unlink, named(0), NOWHERE, NONE, NONE)),
        (number(263, 35), "unlinkat", shape(Unlink, at(0, 1), NOWHERE, NONE, 2)),
        (number(82, ABSENT), "rename", shape(Rename, named(0), named(1), NONE, NONE)),
        (number(264, 38), "renameat", shape(Rename, at(0, 1), at(2, 3), NONE, NONE)),
        (number(316, 276), "renameat2", shape(Rename, at(0, 1), at(2, 3), NONE, 4)),
        (number(86, ABSENT), "link", shape(Link, named(0), named(1), NONE, NONE)),
        (number(265, 37), "linkat", shape(Link, at(0, 1), at(2, 3), NONE, 4)),
        (number(88, ABSENT), "symlink", shape(Symlink, named(1), named(0), NONE, NONE)),
        (number(266, 36), "symlinkat", shape(Symlink, at(1, 2), named(0), NONE, NONE)),
        (number(83, ABSENT), "mkdir", shape(Mkdir, named(0), NOWHERE, NONE, NONE)),
        (number(258, 34), "mkdirat", shape(Mkdir, at(0, 1), NOWHERE, NONE, NONE)),
        (number(84, ABSENT), "rmdir", shape(Rmdir, named(0), NOWHERE, NONE, NONE)),
        (number(76, 45), "truncate", shape(Truncate, named(0), NOWHERE, NONE, NONE)),
        (number(77, 46), "ftruncate", shape(Truncate, at(0, NONE), NOWHERE, NONE, NONE)),
        (number(90, ABSENT), "chmod", shape(Chmod, named(0), NOWHERE, 1, NONE)),
        (number(91, 52), "fchmod", shape(Chmod, at(0, NONE), NOWHERE, 1, NONE)),
        (number(268, 53), "fchmodat", shape(Chmod, at(0, 1), NOWHERE, 2, NONE)),
        (number(452, 452), "fchmodat2", shape(Chmod, at(0, 1), NOWHERE, 2, 3)),
        (CONNECT, "connect", shape(Connect, NOWHERE, NOWHERE, 1, NONE)),
        (number(49, 200), "bind", shape(Bind, NOWHERE, NOWHERE, 1, NONE)),
        (SENDTO, "sendto", shape(Send, NOWHERE, NOWHERE, 4, NONE)),
        (number(46, 211), "sendmsg", shape(Send, NOWHERE, NOWHERE, 1, NONE)),
        (SENDMMSG, "sendmmsg", shape(Send, NOWHERE, NOWHERE, 2, NONE)),
    ]
};

/// The numbers of the traced system calls on this architecture.
pub fn traced() -> impl Iterator<Item = u32> {
    TRACED.iter().map(|(number, ..)| *number).filter(|number| *number != ABSENT)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Operation {
    Untraced,
    Open,
    Exec,
    Create,
    Unlink,
    Rename,
    Link,
    Symlink,
    Mkdir,
    Rmdir,
    Truncate,
    Chmod,
    Connect,
    Bind,
    Send,
}

impl Operation {
    pub const fn takes_an_address(self) -> bool {
        self as u8 >= Self::Connect as u8
    }
}

/// In place of an argument's index: the system call has no such argument.
pub const NONE: u8 = 7;

/// The arguments that make up a path. Without `directory` it starts at the working directory; without `name` it is the
/// descriptor in `directory` itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C)]
pub struct Place {
    pub directory: u8,
    pub name: u8,
}

impl Place {
    pub const fn is_some(self) -> bool {
        self.directory != NONE || self.name != NONE
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(C, align(8))]
pub struct Shape {
    pub operation: Operation,
    pub first: Place,
    /// The new name of a rename or link, or a symbolic link's text.
    pub second: Place,
    /// A mode, an argument vector, a socket address or a count of messages.
    pub value: u8,
    pub flags: u8,
}

const NOWHERE: Place = at(NONE, NONE);

const fn at(directory: u8, name: u8) -> Place {
    Place { directory, name }
}

const fn named(name: u8) -> Place {
    at(NONE, name)
}

const fn shape(operation: Operation, first: Place, second: Place, value: u8, flags: u8) -> Shape {
    Shape { operation, first, second, value, flags }
}

/// By number. A `match` would make the verifier walk each program once for every system call.
static SHAPES: [Shape; 512] = {
    let mut shapes = [shape(Operation::Untraced, NOWHERE, NOWHERE, NONE, NONE); 512];
    let mut index = 0;
    while index < TRACED.len() {
        let (number, _, shape) = TRACED[index];
        if number != ABSENT {
            shapes[number as usize] = shape;
        }
        index += 1;
    }
    shapes
};

#[inline(always)]
pub fn shape_of(number: u64) -> Option<&'static Shape> {
    SHAPES.get(usize::try_from(number).ok()?).filter(|shape| shape.operation != Operation::Untraced)
}
