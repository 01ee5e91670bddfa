"""Functions of a file of records: summaries, breakdowns, fits and findings."""
