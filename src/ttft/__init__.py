"""Find out why a language model is slow to start answering.

The command line and its files are the stable interface. Sub-packages are internal.
"""
