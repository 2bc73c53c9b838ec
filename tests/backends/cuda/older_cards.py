"""Makes the portable kernels run on a newer GPU as they do on an older one."""

import contextlib
import dataclasses

import pytest

from jaxflash.backends.cuda import compiler, sm80_tiles

# Shared memory of one multiprocessor: an RTX 4090's or a consumer Blackwell's, and an A100's.
OLDER_CARDS_KB = (100, 164)

_HEADER = "ptx/mma.cuh"
_SWITCHES = ("kSinceHopper = __CUDA_ARCH__ >= 900;", "kSinceAda = __CUDA_ARCH__ >= 890;")


def header_before_hopper():
    text = (compiler.KERNELS / _HEADER).read_text()
    for switch in _SWITCHES:
        assert switch in text
        text = text.replace(switch, switch.replace("__CUDA_ARCH__", "800"))
    return _HEADER, text


@contextlib.contextmanager
def card_with(shared_kb):
    """Chooses tiles for that much shared memory, and for an older card's amount also the branches before Hopper.

    It concerns programs that are lowered inside it. Yields the set of `(kernel, row of TILES)` that they get.
    """
    add_kernel, reached = sm80_tiles.add_kernel, set()

    def add_as_older(launch, kernel, spec, *arguments, **options):
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sm80_tiles._SHARED_KB, launch.architecture, shared_kb)
            tiles = add_kernel(launch, kernel, spec, *arguments, **options)
        rows = [row._replace(resident=tiles.resident) for row in sm80_tiles.TILES[kernel]]
        if tiles in rows:  # batch invariance, 8 bits and latent attention alter a row
            reached.add((kernel, rows.index(tiles)))
        if shared_kb in OLDER_CARDS_KB:
            # A generated header takes the place of the file of its name, and is part of the caches' keys.
            role = options.get("role", kernel)
            program = launch.programs[role]
            headers = (*program.generated_headers, header_before_hopper())
            launch.programs[role] = dataclasses.replace(program, generated_headers=headers)
        return tiles

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sm80_tiles, "add_kernel", add_as_older)
        yield reached
