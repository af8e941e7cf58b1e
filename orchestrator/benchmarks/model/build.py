"""Builds this rank's copy of a case's model, and reduces what the model returns to a loss."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ...measure.exceptions import is_out_of_memory
from ...measure.inputs import BatchCount, count_inputs, first_tensor
from ...parallel import precision
from ...parallel.mesh import World
from ...parallel.strategies import layout_of, strategy_of
from ...results.case import Case
from ...settings.training import WITHOUT_GRADIENTS, model_spec_of
from ...workloads.base import Batch, BuildRequest, Model, WorkloadError, derive_seed
from ...workloads.usercalls import tensors_in


def build_model(case: Case, world: World) -> Model:
    spec, layout = model_spec_of(case), layout_of(case)
    request = BuildRequest(
        device=world.device,
        dtype=precision.weights_dtype(case),
        batch_size=case.batch_size,
        seq_len=case.seq_len,
        seed=case.seed,
        micro_batches=case.grad_accum,
        rank=layout.data_rank(world.rank),
        ranks=layout.data,
        compute_dtype=getattr(torch, case.dtype),
    )
    model = spec.build(request)
    if case.is_own_model and strategy_of(case).communicates:
        model.module.register_forward_hook(_expose_loss)
    # After the build, so that the case has the last word over what a user's file sets at import.
    precision.set_tf32(case)
    # Ranks start from the same weights, and must not also share their dropout masks.
    # Under a model's own plan, tensor-parallel ranks have the same activations and must keep them.
    alike = 1 if model.structure.splits else layout.tensor
    torch.manual_seed(derive_seed(case.seed, f"rank {world.rank // alike}"))
    # A model that is in training mode already keeps the parts that its author put in eval mode.
    if case.phase in WITHOUT_GRADIENTS:
        model.module.eval()
    elif not model.module.training:
        model.module.train()
    return model


def _expose_loss(module: nn.Module, inputs: Any, output: Any) -> Any:
    """FSDP starts its backward from the output's tensors, and finds none in an unknown object."""
    known = isinstance(output, Tensor | Mapping | tuple | list) or is_dataclass(output)
    return {"loss": output.loss} if not known and hasattr(output, "loss") else None


def count_batch(model: Model, case: Case, batch: Batch) -> BatchCount:
    """A whole micro-batch, before ranks take their shares of it."""
    rows, length = model.rows, model.seq_len
    if not case.is_own_model:
        # A model of Transformers may have tokens for an encoder, for a decoder, or for neither.
        texts = [own.numel() for name, own in batch.kwargs.items() if name.endswith("input_ids")]
        tokens = sum(texts) or None
        if length and batch.args:
            tokens = batch.args[0].numel() if model.stream else rows and rows * length
        return BatchCount(rows, tokens, None, tokens)
    count = count_inputs(model.module, batch.args, batch.kwargs)
    # A loader's last batch may be short. One that seems too long does not have the batch first.
    too_long = rows and (count.samples or 0) > rows
    first = first_tensor(batch.args, batch.kwargs)
    sequence_first = first is not None and first.shape[:2] == (length, rows)
    if (model.stream is None and case.file) or too_long or sequence_first:
        count = count._replace(samples=rows)
    if stated := case.workload_args.get("tokens"):
        return count._replace(tokens=stated, positions=None)
    # Embeddings, of the sizes that were asked for.
    starts = (set(own.shape[:2]) for own in tensors_in(batch) if own.ndim > 1)
    if count.tokens is None and rows and length and {rows, length} in starts:
        return count._replace(tokens=rows * length)
    return count


def input_shapes(model: Model, case: Case) -> dict[str, list[int]] | None:
    """Of a model whose inputs depend on its task, and so do not follow from the settings."""
    batch = model.batches[0]
    named = batch.kwargs or dict(zip(("images", "labels"), batch.args, strict=False))
    unused = ("labels", "decoder_input_ids") if case.phase == "generate" else ()
    shapes = {name: list(own.shape) for name, own in named.items() if name not in unused}
    return shapes if model.task else None


def as_loss(output: Any) -> Tensor | None:
    """The output's `loss`, else its first scalar, else the sum of the means of its tensors."""
    named = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
    tensors = list(floating_tensors(named if isinstance(named, Tensor) else output))
    # The same choice with and without gradients, so that every phase reports the same loss.
    scalar = next((tensor for tensor in tensors if tensor.ndim == 0), None)
    if scalar is not None:
        return scalar
    means = [own.mean(dtype=torch.promote_types(own.dtype, torch.float32)) for own in tensors]
    return sum(means[1:], means[0]) if means else None


def floating_tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        if value.is_complex():
            yield torch.view_as_real(value)
        elif value.is_floating_point() and value.numel():
            yield value
        return
    if is_dataclass(value) and not isinstance(value, Mapping):
        value = [getattr(value, field.name) for field in fields(value)]
    elif isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        for item in value:
            yield from floating_tensors(item)


@contextmanager
def blaming_inputs(architecture: str | None, task: str | None) -> Iterator[None]:
    """For the first pass of a model that has not yet run on the inputs made up for its `task`."""
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if task is None or is_out_of_memory(error):
            raise
        raise WorkloadError(
            f"{architecture} failed on the synthetic inputs for {task}. With model=file you can "
            f"give your own. {type(error).__name__}: {error}"
        ) from error
