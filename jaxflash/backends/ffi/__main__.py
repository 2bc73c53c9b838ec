"""Rewrites xla_ffi/table.h from the table in `core.spec`."""

from jaxflash.backends.ffi import header

header.PATH.write_text(header.text())
