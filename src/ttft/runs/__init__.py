"""The doctor, bench and compare as library calls: who to start, and what to send."""
