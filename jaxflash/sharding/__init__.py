"""Splits a call over devices by batch and by heads. `plan` says how, and `automatic` finds out what XLA chose."""
