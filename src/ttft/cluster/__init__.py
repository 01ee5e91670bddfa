"""Engines and load workers on many machines. Only this package imports Ray."""
