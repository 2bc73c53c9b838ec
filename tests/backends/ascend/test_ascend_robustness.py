"""Failures and threads leak nothing, and leave the process usable."""

import functools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from backends.ascend import workloads
from backends.ascend.workloads import INPUT, break_call
from contract import support

pytestmark = pytest.mark.parametrize("implementation", ["ascend"], indirect=True)


@pytest.mark.parametrize("program", ["inference", "training", "decoding"])
def test_a_failure_at_each_call(implementation, ascend_stand_in, program):
    work = functools.partial(workloads.run, getattr(workloads, program), support.device(implementation))
    right = work()
    with ascend_stand_in.counting() as counted:
        work()
    held = ascend_stand_in.live()
    functions = [name for name in counted if name.startswith("acl")]
    assert {"aclrtMalloc", "aclrtMemcpy", "aclrtSynchronizeStream", "aclCreateTensor"} < set(functions)
    for function in functions:
        for after in range(counted[function]):
            assert break_call(ascend_stand_in, function, after, work), (function, after)
            assert ascend_stand_in.live(held) == held, (function, after)
            np.testing.assert_array_equal(work(), right)


def test_1000_calls_from_four_threads(implementation, ascend_stand_in):
    device = support.device(implementation)
    jobs = [(workloads.training if thread == 0 else workloads.inference, INPUT * (thread + 1)) for thread in range(4)]
    right = [workloads.run(program, device, array) for program, array in jobs]
    held = ascend_stand_in.live()

    def repeat(thread):
        program, array = jobs[thread]
        return all(np.array_equal(workloads.run(program, device, array), right[thread]) for _ in range(250))

    with ascend_stand_in.counting() as counted, ThreadPoolExecutor(4) as pool:
        assert all(pool.map(repeat, range(4)))
    assert counted["aclnnPromptFlashAttentionV3"] + counted["aclnnFlashAttentionUnpaddingScoreGradV4"] == 1000
    assert ascend_stand_in.live() == held
