"""A job may train several times, as in a loop over seeds or in stages. Each run has its own checkpoints.

The first keeps them in the job's checkpoint directory, and later ones in `run-2/`, `run-3/` and so on.
"""
