"""Predicts a step's memory, messages and time on any number of ranks, and searches over layouts."""
