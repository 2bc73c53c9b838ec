"""The cache of compiled kernels, and the choice of architecture. No GPU is needed."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import jaxflash
from jaxflash.backends.cuda import compiler, device, launch

PROGRAM = compiler.Program.of("common/summaries.cu", 80, {"kHasLengths": False, "kHasTracedWindow": False})


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """The programs that reach NVRTC, with an empty cache on disk."""
    if reason := compiler.unavailable():
        pytest.skip(reason)
    monkeypatch.setenv("JAXFLASH_CACHE_DIR", str(tmp_path / "cache"))
    compiled, real = [], compiler.compile_program
    monkeypatch.setattr(compiler, "compile_program", lambda program: compiled.append(program) or real(program))
    return compiled


def in_a_new_process(program):
    return compiler._cached_cubin.__wrapped__(program)


def test_a_cubin_is_compiled_once_and_again_if_its_entry_is_corrupt(compilations):
    cubin = in_a_new_process(PROGRAM)
    assert cubin.startswith(b"\x7fELF")
    assert in_a_new_process(PROGRAM) == cubin
    assert len(compilations) == 1

    (entry,) = compiler.cache_directory().iterdir()
    entry.write_bytes(entry.read_bytes()[:-9])
    assert in_a_new_process(PROGRAM) == cubin
    assert in_a_new_process(PROGRAM) == cubin
    assert len(compilations) == 2


def test_an_entry_under_another_ones_name_is_not_used(compilations):
    cubin = in_a_new_process(PROGRAM)
    (entry,) = compiler.cache_directory().iterdir()
    assert in_a_new_process(dataclasses.replace(PROGRAM, architecture=86)) != cubin
    (other_entry,) = set(compiler.cache_directory().iterdir()) - {entry}
    entry.write_bytes(other_entry.read_bytes())
    assert in_a_new_process(PROGRAM) == cubin


def test_threads_share_one_compilation(compilations):
    with ThreadPoolExecutor(4) as pool:
        cubins = set(pool.map(compiler.cubin, [dataclasses.replace(PROGRAM, architecture=87)] * 4))
    assert len(cubins) == len(compilations) == 1


@pytest.mark.parametrize(("variable", "folder"), [("JAXFLASH_CACHE_DIR", "x"), ("XDG_CACHE_HOME", "x/jaxflash")])
def test_a_tilde_is_the_home_folder(monkeypatch, tmp_path, variable, folder):
    monkeypatch.delenv("JAXFLASH_CACHE_DIR", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv(variable, "~/x")
    assert compiler.cache_directory() == tmp_path / folder


@pytest.mark.parametrize("architecture", [80, 90, 120])
def test_every_kernel_is_named_for_loading(compilations, architecture):
    if reason := compiler.unavailable(architecture):
        pytest.skip(reason)
    cubin = in_a_new_process(dataclasses.replace(PROGRAM, architecture=architecture))
    assert launch.kernel_names(cubin) == ["span_segments", "summarise_mask", "summarise_segments"]


@pytest.mark.parametrize("architecture", ["sm_100", "sm_120"])
def test_an_old_nvrtc_says_which_one_a_new_card_needs(compilations, monkeypatch, architecture):
    monkeypatch.setenv("JAXFLASH_CUDA_ARCH", architecture)
    monkeypatch.setattr(compiler, "version", lambda: (12, 6))
    monkeypatch.setattr(compiler, "_architectures", lambda: [80, 86, 89, 90])
    x = jax.ShapeDtypeStruct((1, 5, 1, 64), "float16")
    traced = jax.jit(lambda x: jaxflash.attention(x, x, x, implementation="cuda")).trace(x)
    with pytest.raises(ValueError, match=rf"{architecture} needs NVRTC 12\.8 or later, and this is 12\.6.*pip install"):
        traced.lower(lowering_platforms=("cuda",))


def test_a_cache_that_cannot_be_written_is_done_without(compilations):
    compiler.cache_directory().write_text("a file, where the folder should be")
    assert in_a_new_process(PROGRAM).startswith(b"\x7fELF")


def test_a_compiler_error_names_the_source_and_the_cause(compilations):
    with pytest.raises(RuntimeError, match=r"(?s)common/summaries.cu for sm_80.*kHasLengths"):
        in_a_new_process(compiler.Program("common/summaries.cu", 80))


@pytest.mark.parametrize("text, expected", [("sm_90", 90), ("sm_90a", 90), ("8.9", 89), ("120", 120)])
def test_architecture_from_the_environment(monkeypatch, text, expected):
    monkeypatch.setenv("JAXFLASH_CUDA_ARCH", text)
    assert device.architecture() == expected


def test_a_malformed_architecture_is_named(monkeypatch):
    monkeypatch.setenv("JAXFLASH_CUDA_ARCH", "hopper")
    with pytest.raises(ValueError, match="JAXFLASH_CUDA_ARCH is 'hopper'"):
        device.architecture()
