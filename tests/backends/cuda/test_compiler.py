"""The cache of compiled kernels, and the choice of architecture. No GPU is needed."""

import pytest

from jaxflash.backends.cuda import compiler, device

PROGRAM = compiler.Program.of("common/summaries.cu", 80, {"kHasLengths": False})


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
    return compiler.cubin.__wrapped__(program)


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
