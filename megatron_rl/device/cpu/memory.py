"""Fewer page faults for tensors in host memory."""

import ctypes
import mmap
import os
import platform
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the first of these is called before torch is imported
    from torch import Tensor

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_LARGEST_KEPT = 32 * 2**20  # glibc's limit
_MOST_IDLE = 2**31 - 1


def ask_for_huge_pages() -> None:
    """For tensors of 2 MB or more, where Linux gives them on request. torch reads this at its first allocation."""
    if os.path.exists("/sys/kernel/mm/transparent_hugepage") and not os.path.exists("/dev/nvidiactl"):
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory() -> None:
    """glibc gives large blocks back to the system, which then faults and zeroes each page of the next tensor."""
    is_set_by_the_user = "GLIBC_TUNABLES" in os.environ or any(name.startswith("MALLOC_") for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_set_by_the_user:
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, _LARGEST_KEPT)
        mallopt(_M_TRIM_THRESHOLD, _MOST_IDLE)


def use_small_pages(tensor: "Tensor") -> None:
    """For a tensor that is written in many scattered places, each of which would take a whole huge page."""
    if tensor.is_cpu and tensor.untyped_storage().nbytes() and sys.platform == "linux":
        start = tensor.data_ptr() // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(tensor.nbytes), mmap.MADV_NOHUGEPAGE)
