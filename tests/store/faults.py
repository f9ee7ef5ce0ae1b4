"""What can happen to a store, done for real."""

import contextlib
import ctypes
import hashlib
import json
import resource

from cpu_backend.store.entry import FORMAT


def files(root, kind):
    return sorted((root / "store" / kind).iterdir(), key=lambda path: -path.stat().st_size)


def overwrite(path, content):
    path.chmod(0o600)
    path.write_bytes(content)


def flip(path):
    """One bit, in place."""
    path.chmod(0o600)
    with path.open("r+b") as file:
        middle = file.seek(path.stat().st_size // 2)
        byte = file.read(1)[0]
        file.seek(middle)
        file.write(bytes([byte ^ 1]))


def truncate(path):
    overwrite(path, path.read_bytes()[: path.stat().st_size // 3])


def make_newer(path):
    body = json.dumps({"format": FORMAT + 1, "pieces": []}).encode()
    overwrite(path, hashlib.sha256(body).hexdigest().encode() + b"\n" + body)


DAMAGE = {
    "truncated artifact": lambda root: truncate(files(root, "artifacts")[0]),
    "altered artifact": lambda root: flip(files(root, "artifacts")[0]),
    "missing artifact": lambda root: files(root, "artifacts")[0].unlink(),
    "truncated entry": lambda root: truncate(files(root, "entries")[0]),
    "altered entry": lambda root: flip(files(root, "entries")[0]),
}


@contextlib.contextmanager
def writes_fail_beyond(size):
    """As on a disk that fills up in mid-write."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@contextlib.contextmanager
def read_only(root):
    """For root too: this thread, and those that it starts, give up overriding permissions."""
    modes = {path: path.stat().st_mode for path in (root, *root.rglob("*"))}
    for path, mode in modes.items():
        path.chmod(mode & 0o500)
    libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
    capabilities = (ctypes.c_uint32 * 6)()
    assert libc.capget(header, capabilities) == 0
    lowered = (ctypes.c_uint32 * 6)(capabilities[0] & ~0b10, *capabilities[1:])  # DAC_OVERRIDE
    assert libc.capset(header, lowered) == 0
    try:
        yield
    finally:
        libc.capset(header, capabilities)
        for path, mode in modes.items():
            path.chmod(mode)
