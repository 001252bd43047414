"""`deny.py SYSCALL COMMAND…` runs a command under a filter that fails one system call, as in a container."""

import ctypes
import errno
import os
import platform
import struct
import sys

NUMBERS = {
    "x86_64": {"pidfd_getfd": 438, "seccomp": 317, "process_vm_readv": 310},
    "aarch64": {"pidfd_getfd": 438, "seccomp": 277, "process_vm_readv": 270},
}
LOAD, JUMP_IF_EQUAL, RETURN = 0x20, 0x15, 0x06
name, _, error = sys.argv[1].partition("=")
steps = [
    (LOAD, 0, 0, 0),
    (JUMP_IF_EQUAL, 0, 1, NUMBERS[platform.machine()][name]),
    (RETURN, 0, 0, 0x0005_0000 | getattr(errno, error or "EPERM")),
    (RETURN, 0, 0, 0x7FFF_0000),
]
code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
prctl = ctypes.CDLL(None).prctl
prctl.argtypes = [ctypes.c_int, ctypes.c_ulong, ctypes.c_char_p, ctypes.c_ulong, ctypes.c_ulong]
NO_NEW_PRIVS, SET_SECCOMP, FILTER = 38, 22, 2
assert prctl(NO_NEW_PRIVS, 1, None, 0, 0) == 0
assert prctl(SET_SECCOMP, FILTER, struct.pack("HP", len(steps), ctypes.addressof(code)), 0, 0) == 0
os.execvp(sys.argv[2], sys.argv[2:])
