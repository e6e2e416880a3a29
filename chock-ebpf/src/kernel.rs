//! The kernel's fields that the programs read. Rust BPF has no field relocation, so the loader looks each one up in
//! the running kernel's BTF and fills in a table of offsets.

macro_rules! fields {
    ($($field:ident = $path:expr,)*) => {
        #[derive(Clone, Copy)]
        pub enum Field {
            $($field,)*
        }

        /// For each [`Field`], a struct's name and the members to follow.
        pub const PATHS: &[&str] = &[$($path,)*];
    };
}

fields! {
    TaskAbi = crate::arch::FOREIGN_FIELD,
    TaskPid = "task_struct.pid",
    TaskTgid = "task_struct.tgid",
    TaskThreadPid = "task_struct.thread_pid",
    TaskLeader = "task_struct.group_leader",
    TaskLookup = "task_struct.nameidata",
    TaskFs = "task_struct.fs",
    TaskFiles = "task_struct.files",
    TaskCred = "task_struct.cred",
    TaskRealCred = "task_struct.real_cred",
    TaskMemory = "task_struct.mm",
    TaskExitCode = "task_struct.exit_code",
    TaskSignal = "task_struct.signal",
    SignalLive = "signal_struct.live",
    PidLevel = "pid.level",
    PidNumbers = "pid.numbers",
    UpidNumber = "upid.nr",
    UpidNamespace = "upid.ns",
    NamespaceInode = "pid_namespace.ns.inum",
    LookupPath = "nameidata.path",
    LookupInode = "nameidata.inode",
    LookupLastType = "nameidata.last_type",
    LookupLinkCount = "nameidata.total_link_count",
    LookupName = "nameidata.name",
    FilenameText = "filename.name",
    PathMount = "path.mnt",
    PathDentry = "path.dentry",
    FsRoot = "fs_struct.root",
    FsDirectory = "fs_struct.pwd",
    FilesTable = "files_struct.fdt",
    TableFiles = "fdtable.fd",
    TableSize = "fdtable.max_fds",
    FilePath = "file.f_path",
    FileFlags = "file.f_flags",
    FileMode = "file.f_mode",
    FileInode = "file.f_inode",
    FilePrivate = "file.private_data",
    InodeMode = "inode.i_mode",
    DentryParent = "dentry.d_parent",
    DentryName = "dentry.d_name.name",
    DentryHashed = "dentry.d_hash.pprev",
    DentryInode = "dentry.d_inode",
    VfsmountRoot = "vfsmount.mnt_root",
    VfsmountFlags = "vfsmount.mnt_flags",
    MountVfsmount = "mount.mnt",
    MountParent = "mount.mnt_parent",
    MountPoint = "mount.mnt_mountpoint",
    MemoryArgumentsStart = "mm_struct.arg_start",
    MemoryArgumentsEnd = "mm_struct.arg_end",
    BinprmName = "linux_binprm.filename",
    SocketType = "socket.type",
    SocketSock = "socket.sk",
    SockState = "sock.__sk_common.skc_state",
    SockError = "sock.sk_err",
    SockSourcePort = "inet_sock.inet_sport",
    MessageName = "msghdr.msg_name",
    MessageNameLength = "msghdr.msg_namelen",
}

pub const FIELD_COUNT: usize = PATHS.len();
