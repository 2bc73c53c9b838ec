"""Splits a call over devices by batch and by heads. `partition` says how, and `automatic` finds out what XLA chose."""
