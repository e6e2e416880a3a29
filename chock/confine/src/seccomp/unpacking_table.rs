//! The system calls of the process that unpacks an image: making files, and nothing that reaches another process or host.

use std::collections::BTreeMap;

use super::Action::{Allow, Fail};
use super::{Table, Test, calls};
use crate::arch::numbers::*;

impl Table {
    pub fn for_unpacking() -> Self {
        let mut table = Self { entries: BTreeMap::new(), otherwise: Fail(EPERM) };
        table.add(Allow, "bytes", calls!(SYS_read SYS_write SYS_lseek SYS_ftruncate SYS_close SYS_fcntl));
        table.add(
            Allow,
            "looks at its tree",
            calls!(
                SYS_openat SYS_statx SYS_fstat SYS_newfstatat SYS_readlink SYS_readlinkat SYS_getdents64 SYS_getcwd
                SYS_access SYS_faccessat SYS_faccessat2
            ),
        );
        table.add(
            Allow,
            "changes its tree",
            calls!(
                SYS_mkdir SYS_mkdirat SYS_mknodat SYS_symlink SYS_symlinkat SYS_linkat SYS_unlink SYS_unlinkat SYS_rmdir
                SYS_chmod SYS_fchmodat SYS_lchown SYS_fchownat SYS_utimensat
            ),
        );
        table.add(Allow, "the runtime", calls!(
            SYS_brk SYS_mmap SYS_mremap SYS_munmap SYS_madvise SYS_futex SYS_getrandom SYS_clock_gettime SYS_exit_group
        ));
        table.except(SYS_mmap, table.otherwise, "no new code", vec![vec![Test::has(2, PROT_EXEC.cast_unsigned())]]);
        table
    }
}
