"""The sizes at which a run can go on with the same samples in each step and the same result."""

from __future__ import annotations

import dis
import inspect
from types import CodeType, FunctionType
from typing import Any, Iterator

import torch

from muster_runtime.runs.identity import is_users_file
from muster_runtime.trainers.dealing import BatchPlan
from muster_runtime.trainers.lightning.loaders import Recipe
from muster_runtime.trainers.lightning.package import PACKAGES, is_built_in, is_sharded

# A step that names one of these depends on how its batch is spread over the ranks.
ACROSS_RANKS = frozenset(
    {
        "all_gather",
        "all_gather_into_tensor",
        "all_gather_object",
        "all_reduce",
        "all_to_all",
        "all_to_all_single",
        "reduce_scatter",
        "get_world_size",
        "world_size",
        "num_devices",
        "num_nodes",
    }
)


def allowed(plan: BatchPlan, *, may_grow: bool) -> list[int]:
    """Micro-batches stay whole: nothing shows that `training_step` treats its samples one by one."""
    return [size for size in plan.sizes() if plan.ranks % size == 0 or (may_grow and size % plan.ranks == 0)]


def reason_to_stay(trainer: Any, recipes: dict[str, Recipe | None]) -> str | None:
    model = trainer.lightning_module
    if is_sharded(trainer) or not is_built_in(trainer.strategy, "SingleDeviceStrategy", "DDPStrategy"):
        return f"its strategy is {type(trainer.strategy).__name__}"
    if not model.automatic_optimization:
        return "it optimizes manually"
    if "dataloader_iter" in inspect.signature(model.training_step).parameters:
        return "its training_step fetches its own batches"
    if "train-1" in recipes:
        return "it trains from several loaders"
    if "train-0" not in recipes or None in recipes.values():
        return "it has iterable data, or a loader or sampler of its own"
    if trainer.world_size > 1 and any(each and each.seed is None for each in recipes.values()):
        return "it shares out its data by itself"
    if trainer.reload_dataloaders_every_n_epochs or trainer.overfit_batches:
        return "its loaders are rebuilt as it trains"
    if any(isinstance(each, torch.optim.LBFGS) for each in trainer.optimizers):
        return "LBFGS repeats each step's passes"
    if any(isinstance(each, torch.nn.SyncBatchNorm) for each in model.modules()):
        return "it normalises batches across ranks"
    if callback := changing_accumulation(trainer):
        return f"{callback} changes its accumulation"
    if any(_reads(each.on_train_batch_start, "batch") for each in (model, *trainer.callbacks)):
        return "its on_train_batch_start works on the batch"
    if names := sorted(
        ACROSS_RANKS.intersection(name for code in _step_code(model) for name in code.co_names)
    ):
        return f"its training step uses {names[0]}"
    return None


def reason_not_to_grow(trainer: Any) -> str | None:
    """Ranks that share a step's batches each log other values, and would then decide otherwise."""
    monitors = {
        getattr(each, "monitor", None) for each in (*trainer.callbacks, *trainer.lr_scheduler_configs)
    }
    texts = {each for code in _step_code(trainer.lightning_module, models=False) for each in _texts(code)}
    for name in sorted(each for each in monitors if isinstance(each, str)):
        base = name.rpartition("_")[0] if name.endswith(("_epoch", "_step")) else name
        validated = trainer.enable_validation and "train" not in name and base not in texts
        if not validated:
            return f"it monitors {name}, which is logged in training"
    return None


def changing_accumulation(trainer: Any) -> str | None:
    names = ("GradientAccumulationScheduler", "StochasticWeightAveraging")
    return next((type(each).__name__ for each in trainer.callbacks if is_built_in(each, *names)), None)


class FirstBatch:
    """Sees whether training carries something from one micro-batch to the next, which ranks cannot share."""

    def __init__(self, model: Any, recipe: Recipe | None, generator: Any) -> None:
        self._model = model
        self._buffers = {name: each.detach().to("cpu", copy=True) for name, each in model.named_buffers()}
        self._shuffles_globally = bool(recipe and recipe.shuffle and recipe.seed is None and not generator)
        self._random = torch.get_rng_state()

    def reason_not_to_grow(self) -> str | None:
        for name, buffer in self._model.named_buffers():
            if name in self._buffers and not torch.equal(buffer.cpu(), self._buffers[name]):
                return f"each batch updates {name}"
        if self._shuffles_globally and not any(
            torch.equal(torch.get_rng_state(), each) for each in self._idle()
        ):
            return "it shuffles with the generator that its steps draw from"
        return None

    def _idle(self) -> Iterator[torch.Tensor]:
        """The random states that mean no draw but, perhaps, that of the sampler's seed."""
        yield self._random
        generator = torch.Generator()
        generator.set_state(self._random)
        torch.empty((), dtype=torch.int64).random_(generator=generator)
        yield generator.get_state()


def _step_code(model: Any, *, models: bool = True) -> Iterator[CodeType]:
    """`training_step`, the `forward` of each layer, and what they call by name, outside the frameworks."""
    waiting = [(model, model.training_step)]
    if models:
        waiting += {type(each): (each, each.forward) for each in model.modules()}.values()
    seen = set()
    while waiting:
        owner, function = waiting.pop()
        function = inspect.unwrap(getattr(function, "__func__", function))
        if not inspect.isfunction(function) or function in seen:
            continue
        seen.add(function)
        if (function.__module__ or "").startswith(("torch.", "torchmetrics", *PACKAGES)):
            continue
        for code in _nested(function.__code__):
            yield code
            for name in code.co_names:
                found = inspect.getattr_static(type(owner), name, None), function.__globals__.get(name)
                waiting += [(owner, each) for each in found if isinstance(each, (staticmethod, FunctionType))]


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _texts(code: CodeType) -> Iterator[str]:
    for constant in code.co_consts:
        yield from (
            each for each in (constant if isinstance(constant, tuple) else [constant]) if type(each) is str
        )


def _reads(method: Any, name: str) -> bool:
    code = getattr(method, "__code__", None)
    if code is None or not is_users_file(code.co_filename):
        return False
    used = (
        each.argval if isinstance(each.argval, tuple) else (each.argval,)
        for each in dis.get_instructions(code)
    )
    return any(name in names for names in used)
