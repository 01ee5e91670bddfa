"""The prefix index, the cost model and the scheduler. No I/O."""
