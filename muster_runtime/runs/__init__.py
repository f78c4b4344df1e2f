"""A job may train several times: in a loop over seeds, or in stages. Each such run has its own checkpoints."""
