"""Takes from this process what only POSIX has, and makes it refuse what Windows refuses. There is no way back.

It follows Python's documentation of Windows, and sees only calls that go through Python, in this process.
"""

import errno
import fcntl
import importlib
import os
import re
import select
import shutil
import signal
import socket
import stat
import sys
import time
from contextlib import suppress

MODULES = "fcntl grp posix pty pwd readline resource syslog termios tty"
NAMES = {
    os: "fork forkpty register_at_fork posix_spawn killpg getpgid getpgrp setpgid setsid getuid geteuid getgid chown "
    "fchmod fdatasync sync lockf pread pwrite posix_fadvise posix_fallocate statvfs sysconf uname getloadavg nice "
    "sched_getaffinity mkfifo openpty pipe2 wait wait4 fwalk O_DIRECTORY O_NOFOLLOW O_CLOEXEC O_NONBLOCK O_SYNC",
    signal: "alarm pause setitimer pthread_kill pthread_sigmask siginterrupt sigwait sigpending SIG_BLOCK SIG_SETMASK",
    select: "poll epoll kqueue",
    socket: "AF_UNIX",
    time: "clock_gettime tzset",
}
SIGNALS = {"SIGABRT", "SIGFPE", "SIGILL", "SIGINT", "SIGSEGV", "SIGTERM"}
_BAD_NAME = re.compile(r'[<>:"|?*\\]|[. ]$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE)
_listdir, _rename, _fsync = os.listdir, os.rename, os.fsync


def install():
    for module, names in NAMES.items():
        for name in names.split():
            vars(module).pop(name, None)
    for name in [name for name in vars(signal) if re.fullmatch("SIG[A-Z0-9]+", name) and name not in SIGNALS]:
        delattr(signal, name)
    os.supports_dir_fd.clear()
    importlib.reload(shutil)  # Or rmtree would open folders.
    os.rename, os.fsync = _rename_to_a_free_name, _fsync_if_writable
    sys.modules.update(dict.fromkeys(MODULES.split()))
    sys.platform = "win32"
    sys.addaudithook(_audit)


def _audit(event, args):
    if event in ("open", "os.mkdir") and not isinstance(args[0], int):
        path = os.path.abspath(os.fsdecode(args[0]))
        if path != os.devnull and path.startswith(("/dev/", "/proc/")):
            raise FileNotFoundError(errno.ENOENT, "Windows has no such path", path)
        if _BAD_NAME.search(os.path.basename(path)):
            raise OSError(errno.EINVAL, "Windows allows no such name", path)
        if event == "open" and os.path.isdir(path):
            raise PermissionError(errno.EACCES, "Windows opens no folder", path)
    elif event == "os.rename":
        if os.path.isdir(args[1]):
            raise PermissionError(errno.EACCES, "Windows replaces no folder", args[1])
        _require_closed(*args[:2])
    elif event in ("os.remove", "os.rmdir"):
        _require_closed(args[0])
    elif event in ("os.link", "os.symlink"):
        raise PermissionError(errno.EPERM, "Links need NTFS, and symbolic ones a privilege", args[1])


def _require_closed(*paths):
    held = set()
    for descriptor in _listdir("/dev/fd"):
        with suppress(OSError):
            if stat.S_ISREG((status := os.fstat(int(descriptor))).st_mode):
                held.add((status.st_dev, status.st_ino))
    for path in paths:
        for file in [path, *(os.path.join(top, name) for top, _, names in os.walk(path) for name in names)]:
            with suppress(FileNotFoundError):
                if ((status := os.lstat(file)).st_dev, status.st_ino) in held:
                    raise PermissionError(errno.EACCES, "Windows moves or removes nothing that is open", file)


def _rename_to_a_free_name(source, target):
    if os.path.lexists(target):
        raise FileExistsError(errno.EEXIST, "Windows renames onto nothing that exists", target)
    _rename(source, target)


def _fsync_if_writable(descriptor):
    if fcntl.fcntl(descriptor, fcntl.F_GETFL) & (os.O_WRONLY | os.O_RDWR) == 0:
        raise OSError(errno.EBADF, "Windows syncs only what is open for writing")
    _fsync(descriptor)
