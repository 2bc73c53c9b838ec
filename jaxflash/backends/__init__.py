"""The implementations of attention. `protocol` says what each provides."""
