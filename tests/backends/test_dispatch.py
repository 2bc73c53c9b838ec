"""Which implementation serves a call, and what happens when it cannot."""

import dataclasses
import functools
import sys
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from every_option import assert_close, make

import jaxflash
from jaxflash.backends import cpu, reference

ARRAYS = {name: np.asarray(array) for name, array in make(only=()).items()}


pytestmark = pytest.mark.usefixtures("on_the_host")


@pytest.fixture
def replace_backend(monkeypatch):
    """Puts the reference, with the given refusal, in the place of a backend, and lists the platforms that it serves."""

    def replace(name, refusal=lambda *_: None):
        served = []

        def forward(spec, operands):
            served.append(spec.platform)
            return reference.forward(spec, operands)

        backend = types.SimpleNamespace(SERVES=cpu.SERVES, refusal=refusal, forward=forward)
        backend.backward = reference.backward
        monkeypatch.setitem(sys.modules, f"jaxflash.backends.{name}", backend)
        return served

    yield replace
    jax.clear_caches()


def lower(platforms, **options):
    # A new function each time, so that no earlier lowering is reused.
    function = jax.jit(lambda arrays: jaxflash.attention(**arrays, **options))
    return function.trace(ARRAYS).lower(lowering_platforms=platforms)


def test_the_platform_being_lowered_for_picks_the_backend(replace_backend):
    served = {name: replace_backend(name) for name in ("cuda", "pallas", "cpu", "ascend")}
    lower(("cuda", "rocm", "cpu"))
    assert served == {"cuda": ["cuda"], "pallas": ["rocm"], "cpu": ["cpu"], "ascend": []}


def test_a_platform_with_no_kernel_falls_back():
    with pytest.warns(jaxflash.FallbackWarning, match="no kernel for the platform neuron"):
        assert "custom_call" not in lower(("neuron",)).as_text()


@pytest.mark.parametrize("name, platform", [("cuda", "cpu"), ("cudnn", "cpu"), ("cpu", "cuda"), ("ascend", "tpu")])
def test_a_forced_backend_refuses_another_platform(name, platform):
    with pytest.raises(ValueError, match=f"cannot serve this call.*compiled for {platform}"):
        lower((platform,), implementation=name)


@pytest.mark.parametrize("dtype, size, cause", [(np.float64, 8, "float64"), (np.float32, 513, "head size of query")])
def test_what_no_kernel_takes_falls_back_unless_forced(dtype, size, cause):
    query = np.random.default_rng(0).standard_normal((3, 2, size)).astype(dtype)

    def gradient(implementation):
        call = functools.partial(jaxflash.attention, implementation=implementation)
        return jax.jit(jax.grad(lambda query: jnp.sin(call(query, query, query)).sum()))(query)

    with jax.enable_x64():
        with pytest.warns(jaxflash.FallbackWarning, match=cause):
            actual = gradient(None)
        assert actual.dtype == dtype
        np.testing.assert_allclose(actual, gradient("xla"), 0, 100 * np.finfo(dtype).eps)
        assert cause in jaxflash.explain(query, query, query).reason
        with pytest.raises(ValueError, match=f"implementation='cpu' cannot serve this call: .*{cause}"):
            gradient("cpu")


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit, jax.grad], ids=["eager", "jit", "grad"])
def test_a_fallback_warning_points_at_the_caller(transform):
    with jax.enable_x64(), pytest.warns(jaxflash.FallbackWarning) as warned:
        transform(lambda x: jaxflash.attention(x, x, x).sum())(np.ones((7, 1, 3)))
    assert {warning.filename for warning in warned} == {__file__}


def test_a_missing_backend_breaks_only_its_own_calls(monkeypatch):
    monkeypatch.setitem(sys.modules, "jaxflash.backends.pallas", None)
    assert "jaxflash_cpu_forward" in lower(("cpu",)).as_text()
    with pytest.raises(ValueError, match=r"failed to load \(ModuleNotFoundError"):
        lower(("rocm",), implementation="pallas")
    with pytest.warns(jaxflash.FallbackWarning, match=r"pallas backend .* failed to load"):
        lower(("rocm",))


def test_a_refused_gradient_stops_a_forced_call_before_its_forward_pass(replace_backend):
    served = replace_backend(
        "cpu", lambda spec, operands, wanted: "no bias gradient" if wanted and wanted.bias else None
    )
    bias = np.linspace(0, 1, 10, dtype=np.float32)

    def gradient(implementation):
        return jax.grad(lambda bias: jaxflash.attention(**ARRAYS, bias=bias, implementation=implementation).sum())(bias)

    with pytest.raises(ValueError, match="no bias gradient"):
        gradient("cpu")
    assert not served
    with pytest.warns(jaxflash.FallbackWarning, match="no bias gradient"):
        assert_close(gradient(None), gradient("reference"))


def test_explain_takes_shapes_and_tracers():
    explanation = jaxflash.explain(**jax.eval_shape(lambda: ARRAYS), is_causal=True)
    assert explanation.implementation == "cpu"
    assert all(part in str(explanation) for part in dataclasses.astuple(explanation))
    with pytest.raises(dataclasses.FrozenInstanceError):
        explanation.kernel = "another"

    traced = []
    jax.eval_shape(lambda arrays: traced.append(jaxflash.explain(**arrays, is_causal=True)), ARRAYS)
    assert traced == [explanation]
    assert jaxflash.explain(**ARRAYS, implementation="xla").implementation == "reference"


def test_explain_takes_another_function_first():
    x, pages = (jax.ShapeDtypeStruct(shape, np.float32) for shape in ((9, 2, 8), (4, 16, 2, 8)))
    assert jaxflash.explain(jaxflash.attention_varlen, x, x, x, [0, 4, 9]) == jaxflash.explain(x, x, x)
    paged = jaxflash.explain(jaxflash.paged_attention, x, pages, pages, [3, 1], 20)
    assert paged.implementation == "cpu"
    with pytest.raises(ValueError, match="does not offer softcap"):
        jaxflash.explain(jaxflash.paged_attention, x, pages, pages, [3, 1], 20, softcap=9.0, implementation="ascend")
    with pytest.raises(ValueError, match="calls no kernel"):
        jaxflash.explain(jnp.sin, x)
