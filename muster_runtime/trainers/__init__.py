"""Callbacks for trainers that own their loop. Each module imports its framework; this one imports none.

All three save straight after a step, and before an evaluation that follows it. On resuming they do
what was still due after that step, so that schedules and early stopping see every evaluation once.
"""
