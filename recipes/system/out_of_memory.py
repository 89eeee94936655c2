"""Recognise that memory or disk space ran out, under the many names it has, and name what to lower."""

import errno
import re
from collections.abc import Callable, Iterator

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_DEVICE = re.compile(r"(CUDA|HIP|MPS|XPU).{0,20}out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC\w*_FAILED")
_HOST = re.compile(r"can't allocate memory|not enough memory|Cannot allocate memory|bad_alloc")
_SHARED = re.compile(r"signal: Bus error|/torch_\w+>.*No space left")
_WORKER = re.compile(r"DataLoader worker \(pid.*(killed by signal: Killed|exited unexpectedly$)")

Advice = Callable[[bool], str]  # what to lower, given whether it is the host that is short


def causes(error: BaseException | None) -> Iterator[BaseException]:
    """The error, and then those that led to it."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def full_disk(error: BaseException) -> OSError | None:
    """Find a full disk among the error's causes. torch's writer wraps it in a ``RuntimeError``."""
    return next((e for e in causes(error) if isinstance(e, OSError) and e.errno in _NO_ROOM), None)


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or bool(_HOST.search(str(error)))


def explain(error: BaseException, advice: Advice) -> str | None:
    """A few lines on the shortage behind ``error``, or None if there was none."""
    if full := full_disk(error):
        return (
            f"Cannot write {full.filename or 'the results'}: {full.strerror}.\n"
            "Free some space on that disk, or choose another output_dir."
        )
    for cause in causes(error):
        text = str(cause).strip()
        if type(cause).__name__ == "OutOfMemoryError" or _DEVICE.search(text):
            return f"The GPU is out of memory{_asked(text)}.\n{advice(False)}"
        if isinstance(cause, RuntimeError) and _SHARED.search(text):
            return (
                "The decoding processes are out of shared memory.\n"
                "Lower data.num_workers or data.batch_size, or enlarge /dev/shm (in docker, with --shm-size)."
            )
        if _WORKER.search(text):
            return killed("A decoding process", advice)
        if is_out_of_memory(cause):
            return f"The machine is out of memory{_asked(text)}.\n{advice(True)}"
    return None


def killed(who: str, advice: Advice) -> str:
    return (
        f"{who} was killed, most likely by the system because the machine is out of memory.\n{advice(True)}"
    )


def _asked(text: str) -> str:
    if found := re.search(r"allocate (\d+) bytes", text):
        return f": {int(found[1]) / 2**20:,.0f} MiB more were needed"
    found = re.search(r"allocate ([\d.]+ [KMGTP]iB)", text)
    return f": {found[1]} more were needed" if found else ""
