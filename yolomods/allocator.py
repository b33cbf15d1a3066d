"""Keeps glibc from handing memory back between passes. On a CPU, faulting it in again takes a sixth of their time."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager

import torch

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_MMAP_MAX = -1, -3, -4
# The furthest that glibc goes by itself, and its default count of mappings.
LARGEST_KEPT_BLOCK, MAPPINGS = 2**25, 65536


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """For a while, all that the process frees stays with it."""
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    libc = ctypes.CDLL(None)
    libc.mallopt(M_MMAP_MAX, 0)
    libc.mallopt(M_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        libc.mallopt(M_MMAP_MAX, MAPPINGS)
        libc.mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK)
        libc.mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_KEPT_BLOCK)
        libc.malloc_trim(0)


def keep_medium_blocks() -> None:
    """Once it has freed a large block, glibc keeps twice that much: enough for a pass over one picture."""
    torch.empty(LARGEST_KEPT_BLOCK - 2**16, dtype=torch.uint8, device="cpu")
