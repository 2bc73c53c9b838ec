"""What every layer shares: the description of a call, and its limits."""
