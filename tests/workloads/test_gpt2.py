"""The built-in GPT-2 is GPT-2."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.plan.request import read_config
from orchestrator.workloads.base import BuildRequest
from orchestrator.workloads.models import samples
from orchestrator.workloads.models.gpt2 import Gpt2
from orchestrator.workloads.models.samples import fixed_batches
from orchestrator.workloads.models.specs import Gpt2Spec

CPU = torch.device("cpu")


# The published sizes, plus 47 rows of padding in the vocabulary.
@pytest.mark.parametrize(
    ("words", "parameters"),
    [
        ("model=gpt2", 124_439_808 + 47 * 768),
        ("model=gpt2-medium", 354_823_168 + 47 * 1024),
        ("model=gpt2-large", 774_030_080 + 47 * 1280),
        ("model=gpt2-xl", 1_557_611_200 + 47 * 1600),
        ("model=gpt2 model.bias=false", 124_475_904 - 768 * (12 * 11 + 1)),
    ],
)
def test_parameter_counts(words, parameters):
    spec = read_config(words.split(), []).model
    with torch.device("meta"):
        built = sum(parameter.numel() for parameter in Gpt2(spec).parameters())
    assert built == spec.parameters == parameters


def test_the_loss_is_that_of_transformers():
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    sizes = {"n_layer": 2, "n_embd": 32, "n_head": 4, "vocab_size": 99, "initializer_range": 0.3}
    theirs = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes)).eval()
    ours = Gpt2(Gpt2Spec(layers=2, width=32, heads=4, vocab_size=99))
    with torch.no_grad():
        for mine, (name, other) in zip(ours.parameters(), theirs.named_parameters(), strict=True):
            other.add_(0.1 * torch.randn_like(other))
            mine.copy_(other.t() if ".c_" in name else other)
    tokens = torch.randint(99, (3, 17))
    expected = theirs(tokens, labels=tokens).loss
    torch.testing.assert_close(ours(tokens[:, :-1], tokens[:, 1:]), expected)


@settings(max_examples=30)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(1, 3), st.integers(0, 99))
def test_the_global_batch_is_the_same_however_it_is_split(ranks, micro_batches, rows, seed):
    def tokens(rows, micro_batches=1, rank=0, ranks=1):
        request = BuildRequest(CPU, torch.float32, rows, 8, seed, micro_batches, rank, ranks)
        return [batch.args[0] for batch in fixed_batches(request, samples.tokens(1000))]

    (whole,) = tokens(ranks * micro_batches * rows)
    parts = [part for rank in range(ranks) for part in tokens(rows, micro_batches, rank, ranks)]
    assert torch.equal(torch.cat(parts), whole)
    assert len(whole.unique(dim=0)) == len(whole)
