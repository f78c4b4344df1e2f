"""The job spec: its schema, and how files become one."""
