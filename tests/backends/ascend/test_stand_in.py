"""The stand-in is as strict as the other tests assume. This calls it directly, as a C program would."""

import ctypes
import os
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_double, c_int64, c_uint64, c_void_p

import numpy as np
import pytest

INVALID, RUNTIME_ERROR = 161002, 361001
TO_DEVICE, TO_HOST = 1, 2
ONES = np.ones((1, 2, 1, 16), np.float16)


class Caller:
    """One call of the inference operator, step by step, with `ONES` as every input."""

    def __init__(self, stand_in):
        self.acl, self.operators = stand_in.library, ctypes.CDLL(str(stand_in.folder / "libopapi.so"))
        self.acl.aclCreateTensor.restype = c_void_p
        self.stream, self.executor, self.workspace_bytes = c_void_p(), c_void_p(), c_uint64()
        assert self.acl.aclrtSetDevice(0) == self.acl.aclrtCreateStream(byref(self.stream)) == 0
        self.source, self.out, self.workspace = (self.allocate(size) for size in (ONES.nbytes, ONES.nbytes, 4096))
        self.copy(self.source, c_void_p(ONES.ctypes.data), TO_DEVICE)

    def allocate(self, size):
        address = c_void_p()
        assert self.acl.aclrtMalloc(byref(address), c_uint64(size), 0) == 0
        return address

    def copy(self, to, source, kind):
        assert self.acl.aclrtMemcpy(to, c_uint64(ONES.nbytes), source, c_uint64(ONES.nbytes), kind) == 0

    def describe(self, address):
        shape, strides, rank = (c_int64 * 4)(*ONES.shape), (c_int64 * 4)(32, 16, 16, 1), c_uint64(4)
        return c_void_p(self.acl.aclCreateTensor(shape, rank, 1, strides, c_int64(0), 2, shape, rank, address))

    def plan(self, heads=1, sparse_mode=0):
        tensors = [*[self.describe(self.source)] * 3, *[None] * 9]
        scalars = [c_int64(heads), c_double(1), c_int64(9), c_int64(9), b"BSND", *map(c_int64, (0, sparse_mode, 0))]
        outputs = [self.describe(self.out), byref(self.workspace_bytes), byref(self.executor)]
        return self.operators.aclnnPromptFlashAttentionV3GetWorkspaceSize(*tensors, *scalars, *outputs)

    def launch(self, missing_bytes=0):
        size = c_uint64(self.workspace_bytes.value - missing_bytes)
        return self.operators.aclnnPromptFlashAttentionV3(self.workspace, size, self.executor, self.stream)

    def result(self):
        result = np.empty_like(ONES)
        self.copy(c_void_p(result.ctypes.data), self.out, TO_HOST)
        return result


@pytest.fixture
def caller(loaded_stand_in):
    yield Caller(loaded_stand_in)
    loaded_stand_in.library.aclGetRecentErrMsg()


def test_work_waits_for_the_stream(caller):
    assert caller.plan() == caller.launch() == 0
    assert np.isnan(caller.result()).all()
    assert caller.acl.aclrtFree(caller.out) == INVALID
    assert caller.acl.aclrtSynchronizeStream(caller.stream) == 0
    np.testing.assert_array_equal(caller.result(), ONES)


def test_it_demands_its_workspace_and_a_fresh_executor(caller):
    assert caller.plan() == 0
    assert caller.launch(missing_bytes=1) == INVALID
    assert caller.launch() == INVALID


def test_it_enforces_limits(caller):
    assert caller.plan(heads=2) == caller.plan(sparse_mode=2) == caller.plan(sparse_mode=5) == INVALID


def test_each_thread_needs_a_context(caller):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(caller.acl.aclrtMalloc, byref(c_void_p()), c_uint64(8), 0).result() == RUNTIME_ERROR


def test_the_host_cannot_read_device_memory(caller, tmp_path):
    with open(tmp_path / "copy", "wb") as file, pytest.raises(OSError, match="Bad address"):
        os.write(file.fileno(), (ctypes.c_char * 8).from_address(caller.source.value))
