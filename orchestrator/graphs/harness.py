"""The end of every graph's script. It may import nothing but torch and the standard library."""

import argparse
import math
import operator  # noqa: F401
import random
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from math import inf, nan  # noqa: F401
from pathlib import Path
from typing import Any

import torch
import torch.utils.checkpoint
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

# The check sets it to 0, since no two executors draw the same numbers.
DROPOUT = 1

# The graph goes here.
DEVICE = "cpu"
RECORD: dict[str, Any] = {}
Graph = torch.nn.Identity
# The graph ends here.


def made_up(spec: dict[str, Any], shape: list[int], seed: int) -> Tensor:
    """Values in the recorded range."""
    generator, count = torch.Generator(DEVICE).manual_seed(seed), math.prod(shape)
    draw: dict[str, Any] = {"generator": generator, "device": DEVICE}
    low, high = spec["low"], spec["high"]
    if "std" in spec:
        parts = 2 if "complex" in spec["dtype"] else 1
        dtype = torch.float64 if spec["dtype"] in ("float64", "complex128") else torch.float32
        values = torch.randn((*shape, parts), dtype=dtype, **draw)
        values = values.mul_(spec["std"]).add_(spec["mean"]).clamp_(low, high)
        values = torch.view_as_complex(values) if parts == 2 else values[..., 0]
    elif isinstance(low, float):
        values = torch.full(shape, low, dtype=torch.float64, device=DEVICE)
    elif spec.get("unique") == "all":
        inner = random.Random(seed).sample(range(low + 1, high), count - 2)
        values = torch.tensor([low, *inner, high], device=DEVICE).view(shape)
    else:
        low, high = (torch.tensor(end, dtype=torch.int64, device=DEVICE) for end in (low, high))
        width = (high.double() - low.double() + 1).clamp(1, 2**62).long()
        values = torch.randint(2**61, shape, **draw)
        if (dim := spec.get("unique")) is not None:
            steps = random.Random(seed).sample(range(int(width.min())), shape[dim])
            line = torch.tensor(steps, device=DEVICE).view(-1, *[1] * (len(shape) - 1 - dim))
            values = values.narrow(dim, 0, 1) + line
        values = low + values % width
    if spec.get("sorted"):
        values = values.flatten().sort().values.view(shape)
        values.view(-1)[0], values.view(-1)[-1] = low, high
    if isinstance(where := spec.get("where"), str):
        mask = torch.ones(shape, dtype=torch.bool, device=DEVICE).tril(shape[-1] - shape[-2])
        values = values.masked_fill(mask if where == "causal" else ~mask, spec["special"])
    elif where:
        mask = torch.rand(shape, **draw) < where
        if shape and where < 1:
            # A row that is masked throughout gives NaN.
            mask[..., 0] = spec["special"] is True
        values = values.masked_fill(mask, spec["special"])
    return values


def make_inputs() -> list[Any]:
    saved = RECORD["saved"] and torch.load(Path(__file__).with_name(RECORD["saved"]))
    inputs = list(RECORD["inputs"])
    for place, spec in enumerate(inputs):
        if isinstance(spec, dict):
            shape, stride, offset = spec["shape"], spec["stride"], spec["offset"]
            reach = sum((size - 1) * step for size, step in zip(shape, stride, strict=True))
            tensor = torch.zeros(
                offset + max(reach, 0) + 1,
                dtype=getattr(torch, spec["dtype"]),
                device="cpu" if spec.get("on_host") else DEVICE,
            ).as_strided(shape, stride, offset)
            own = tuple(slice(None if step else 1) for step in stride)
            values = saved[place][own] if saved else made_up(spec, list(tensor[own].shape), place)
            tensor[own].copy_(values)
            inputs[place] = tensor.detach().requires_grad_(spec["requires_grad"])
    return inputs


def executed(executor: Any) -> Callable[..., Any]:
    """The graph under an executor: a name, FILE.py:FUNCTION, or a function of the module."""
    graph, thunder_options = Graph(), RECORD["thunder"]
    options: dict[str, Any] = {
        "compile": {},
        "max-autotune": {"mode": "max-autotune-no-cudagraphs"},
        "aot_eager": {"backend": "aot_eager"},
    }
    if executor == "eager":
        return graph
    if executor == "thunder":
        import thunder

        return thunder.jit(graph, **thunder_options)
    if executor == "thunderfx":
        from thunder.dynamo import ThunderCompiler

        options[executor] = {"backend": ThunderCompiler(**thunder_options)}
    if executor in options:
        return with_dynamic_sizes(torch.compile(graph, dynamic=False, **options[executor]))
    if isinstance(executor, str):
        file, _, name = executor.rpartition(":")
        file, name = (file, name) if name.isidentifier() else (executor, "make")
        sys.path.append(str(Path(file).parent))
        executor = runpy.run_path(file)[name]
    made = executor(graph)
    return graph if made is None else made


