"""Which hardware a call is being compiled for."""

import enum

import jax


class Target(enum.Enum):
    GFX942 = "gfx942"  # and the older Instinct cards, which have the same 64 KiB of LDS and waves of 64
    GFX950 = "gfx950"
    GFX1100 = "gfx1100"  # and any Radeon card but the next: waves of 32, with 256 registers for each lane
    GFX1201 = "gfx1201"
    SM80 = "sm_80"  # and any NVIDIA GPU but Hopper: none has less than 99 KiB of shared memory
    SM90 = "sm_90"
    INTERPRETER = "interpreter"

    @property
    def is_nvidia(self) -> bool:
        return self in (Target.SM80, Target.SM90)


# By the start of an architecture's name. The first that matches counts.
_AMD_TARGETS = {"gfx950": Target.GFX950, "gfx12": Target.GFX1201, "gfx1": Target.GFX1100}


def _describe_device(platform: str) -> str:
    """The name of the abstract device, if any, and the architecture of a local one that it does not overrule."""
    abstract = jax.sharding.get_abstract_mesh().abstract_device
    kind = "" if abstract is None else abstract.device_kind
    try:
        local = jax.local_devices(backend=platform)[0]
    except RuntimeError:
        return kind
    return str(local.compute_capability) if kind in ("", local.device_kind) else kind


def detect(platform: str | None) -> Target:
    if platform == "rocm":
        device = _describe_device(platform)
        return next((target for prefix, target in _AMD_TARGETS.items() if device.startswith(prefix)), Target.GFX942)
    if platform == "cuda":
        device = _describe_device(platform)
        return Target.SM90 if device == "9.0" or "H100" in device or "H200" in device else Target.SM80
    return Target.INTERPRETER
