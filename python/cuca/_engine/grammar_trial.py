"""Tries a grammar in a process of its own, which can be stopped.

Some short grammars take llguidance minutes and gigabytes, in code that can neither be bounded nor
interrupted. This file is also the child's program. It imports nothing of cuca, to start quickly.
"""

from __future__ import annotations

import marshal
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from importlib.machinery import ExtensionFileLoader, ModuleSpec

MOST_SECONDS = 3  # of processor time
MOST_MIB = 256
_TOO_COSTLY = 3  # the child's exit status


def is_affordable(extension: str, arguments: tuple[object, ...], hook: Callable[[], None]) -> bool:
    """Whether `try_grammar(*arguments)`, of the module at `extension`, ends within the limits.

    `hook` is called meanwhile, and may raise. True where no trial can run, as in a frozen program.
    """
    import subprocess  # the child has no use for it

    if not os.path.basename(sys.executable or "").lower().startswith("python"):
        return True
    command, quiet = [sys.executable, "-I", "-S", __file__, extension], subprocess.DEVNULL
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True
    ) as child:
        try:
            assert child.stdin is not None
            with suppress(BrokenPipeError), child.stdin:
                marshal.dump(arguments, child.stdin)  # type: ignore[arg-type]  # all plain data
            while child.poll() is None:
                time.sleep(0.002)
                hook()
        finally:
            child.kill()
    return child.returncode in (0, 1, 2)  # 1 and 2: Python could not run this file


def _resident_mib() -> int:
    """0 where the system does not say. The limit on time then bounds the memory too."""
    if sys.platform != "linux":
        return 0
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE") >> 20


def _watch() -> None:
    if time.process_time() > MOST_SECONDS or _resident_mib() > MOST_MIB:
        os._exit(_TOO_COSTLY)


if __name__ == "__main__":
    given = marshal.load(sys.stdin.buffer)
    loader = ExtensionFileLoader("_native", sys.argv[1])
    native = loader.create_module(ModuleSpec("_native", loader, origin=sys.argv[1]))
    loader.exec_module(native)
    native.try_grammar(*given, _watch)
    os._exit(0)
