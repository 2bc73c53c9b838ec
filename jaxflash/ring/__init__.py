"""Attention over a sequence that is split across devices."""

from jaxflash.ring.api import ring_attention
from jaxflash.ring.zigzag import from_zigzag, to_zigzag

__all__ = ["from_zigzag", "ring_attention", "to_zigzag"]
