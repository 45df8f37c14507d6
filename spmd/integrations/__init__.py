"""Runs other libraries' training loops through spmd. Each module imports its own library."""
