"""The prefix index, the cost model, the scheduler and the router. No I/O."""
