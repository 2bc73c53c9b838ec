"""The compiled extension, and which product and operators CANN offers."""

import enum
import functools
import importlib
import re
from types import ModuleType

import jax

TARGET = "jaxflash_ascend_operator"


class Product(enum.Enum):
    """The families that Huawei's documents tell apart. Each value matches the names of its chips."""

    A2_OR_A3 = r"Ascend910(B\d|_93).*"
    INFERENCE_CARD = r"Ascend310P.*"
    ASCEND_950 = r"Ascend(950|910_95).*"
    OTHER = r".*"


# Huawei offers these on Atlas A2 and A3. The libraries may have them on other products too.
_A2_OR_A3_ONLY = ("aclnnFlashAttentionScoreV3", "aclnnFlashAttentionVarLenScoreV4", "aclnnFusedInferAttentionScoreV2")


@functools.cache
def extension() -> ModuleType:
    """The extension module, with its staged handler registered. It loads without CANN."""
    module = importlib.import_module("jaxflash.backends._ascend_ffi")
    jax.ffi.register_ffi_target(TARGET, module.staged_handler(), platform="cpu")
    return module


def chip() -> str:
    """The name of the NPUs' chip. Raises `RuntimeError` with the cause where there is no CANN or no NPU."""
    try:
        return extension().chip()
    except ImportError as error:
        raise RuntimeError(f"the Ascend extension, which is built on Linux only, did not load ({error})") from error


def product(chip: str) -> Product:
    return next(product for product in Product if re.fullmatch(product.value, chip))


def absences() -> dict[str, str]:
    """Why each optional function that this installation of CANN lacks is missing."""
    return extension().absences()


def absence(name: str) -> str | None:
    """Why a function, or either phase of an operator, is missing."""
    return absences().get(name) or absences().get(f"{name}GetWorkspaceSize")


def has(*names: str) -> bool:
    """Whether all of these operators can run here."""
    is_a2_or_a3 = product(chip()) is Product.A2_OR_A3
    return all(not absence(name) and (is_a2_or_a3 or name not in _A2_OR_A3_ONLY) for name in names)