def with_dynamic_sizes(compiled: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        for place, dims in RECORD["dynamic"].items():
            torch._dynamo.maybe_mark_dynamic(args[place], dims)
        return compiled(*args)

    return call if RECORD["dynamic"] else compiled


def as_recorded(executor: Any) -> Callable[..., Any]:
    """In the graph's own modes. Gradients also flow back from the inputs that it changes."""
    function = cache(partial(executed, executor))
    dtype = RECORD["autocast"] and getattr(torch, RECORD["autocast"])
    changed = [place for place in RECORD["changes"] if RECORD["inputs"][place]["requires_grad"]]

    def call(*args: Any) -> tuple[Any, ...]:
        casts = torch.autocast(DEVICE, dtype) if dtype else nullcontext()
        with torch.set_grad_enabled(RECORD["grad_enabled"]), casts:
            outputs = function()(*args)
        outputs = outputs if isinstance(outputs, tuple | list) else [outputs]
        return *outputs, *(args[place] for place in changed)

    return call


def make(device: Any, executors: Any = None, dropout: int = 1) -> tuple[Any, ...]:
    """For `python -m orchestrator +op=file`. Unlike the rest, this needs the orchestrator."""
    from orchestrator import Variant

    global DEVICE, DROPOUT
    DEVICE, DROPOUT = torch.device(device).type, dropout
    inputs, specs = make_inputs(), RECORD["inputs"]
    given = [n for n, spec in enumerate(specs) if isinstance(spec, dict) and "on_host" not in spec]

    def variant(executor: Any) -> Any:
        function = as_recorded(executor)

        def call(*tensors: Tensor) -> Any:
            own = dict(zip(given, tensors, strict=True))
            return function(*(own.get(place, value) for place, value in enumerate(inputs)))

        return Variant(call, consumes_inputs=bool(RECORD["changes"]))

    fixed = [k for k, n in enumerate(given) if "std" not in specs[n] or "special" in specs[n]]
    dtype = RECORD["compute_dtype"] and getattr(torch, RECORD["compute_dtype"])
    variants = {name: variant(each) for name, each in (executors or RECORD["executors"]).items()}
    return variants, [inputs[n] for n in given], {"fixed": fixed, "compute_dtype": dtype}


def make_without_dropout(device: Any, executors: Any = None) -> tuple[Any, ...]:
    return make(device, executors, dropout=0)


class Widened(TorchDispatchMode):
    """Computes in one dtype, whichever floating one the graph or autocast asks for."""

    dtype, supports_higher_order_operators = torch.float64, True

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        asked = (kwargs or {}).get("dtype")
        wide = {"dtype": self.dtype} if asked is not None and asked.is_floating_point else {}
        return func(*args, **(kwargs or {}) | wide)


def step(function: Callable[..., Any], inputs: list[Any], backward: bool) -> dict[str, Any]:
    """Outputs, changed inputs and gradients by name."""
    args = [each.clone() if n in RECORD["changes"] else each for n, each in enumerate(inputs)]
    outputs = function(*args)
    found = {f"output {n}": output for n, output in enumerate(outputs)}
    found |= {f"input {n}": args[n] for n in RECORD["changes"]}
    leaves = {n: each for n, each in enumerate(inputs) if getattr(each, "requires_grad", False)}
    if backward and (roots := [each for each in outputs if getattr(each, "requires_grad", False)]):
        seeds = [cotangent(n, root.shape, root.dtype, root.device) for n, root in enumerate(roots)]
        gradients = torch.autograd.grad(roots, list(leaves.values()), seeds, allow_unused=True)
        found |= {f"the gradient of input {n}": g for n, g in zip(leaves, gradients, strict=True)}
    return found


@cache
def cotangent(seed: int, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Its values are exact in every dtype."""
    generator = torch.Generator(device).manual_seed(seed)
    values = torch.randint(-8, 9, shape, generator=generator, device=device) / 4
    return values.to(dtype) if shape else torch.ones((), dtype=dtype, device=device)


def results(function: Callable[..., Any], wide: torch.dtype | None = None) -> dict[str, Any]:
    """Without dropout, and in `wide` throughout if that is given."""
    global DROPOUT
    inputs, mode = make_inputs(), Widened()
    context: AbstractContextManager[Any] = mode if wide else nullcontext()
    for n, each in enumerate(inputs):
        if wide and isinstance(each, Tensor) and each.is_floating_point():
            mode.dtype, inputs[n] = wide, each.detach().to(wide).requires_grad_(each.requires_grad)
    try:
        DROPOUT = 0
        with context:
            found = step(function, inputs, backward=True)
    finally:
        DROPOUT = 1
    return {name: torch.as_tensor(x).detach() for name, x in found.items() if x is not None}


def distance(got: Tensor, want: Tensor) -> float:
    kind = torch.complex128 if want.is_complex() else torch.float64
    gaps = (got.to(kind) - want.to(kind)).abs().nan_to_num(nan=inf, posinf=inf)
    return gaps.masked_fill((got == want) | (got.isnan() & want.isnan()), 0).norm().item()


@cache
def expected() -> tuple[dict[str, Any], dict[str, Any] | None]:
    """Eager's results, and the same in higher precision; None if it draws random numbers."""
    state = (torch if DEVICE == "cpu" else torch.get_device_module(DEVICE)).get_rng_state
    before, eager = state(), results(as_recorded("eager"))
    if not torch.equal(before, state()):
        return eager, None
    wide = torch.float32 if RECORD["compute_dtype"] in ("bfloat16", "float16") else torch.float64
    try:
        return eager, results(as_recorded("eager"), wide)
    except RuntimeError:
        return eager, eager


def check(function: Callable[..., Any]) -> str | None:
    """What is wrong. An executor's error against higher precision may be four times eager's."""
    (eager, truth), got = expected(), results(function)
    unit = {"bfloat16": 2**-7, "float16": 2**-10}.get(RECORD["compute_dtype"], 1e-5)
    unit = max(unit, 1e-3) if RECORD["tf32"] else unit
    # A bias before a norm has no gradient but rounding errors, as large as the others' are.
    gradients = [t for name, t in (truth or {}).items() if "gradient" in name and t.numel()]
    scale = max((t.norm().item() / math.sqrt(t.numel()) for t in gradients), default=0.0)
    for name, want in eager.items():
        own = got.get(name, torch.zeros_like(want))
        if (own.shape, own.dtype) != (want.shape, want.dtype):
            return f"{name} is {own.dtype} {list(own.shape)}, not {want.dtype} {list(want.shape)}"
        if truth is None:
            if own.isnan().any() and not want.isnan().any():
                return f"{name} has NaN"
            continue
        true, inexact = truth[name], want.is_floating_point() or want.is_complex()
        size = true[true.abs() < 1e30].abs().double().norm().item() if inexact else 0
        if "gradient" in name and size < unit**2 * (usual := scale * math.sqrt(true.numel())) < inf:
            size = usual
        limit = max(4 * distance(want, true), (4 if truth is eager else 1.5) * unit * size)
        if not (error := distance(own, true)) <= limit:
            return f"{name} is off by {error:.3g}, and {limit:.3g} is allowed"
    return None


def wall_ms(function: Callable[..., Any], backward: bool, steps: int) -> float:
    inputs, samples = make_inputs(), []
    wait = (lambda: None) if DEVICE == "cpu" else torch.accelerator.synchronize
    for _ in range(2 + steps):
        wait()
        began = time.perf_counter()
        step(function, inputs, backward)
        wait()
        samples.append((time.perf_counter() - began) * 1e3)
    return statistics.median(samples[2:])


def prepare(device: str) -> None:
    global DEVICE
    DEVICE = torch.device(device).type
    if DEVICE == "cuda" and not torch.cuda.is_available():
        sys.exit("This graph was captured on a GPU, and torch finds none. Try --device cpu.")
    torch.backends.cuda.matmul.fp32_precision = "tf32" if RECORD["tf32"] else "ieee"


def main() -> int:
    parser = argparse.ArgumentParser(description="Checks the graph against eager, and times it.")
    parser.add_argument("executors", nargs="*", help="names, or FILE.py:FUNCTION")
    parser.add_argument("--device", default=DEVICE)
    parser.add_argument("--steps", type=int, default=20)
    options, failed = parser.parse_args(), False
    steps = max(1, options.steps)
    prepare(options.device)
    print(f"Captured with torch {RECORD['versions']['torch']}; this is {torch.__version__}.")
    print(f"Wall time on {DEVICE} in ms, the median of {steps} calls.")
    for name in dict.fromkeys(["eager", *(options.executors or RECORD["executors"])]):
        function, checked = (as_recorded(RECORD["executors"].get(name, name)) for _ in range(2))
        try:
            wrong = None if name == "eager" else check(checked)
            phases = {"forward": False} | ({"with backward": True} if RECORD["backward"] else {})
            times = (f"{k} {wall_ms(function, v, steps):.4g}" for k, v in phases.items())
            verdict = "random, so not compared" if expected()[1] is None else "agrees with eager"
            verdicts = [] if name == "eager" else [verdict]
            line = f"WRONG: {wrong}" if wrong else ", ".join([*times, *verdicts])
        except Exception as error:
            wrong = line = f"FAILED: {type(error).__name__}: {error}"
        print(f"{name}: {line}")
        failed |= wrong is not None
    return int(failed)
