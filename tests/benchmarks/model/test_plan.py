"""What `auto` becomes on each kind of machine."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import RequestError
from orchestrator.benchmarks.model.rules import split_batch

from ...cases import machine, plan


@pytest.mark.parametrize(
    ("words", "on", "expected"),
    [
        ("strategy=fsdp", machine(), ("cpu", 2, (2, 64), "fp32")),
        ("strategy=fsdp", machine(gpus=8), ("cuda", 8, (32, 1024), "bf16-mixed")),
        ("strategy=single", machine(gpus=8), ("cuda", 1, (32, 1024), "bf16-mixed")),
        ("strategy=ddp device=cpu", machine(gpus=8), ("cpu", 2, (2, 64), "fp32")),
        ("strategy=ddp", machine(1, 16, (7, 5)), ("cuda", 1, (8, 1024), "fp16-mixed")),
        ("model.max_seq_len=128", machine(gpus=1), ("cuda", 1, (32, 128), "bf16-mixed")),
    ],
)
def test_defaults(words, on, expected):
    case = plan(f"model=gpt2 {words}", on).case
    assert (case.device, case.world_size, case.shape, case.precision) == expected


def test_more_ranks_than_gpus_share_them():
    assert plan("model=gpt2 strategy=ddp world_size=3", machine(gpus=2)).shared_device
    assert not plan("model=gpt2 strategy=ddp world_size=2", machine(gpus=2)).shared_device


@pytest.mark.parametrize(
    ("words", "on", "message"),
    [
        ("device=cuda", machine(), "no NVIDIA driver"),
        ("precision=tf32", machine(), "needs a CUDA GPU"),
        ("precision=bf16", machine(1, 16, (7, 0)), "Ampere"),
        ("device=accelerator", machine(), "torch.accelerator has 0"),
        (
            "device=accelerator strategy=ddp world_size=2",
            machine(accelerators=("X",)),
            "so 2 on node",
        ),
        (
            "device=accelerator executor=cudagraphs",
            machine(accelerators=("X",)),
            "needs a GPU with CUDA",
        ),
        ("executor=compile", machine(cpp_compiler=None), "compiler"),
        ("executor=compile", machine(1, versions={"triton": None}), "pip install triton"),
        ("strategy=ddp world_size=100000", machine(), "more workers"),
        ("strategy=ddp global_batch_size=12", machine(gpus=8), "not a multiple of 8 data-parallel"),
        ("global_batch_size=8 batch_size=4 phase=forward", machine(), "cannot accumulate"),
    ],
)
def test_what_a_machine_cannot_run(words, on, message):
    with pytest.raises(RequestError, match=message):
        plan(f"model=gpt2 {words}", on)


def test_a_file_model_gets_the_sizes_that_it_names(tmp_path):
    (tmp_path / "m.py").write_text("def make(batch_size=5): ...\ndef fixed(device): ...")
    words = f"model=file model.path={tmp_path}/m.py"
    assert plan(words).case.shape == (5,)
    assert plan(f"{words} batch_size=3").case.shape == (3,)
    assert plan(f"{words}:fixed").case.shape is None
    with pytest.raises(RequestError, match="function that takes `batch_size`"):
        plan(f"{words}:fixed global_batch_size=4")


@given(
    total=st.integers(1, 200),
    ranks=st.integers(1, 6),
    batch_size=st.none() | st.integers(1, 8),
    grad_accum=st.none() | st.integers(1, 8),
    usual=st.integers(1, 32),
)
def test_a_global_batch_is_met_exactly_or_refused(total, ranks, batch_size, grad_accum, usual):
    fits = [
        (r, total // ranks // r)
        for r in range(1, total + 1)
        if total % (ranks * r) == 0
        and batch_size in (None, r)
        and grad_accum in (None, total // ranks // r)
        and (batch_size or grad_accum or r <= usual)
    ]
    sizes = {"total": total, "ranks": ranks, "batch_size": batch_size, "grad_accum": grad_accum}
    if fits:
        assert split_batch(**sizes, largest=usual) == max(fits)
    else:
        with pytest.raises(RequestError, match=f"global_batch_size={total}"):
            split_batch(**sizes, largest=usual)
