from jobs.frameworks.base import Framework
from jobs.frameworks.generic import Generic
from jobs.frameworks.pytorch import PyTorch
from jobs.frameworks.tensorflow import TensorFlow

FRAMEWORKS: dict[str, Framework] = {"generic": Generic(), "pytorch": PyTorch(), "tensorflow": TensorFlow()}

__all__ = ["FRAMEWORKS", "Framework"]
