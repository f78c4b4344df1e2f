"""TensorFlow support. Importing it does not import TensorFlow."""

from muster_runtime.tensorflow.server import Server, ServerError

__all__ = ["Server", "ServerError"]
