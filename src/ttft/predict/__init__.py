"""Predicting waits: a calculator, a simulator and a tuner."""
