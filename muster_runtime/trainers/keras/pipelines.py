"""What a `tf.data.Dataset` allows, going by how it was built."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any, Iterator

from muster_runtime.fingerprint import SAMPLES

# These begin one pass over each input as their own pass begins, so one batch draws all of a pass's seeds.
ONE_PASS = {
    *("AssertCardinality", "Batch", "Cache", "Filter", "FlatMap", "IgnoreErrors", "Interleave", "Map"),
    *("Options", "PaddedBatch", "ParallelBatch", "ParallelInterleave", "ParallelMap", "Prefetch", "Shard"),
    *("Shuffle", "Skip", "Take", "Unbatch", "Zip"),
}
SEED_SIZE = 4
IGNORE_EXTERNAL_STATE = 1


class Pipeline:
    def __init__(self, dataset: Any) -> None:
        self._stages = list(_stages(dataset))
        self._functions = [each.function for stage in self._stages for each in stage._functions()]
        self._operations = {node.op for function in self._functions for node in _nodes(function.graph)}

    @classmethod
    def of(cls, data: Any) -> Pipeline | None:
        tf = sys.modules.get("tensorflow")
        dataset = getattr(data, "_original_dataset", data)  # of one that a strategy has distributed
        return cls(dataset) if tf and isinstance(dataset, tf.data.Dataset) else None

    @property
    def calls_python(self) -> bool:
        return any("PyFunc" in name for name in self._operations)

    @property
    def caches(self) -> bool:
        return any(_kind(stage) == "Cache" for stage in self._stages)

    @property
    def can_skim(self) -> bool:
        """Whether reading a pass's first batch leaves it as reading the whole pass would."""
        if self.calls_python or self._shuffles_within:
            return False
        shuffles = any(hasattr(stage, "_seed2") for stage in self._stages)
        return not shuffles or all(_kind(stage) in ONE_PASS for stage in self._stages if stage._inputs())

    @property
    def seed_variables(self) -> list[Any]:
        """The state of the random layers and generators that its functions use."""
        return [variable for function in self._functions for variable in _seed_variables(function)]

    def shares_a_shuffle_with(self, other: Pipeline) -> bool:
        """If so, each pass over the one changes the order of the other's next."""
        reshuffling = {
            id(stage) for stage in self._stages if getattr(stage, "_reshuffle_each_iteration", False)
        }
        return any(id(stage) in reshuffling for stage in other._stages)

    def save_iterator(self, iterator: Any, path: Path) -> None:
        """Writes nothing unless the iterator's state is all that decides what comes next."""
        tf = sys.modules["tensorflow"]
        if (
            not hasattr(iterator, "_iterator_resource")
            or self.calls_python
            or self.caches
            or self._draws_in_order
        ):
            return
        try:
            state = tf.raw_ops.SerializeIterator(
                resource_handle=iterator._iterator_resource, external_state_policy=IGNORE_EXTERNAL_STATE
            )
        except tf.errors.OpError:  # not every kind of stage can be saved
            return
        tf.raw_ops.SaveV2(prefix=str(path), tensor_names=["state"], shape_and_slices=[""], tensors=[state])

    def restore_iterator(self, iterator: Any, path: Path) -> None:
        tf = sys.modules["tensorflow"]
        [state] = tf.raw_ops.RestoreV2(
            prefix=str(path), tensor_names=["state"], shape_and_slices=[""], dtypes=[tf.variant]
        )
        tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=state)

    def why_unrepeatable(self) -> str | None:
        if any(_is_unseeded(stage) for stage in self._stages) or any(map(_seeds_nothing, self._functions)):
            return "its tf.data pipeline shuffles without a seed"
        if self._stages[0].options().deterministic is False or any(
            getattr(stage, "_deterministic", None) in (False, "false") for stage in self._stages
        ):
            return "its tf.data pipeline has deterministic=False"
        return None

    def outline(self) -> list[Any]:
        """For a fingerprint: the samples that it starts from, its seeds, and how it divides them."""
        names = ("_tensors", "_filenames", "_seed", "_seed2", "_batch_size", "_count", "_start", "_stop")
        values = [getattr(stage, name, None) for stage in self._stages for name in names]
        tensors = [each for value in values for each in (value if isinstance(value, list) else [value])]
        return [sample_of(tensor) for tensor in tensors if hasattr(tensor, "numpy")]

    @property
    def _draws_in_order(self) -> bool:
        """Whether its functions draw seeded numbers. Parallel calls race for theirs, and so never repeat."""
        in_order = (stage for stage in self._stages if not _kind(stage).startswith("Parallel"))
        functions = [each.function for stage in in_order for each in stage._functions()]
        return any(
            _seed_variables(function) or any(map(_has_seed, _nodes(function.graph))) for function in functions
        )

    @property
    def _shuffles_within(self) -> bool:
        return any(name.startswith(("ShuffleDataset", "RandomDataset")) for name in self._operations)


def sample_of(tensor: Any) -> Any:
    """Some rows of a TensorFlow tensor, which may be too large to copy."""
    if not tensor.shape.rank:
        return str(tensor.numpy()) if tensor.dtype.is_integer else None
    rows = tensor[:: max(len(tensor) // SAMPLES, 1)].numpy()
    if rows.dtype == object:  # strings, which as paths may move with the job
        return [len(tensor), [each.rpartition(b"/")[2] for each in rows.ravel() if isinstance(each, bytes)]]
    return [len(tensor), rows]


def _stages(dataset: Any) -> Iterator[Any]:
    yield dataset
    for each in dataset._inputs():
        yield from _stages(each)


def _kind(stage: Any) -> str:
    return type(stage).__name__.lstrip("_").partition("Dataset")[0]


def _seed_variables(function: Any) -> list[Any]:
    integers = (
        each for each in function.variables if each.dtype.is_integer and each.shape.is_fully_defined()
    )
    return [each for each in integers if each.shape.num_elements() <= SEED_SIZE]


def _has_seed(node: Any) -> bool:
    return any(name in node.attr and node.attr[name].i for name in ("seed", "seed2"))


def _nodes(graph: Any) -> list[Any]:
    definition = graph.as_graph_def()
    called = (node for function in definition.library.function for node in function.node_def)
    return [*definition.node, *called]


def _is_unseeded(stage: Any) -> bool:
    return hasattr(stage, "_seed2") and int(stage._seed) == int(stage._seed2) == 0


def _seeds_nothing(function: Any) -> bool:
    """Whether a function, such as `interleave`'s, makes a dataset that is shuffled without a seed."""
    constant = sys.modules["tensorflow"].get_static_value
    return any(
        operation.type.startswith("ShuffleDataset")
        and [constant(seed) for seed in operation.inputs[2:4]] == [0, 0]
        for operation in function.graph.get_operations()
    )
