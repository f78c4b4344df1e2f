"""`muster up`: the web server, the Celery worker and beat, and a local agent, as threads of one process."""
