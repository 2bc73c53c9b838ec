"""Small programs that between them make every call that jaxflash makes of CANN, and a way to break each call."""

import functools

import jax
import numpy as np
import pytest

import jaxflash
from jaxflash.ascend import prompt_flash_attention

INPUT = np.random.default_rng(0).standard_normal((2, 6, 2, 16)).astype(np.float16)

# These run in destructors, which try again instead of raising.
RELEASES = {"aclrtFree", "aclDestroyTensor", "aclDestroyTensorList", "aclDestroyIntArray", "aclrtSetCurrentContext"}


@jax.jit
def inference(array, lengths):
    return prompt_flash_attention(array, array, array, sparse_mode=2, actual_seq_lengths_kv=lengths)


@jax.jit
def training(array, lengths):
    attend = functools.partial(
        jaxflash.attention, key_value_seq_lengths=lengths, reproducible=True, implementation="ascend"
    )
    return jax.grad(lambda array: attend(array, array, array).sum())(array)


@jax.jit
def decoding(array, lengths):
    pages = np.resize(INPUT, (2, 16, 2, 16))
    return jaxflash.paged_attention(array[:, :1], pages, pages, np.array([[1], [0]]), lengths, implementation="ascend")


def run(program, device, array=INPUT):
    """From the host to the host, so that the transfers are part of it."""
    return np.array(program(*jax.device_put((array, np.array([6, 4], np.int32)), device)))


def break_call(stand_in, function, after, work):
    """Does the work with one call failing. Returns whether that call was reached."""
    stand_in.fail(function, after)
    with stand_in.counting() as counted:
        try:
            work()
            message = None
        except (jax.errors.JaxRuntimeError, ValueError) as error:
            message = str(error)
    stand_in.fail_nothing()
    if message is not None:
        status = "" if function.startswith("aclCreate") else " with status 361001"  # those return a null pointer
        assert f"{function} failed{status}: injected failure" in message
    elif counted["injected"] and function not in RELEASES:
        pytest.fail(f"the failure of call {after} of {function} went unreported")
    return counted["injected"] > 0
