"""Functions of a file of records: figures, comparisons, and one diagnosis of the wait."""
