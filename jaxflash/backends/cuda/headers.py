"""The numbers that the kernels' shared headers define, so that Python need not repeat them."""

import functools
import re

from jaxflash.backends.cuda.compiler import KERNELS


@functools.cache
def constant(name: str) -> int:
    """The value of `inline constexpr int name = digits;` in a header that the host and NVRTC both compile."""
    text = "".join(path.read_text() for path in sorted(KERNELS.rglob("*.h")))
    found = re.findall(rf"inline constexpr int {name} = (\d+);", text)
    if len(found) != 1:
        raise LookupError(f"the kernels' headers must define {name} once, as a plain number, but got {found}")
    return int(found[0])
