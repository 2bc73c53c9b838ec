"""Checks what users pass, and reduces it to a `Spec` and `Operands`."""
