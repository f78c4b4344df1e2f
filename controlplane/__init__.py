"""The Django project, and everything that speaks HTTP."""
