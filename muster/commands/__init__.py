"""Reading a job's command without running it."""
