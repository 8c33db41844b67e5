"""How a step calls a store: retries, batch sizes, the rate limit and progress."""
