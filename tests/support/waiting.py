import time


def wait_until(condition, what, timeout=60):
    """Returns the first true value of `condition()`."""
    began = time.monotonic()
    while not (value := condition()):
        waited = time.monotonic() - began
        assert waited < timeout, f"waited {timeout} s for {what}"
        time.sleep(min(0.02 + waited / 10, 0.3))  # asking must not take the CPU from what is awaited
    return value
