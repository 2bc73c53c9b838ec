"""Builds the stand-in for CANN, and loads it into the test process.

JAX looks for plugins once, when it starts. So in an ordinary test process the stand-in is reached through the staged
handler, and test_ascend_processes.py starts another in which JAX finds the plugin.
"""

import collections
import contextlib
import ctypes
import fcntl
import gc
import hashlib
import json
import os
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from jaxflash.backends.ascend import operators, runtime

SOURCES = Path(__file__).parent / "stand_in"
BUILDS = Path(__file__).parents[3] / "build" / "cann-stand-in"
CHIP = "Ascend910B3"
NEWER_LIBRARY = "libopapi_transformer.so"  # has the operators that older releases lack


def build():
    """The folder of the stand-in's libraries. Each version of its source is compiled once."""
    source = b"".join(path.read_bytes() for path in sorted(SOURCES.iterdir()))
    folder = BUILDS / hashlib.sha256(source).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # test processes run side by side
        if not (folder / "libnnopbase.so").exists():
            compiler = [os.environ.get("CXX", "c++"), "-std=c++20", "-Wall", "-shared", "-fPIC", "-fopenmp-simd"]
            subprocess.run([*compiler, SOURCES / "runtime.cc", "-o", folder / "libascendcl.so"], check=True)
            linking = [f"-L{folder}", "-lascendcl", "-Wl,-rpath,$ORIGIN"]
            oldest = [SOURCES / "prompt.cc", SOURCES / "score.cc", "-O1"]
            subprocess.run([*compiler, *oldest, *linking, "-o", folder / "libopapi.so"], check=True)
            newer = [SOURCES / "newer_score.cc", SOURCES / "paged.cc", "-lopapi"]
            subprocess.run([*compiler, *newer, *linking, "-o", folder / NEWER_LIBRARY], check=True)
            (folder / "libnnopbase.so").symlink_to("libascendcl.so")
    return folder


class StandIn:
    """The controls of a loaded stand-in."""

    def __init__(self, folder):
        self.folder = folder
        self.library = ctypes.CDLL(str(folder / "libascendcl.so"))
        self.library.StandInReport.restype = ctypes.c_char_p

    def _report(self):
        return json.loads(self.library.StandInReport())

    def live(self, expected=None):
        """How many resources of each kind are held. Collecting garbage is slow, so it waits for a surprise."""
        if self._report()["live"] != expected:
            gc.collect()
        return self._report()["live"]

    def counts(self):
        """Calls by function, bytes copied, launches by device, injected failures and violations of the rules."""
        return collections.Counter(self._report()["counts"])

    def last_call(self):
        return self._report()["last_call"]

    def ran(self):
        """The last operator, with its sparse mode and its kind of mask."""
        call = self.last_call()
        return call["operator"], (call["sparse_mode"], call["mask"])

    def fail(self, function, after=0):
        """Makes a function fail once, after that many further calls of it."""
        self.library.StandInFail(function.encode(), ctypes.c_int64(after))

    def fail_nothing(self):
        self.library.StandInFailNothing()

    @contextlib.contextmanager
    def counting(self):
        """Yields a counter that holds, after the block, what was counted during it."""
        before, during = self.counts(), collections.Counter()
        yield during
        during.update(self.counts() - before)

    @contextlib.contextmanager
    def chip(self, name):
        """Plays another chip. jaxflash asks for the name only once, so it is told too."""
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(runtime, "chip", lambda: name)
            self.library.StandInSetChip(name.encode())
            try:
                yield
            finally:
                self.library.StandInSetChip(CHIP.encode())

    @contextlib.contextmanager
    def older_release(self):
        """Tells jaxflash that the newer operators are missing, and checks that it calls none."""
        names = [operators.FUSED_INFER, operators.SCORE_V3, *operators.GRADIENT_OF, *operators.GRADIENT_OF.values()]
        oldest = ctypes.CDLL(str(self.folder / "libopapi.so"))
        newer = [name for name in names if not hasattr(oldest, name)]
        with pytest.MonkeyPatch.context() as patch, self.counting() as counted:
            patch.setattr(runtime, "absences", lambda: dict.fromkeys(newer, "an older release"))
            yield
        assert newer and not any(counted[name] for name in newer)

    def python(self, *arguments, **variables):
        """Runs a Python process that finds the stand-in where it would find CANN. Returns its output."""
        path = os.pathsep.join(filter(None, [str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")]))
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("JAX_PLAT", "PYTEST"))}
        environment |= {"JAXFLASH_CANN_PATH": str(self.folder), "PYTHONPATH": path, **variables}
        done = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
        return done.stdout + done.stderr


@pytest.fixture(scope="session")
def loaded_stand_in():
    if sys.platform != "linux":
        pytest.skip("the Ascend backend is built on Linux only")
    folder = build()
    jax.devices()  # lets JAX look for plugins first, so that this process has the same ones whichever test runs first
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAXFLASH_CANN_PATH", str(folder))
        runtime.chip()
    stand_in = StandIn(folder)
    if not stand_in.counts()["aclInit"]:
        pytest.skip("this process has the real CANN: test it with `jaxflash check`")
    return stand_in


@pytest.fixture
def ascend_stand_in(loaded_stand_in):
    """The stand-in. A test fails if any call broke one of its rules, even where nobody saw the status."""
    with loaded_stand_in.counting() as counted:
        yield loaded_stand_in
    assert counted["violations"] == 0
