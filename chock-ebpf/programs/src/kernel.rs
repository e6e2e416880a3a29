//! Reading the kernel's structures. A read that fails gives zero.

use core::mem::MaybeUninit;

use aya_ebpf::helpers::generated as helper;
use chock_ebpf::arch::{ARGUMENT_WORDS, FOREIGN_FLAG, NUMBER_OFFSET};
use chock_ebpf::kernel::FIELD_COUNT;
use chock_ebpf::kernel::Field::{self, *};
use chock_ebpf::maps::Watch;
use chock_ebpf::syscalls::{self, NONE, Shape};

use crate::WATCHED;

/// Filled in by the loader.
#[unsafe(no_mangle)]
static OFFSETS: [u32; FIELD_COUNT] = [0; FIELD_COUNT];

#[inline(always)]
pub fn offset(field: Field) -> u64 {
    // SAFETY: a reference is valid to read. It is volatile so that the compiler does not assume the zeros.
    unsafe { core::ptr::read_volatile(&OFFSETS[field as usize]) }.into()
}

/// An integer, for which any bytes are a value.
pub trait Integer {}
impl Integer for u8 {}
impl Integer for u16 {}
impl Integer for u32 {}
impl Integer for i32 {}
impl Integer for u64 {}

#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(transparent)]
pub struct Address(pub u64);

impl Address {
    #[inline(always)]
    pub fn is_null(self) -> bool {
        self.0 == 0
    }

    #[inline(always)]
    pub fn plus(self, bytes: u64) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    #[inline(always)]
    pub fn load<T: Integer>(self) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: the helper checks the source, and fills the destination, with zeros if it fails.
        unsafe {
            helper::bpf_probe_read_kernel(value.as_mut_ptr().cast(), size_of::<T>() as u32, self.0 as _);
            value.assume_init()
        }
    }

    #[inline(always)]
    pub fn load_user<T: Integer>(self) -> T {
        let mut value = MaybeUninit::<T>::uninit();
        // SAFETY: as in `load`.
        unsafe {
            helper::bpf_probe_read_user(value.as_mut_ptr().cast(), size_of::<T>() as u32, self.0 as _);
            value.assume_init()
        }
    }

    #[inline(always)]
    pub fn member(self, field: Field) -> Self {
        self.plus(offset(field))
    }

    #[inline(always)]
    pub fn read<T: Integer>(self, field: Field) -> T {
        self.member(field).load()
    }

    #[inline(always)]
    pub fn follow(self, field: Field) -> Self {
        Self(self.read(field))
    }
}

/// The kernel's `struct pt_regs`.
#[derive(Clone, Copy)]
pub struct Registers(pub Address);

impl Registers {
    /// The kernel ignores the upper half of the register, so a program could otherwise hide a system call by setting it.
    #[inline(always)]
    pub fn number(self) -> u64 {
        self.0.plus(NUMBER_OFFSET).load::<u32>().into()
    }

    /// An argument of the system call, or zero for [`NONE`].
    #[inline(always)]
    pub fn argument(self, index: u8) -> u64 {
        let value: u64 = self.0.plus(8 * (ARGUMENT_WORDS >> (8 * (index & 7)) & 0xff)).load();
        // A mask and not a branch, which would double the verifier's work each time.
        value & opaque(u64::from(index).wrapping_sub(NONE.into()) as i64 >> 63) as u64
    }
}

/// Keeps the compiler from reasoning about a value, where that would give code that the verifier cannot follow.
#[inline(always)]
pub fn opaque<T: Copy>(value: T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { core::ptr::read_volatile(&value) }
}

#[derive(Clone, Copy)]
pub struct Task(pub Address);

impl Task {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helper takes nothing.
        Self(Address(unsafe { helper::bpf_get_current_task() }))
    }

    /// The traced system call that the current task is in.
    #[inline(always)]
    pub fn syscall(self) -> Option<&'static Shape> {
        // SAFETY: the second helper takes what the first one gives.
        let registers = unsafe { helper::bpf_task_pt_regs(helper::bpf_get_current_task_btf()) };
        syscalls::shape_of(Registers(Address(registers as u64)).number())
    }

    /// Whether the system call came through the 32-bit entry, where its number means another call.
    #[inline(always)]
    pub fn is_in_foreign_syscall(self) -> bool {
        self.0.read::<u32>(TaskAbi) & FOREIGN_FLAG != 0
    }

    /// Whether a filesystem has put on its mounter's credentials, to open a file for its own purposes.
    #[inline(always)]
    pub fn acts_for_a_filesystem(self) -> bool {
        self.0.follow(TaskCred) != self.0.follow(TaskRealCred)
    }

    /// The task's `struct upid`, so many namespaces out from its own.
    #[inline(always)]
    fn identity(self, outward: u32) -> Address {
        const UPID_SIZE: u64 = 16;
        let pid = self.0.follow(TaskThreadPid);
        pid.member(PidNumbers).plus(u64::from(pid.read::<u32>(PidLevel).wrapping_sub(outward)) * UPID_SIZE)
    }

    #[inline(always)]
    pub fn process_id(self, outward: u32) -> u32 {
        Self(self.0.follow(TaskLeader)).identity(outward).read(UpidNumber)
    }

    #[inline(always)]
    fn watch_except(self, excepted: u32) -> Option<Watch> {
        let identity = self.identity(0);
        let namespace: u32 = identity.follow(UpidNamespace).read(NamespaceInode);
        // SAFETY: the value is copied at once, and the map frees it only after this program has ended.
        let watch @ [_, only, _] = *unsafe { WATCHED.get(namespace) }?;
        let id: u32 = identity.read(UpidNumber);
        (if only == 0 { id != excepted } else { id == only }).then_some(watch)
    }

    /// The call that the task belongs to.
    #[inline(always)]
    pub fn watch(self) -> Option<Watch> {
        self.watch_except(0)
    }

    /// The same, unless the task is the call's PID 1, which is chock's own.
    #[inline(always)]
    pub fn workload(self) -> Option<Watch> {
        self.watch_except(1)
    }

    /// The `struct path` of the working directory.
    #[inline(always)]
    pub fn directory(self) -> Address {
        self.0.follow(TaskFs).member(FsDirectory)
    }

    /// The `struct file` behind a descriptor, or null.
    #[inline(always)]
    pub fn file(self, descriptor: u32) -> Address {
        let table = self.0.follow(TaskFiles).follow(FilesTable);
        if descriptor >= table.read(TableSize) {
            return Address(0);
        }
        Address(table.follow(TableFiles).plus(8 * u64::from(descriptor)).load())
    }
}

pub const GO_ON: u64 = 0;
pub const DONE: u64 = 1;

/// Calls `step` until it is [`DONE`], at most `limit` times. The verifier checks the step once and not once a turn.
#[inline(always)]
pub fn repeat<T>(limit: u32, state: &mut T, step: extern "C" fn(u64, &mut T) -> u64) {
    // SAFETY: the helper passes `state` to `step` and to nothing else.
    unsafe { helper::bpf_loop(limit, step as _, core::ptr::from_mut(state).cast(), 0) };
}
