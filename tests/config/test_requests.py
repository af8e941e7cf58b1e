"""What a command line means, and what is refused."""

import codecs
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator import RequestError
from orchestrator.benchmarks.model.config import ModelConfig
from orchestrator.config.parse import parse, to_yaml
from orchestrator.plan.request import read_config, read_request
from orchestrator.settings.parser import settings_of

from ..cases import plan, plan_config


def read(words, *folders, name=None):
    return read_config(words.split(), folders, name)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("stpes=1", "Unknown key stpes. Did you mean steps?"),
        ("+stpes=1", "Did you mean steps?"),
        ("++model.layer=1", "Did you mean model.layers?"),
        ("model.batch_size=1", "Did you mean batch_size, without"),
        ("layers=1", "Did you mean model.layers"),
        ("strategy=fsdp strategy.bucket_cap_mb=1", "It exists only with strategy=ddp."),
        ("device=gpu", "Did you mean cuda?"),
        ("out=~no-such-user/x", "unknown user"),
        ("model=file model.path=~no-such-user/x.py", "No such file"),
        ("+strategy=fdsp", "Did you mean fsdp?"),
        ("precision=bf16-mixd", "Did you mean bf16-mixed?"),
        ("phase=trian", "Did you mean train?"),
        ("executor=compile executor.backend=inducter", "Did you mean inductor?"),
        ("steps=0", "a whole number from 1"),
        ("steps=true", "a whole number"),
        ("steps=1.5", "a whole number"),
        ("lr=nan", "a number"),
        ("timeout_s=inf", "a number above 0"),
        ("steps=1,2", "several values"),
        ("strategy=ddp,fsdp", "several options"),
        ("steps=(", "Cannot parse 'steps=('"),
        ("steps=${nothing}", "Cannot resolve steps"),
        ("hydra.job.chdir=true", "would have no effect"),
        ("hydra.run.dir=x out=y", "Give one of them"),
        ("world_size=2", "strategy=single runs on one rank"),
        ("strategy=fsdp_compile executor=eager", "contradicts executor=eager"),
        ("strategy=fsdp_compile executor.fullgraph=true", "executor.scope=block"),
        ("executor=compile executor.backend=eager executor.mode=max-autotune", "would ignore it"),
        ("model.heads=5", "does not divide"),
        ("seq_len=2048", "model.max_seq_len=2048"),
        ("phase=backward grad_accum=2", "cannot accumulate"),
        ("strategy=ddp world_size=2 batch_size=3 global_batch_size=8", "Try 6 or 12"),
        ("batch_size=2 grad_accum=2 global_batch_size=8", "contradicts"),
        ("optimizer=rmsprop optimizer_impl=fused", "no fused rmsprop"),
        ("strategy=fsdp optimizer=rprop", "sharded weights"),
        ("strategy=fsdp optimizer=sgd optimizer_impl=fused", "FSDP's sharded weights"),
        ("strategy=tp optimizer=rprop", "rprop cannot update the weights that tensor parallelism"),
        ("strategy=tp optimizer=sgd optimizer_impl=fused", "that tensor parallelism splits"),
        ("strategy=pp strategy.shard=2 optimizer=rprop", "FSDP's sharded weights"),
        ("strategy=hsdp optimizer=rprop", "FSDP's sharded weights"),
        ("device=cpu precision=bf16 optimizer=sgd optimizer_impl=fused", "unchanged"),
        ("strategy=fsdp precision=fp16-mixed strategy.param_dtype=bfloat16", "contradicts"),
        ("device=cpu precision=tf32", "needs a CUDA GPU"),
        ("device=cpu strategy=fsdp strategy.cpu_offload=true", "needs a CUDA GPU"),
        ("device=cpu executor=compile executor.mode=reduce-overhead", "CUDA graphs"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        read(f"+model=gpt2 {words}")


@pytest.mark.parametrize("optimizer", ["rprop", "sgd optimizer_impl=fused"])
def test_a_pipeline_alone_has_plain_weights_for_any_optimizer(optimizer):
    config = read(f"+model=gpt2 strategy=pp world_size=2 optimizer={optimizer}")
    assert config.optimizer == optimizer.split()[0]


@pytest.mark.parametrize("workload", ["model=gpt2", "op=mm", "op=einsum", "collective=all_reduce"])
@pytest.mark.parametrize("word", ["humidity=1", "epochs=3", "verbose=true"])
def test_a_key_that_resembles_no_other_gets_no_suggestion(workload, word):
    with pytest.raises(RequestError, match=f"Unknown key {word.partition('=')[0]}") as refusal:
        read(f"{workload} {word}")
    assert "Did you mean" not in str(refusal.value)


@pytest.mark.parametrize("word", ["+experiment=big", "dataset=c4", "launcher=ours"])
def test_an_unknown_group_or_option_points_to_config_dir(word):
    with pytest.raises(RequestError, match="--config-dir"):
        read(f"model=gpt2 {word}")


@pytest.mark.parametrize(
    ("words", "multirun", "out"),
    [
        ("hydra.run.dir=a", False, "a"),
        ("hydra.sweep.dir=b", True, "b"),
        ("hydra.run.dir=a", True, "a"),
        ("hydra.run.dir=a hydra.sweep.dir=b", False, "a"),
        ("hydra.run.dir=a hydra.sweep.dir=b", True, "b"),
        ("hydra.run.dir=a hydra.sweep.dir=b suite=ddp_vs_fsdp", False, "b"),
        ("hydra.run.dir=outputs/${hydra.job.name}/${seed} seed=3", False, "outputs/orchestrator/3"),
    ],
)
def test_hydras_folders_are_the_output_folder(words, multirun, out):
    assert read_request(["model=gpt2", *words.split()], multirun=multirun).shared.out == out


def test_spellings_of_one_case_have_one_id():
    spellings = [
        "+model=gpt2 +strategy=fsdp_compile",
        "model=GPT2 strategy=FSDP executor=compile phase=Train",
        "executor=compile ++strategy=fsdp model=gpt2 +batch_size=2 out=elsewhere timeout_s=9",
        "model=gpt2 strategy=fsdp_compile global_batch_size=4 strategy.min_params=5 lr=1e-4",
    ]
    assert len({plan(words).case.id for words in spellings}) == 1
    changes = ["", "seed=1", "model.bias=false", "strategy.wrap=whole", "executor.scope=block"]
    assert len({plan(f"{spellings[0]} {change}").case.id for change in changes}) == len(changes)


@given(st.data())
def test_a_key_with_one_letter_lost_or_swapped_gets_its_name_back(data):
    key = data.draw(st.sampled_from([name for name in settings_of(ModelConfig) if len(name) > 4]))
    at = data.draw(st.integers(0, len(key) - 2))
    typo = data.draw(
        st.sampled_from(
            [key[:at] + key[at + 1 :], key[:at] + key[at + 1] + key[at] + key[at + 2 :]]
        )
    )
    if typo != key:
        with pytest.raises(RequestError, match=rf"Did you mean {key}\?"):
            parse({"model": {"family": "gpt2"}, typo: 1})


@given(
    st.sampled_from(list(settings_of(ModelConfig))),
    st.one_of(st.none(), st.booleans(), st.integers(), st.floats(), st.text(), st.lists(st.none())),
)
def test_any_value_is_refused_or_accepted_with_the_right_type(key, value):
    setting = settings_of(ModelConfig)[key]
    try:
        got = getattr(parse({"model": {"family": "gpt2"}, key: value}), key)
    except RequestError as error:
        assert key in str(error)
    else:
        if got is value is None:
            return
        assert isinstance(got, tuple) == setting.many
        for item in got if setting.many else [got]:
            assert type(item) is setting.scalar or item in setting.choices


@settings(max_examples=25)
@given(st.text(alphabet="ab1 ,()[]=:'\"\\é#", min_size=1, max_size=8))
def test_a_path_stays_text(name):
    assert read_config(["model=gpt2", f"out=runs/{name}"], []).out == f"runs/{name}"


MINE = "# My café model.\ndefaults: [gpt2]\nlayers: 3\ndropout: 1e-1\n"


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("mine.yaml", MINE.encode()),
        ("mine.yml", MINE.encode()),
        ("mine.yaml", codecs.BOM_UTF8 + MINE.replace("\n", "\r\n").encode()),
        ("mine.yaml", MINE.encode("utf-16")),
        ("mine.yaml", MINE.encode("cp1252")),
        ("mine.yaml", ("---\n" + MINE.replace(": 3", ': "3"')).encode()),
    ],
)
def test_a_config_of_the_user_as_editors_save_it(tmp_path, name, data):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / name).write_bytes(data)
    model = read("+model=mine", tmp_path).model
    assert (model.name, model.layers, model.width, model.dropout) == ("mine", 3, 768, 0.1)


def test_experiments_and_primary_configs(tmp_path):
    (tmp_path / "experiment").mkdir()
    body = "defaults:\n{}  - override /model: gpt2\n  - override /strategy: ddp_compile\n"
    body += "steps: ${{warmup}}\n"
    experiment = "# @package _global_\n" + body.format("")
    (tmp_path / "experiment/big.yaml").write_bytes(codecs.BOM_UTF8 + experiment.encode())
    (tmp_path / "mine.yaml").write_text(body.format("  - orchestrator\n  - _self_\n"))
    for config in (
        read("+experiment=big warmup=7", tmp_path),
        read("warmup=7", tmp_path, name="mine"),
    ):
        assert (config.model.name, config.executor.name, config.steps) == ("gpt2", "compile", 7)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("mine", "defaults: [gpt2]\nlayer: 3", "Did you mean model.layers?"),
        ("mine", "defaults: [gpt2]\nlayers: 3\nlayers: 4", "duplicate key layers"),
        ("mine", "layers: [", "mine.yaml: while parsing"),
        ("mine", "- 1", "holds a list"),
        ("mine", "layers: 3", "no `family`"),
        ("mine", "defaults: [gtp2]", "gtp2"),
        ("mine", "defaults: [mine]", "includes itself"),
        ("mine", "defaults: [gpt2]\nhydra: {job: {env_set: {A: b}}}", "would have no effect"),
        ("gpt2", "family: gpt2\nlayers: 3", "hidden by a built-in model"),
    ],
)
def test_a_faulty_config_file(tmp_path, name, text, message):
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / f"{name}.yaml").write_text(text)
    with pytest.raises(RequestError, match=re.escape(message)):
        read(f"+model={name}", tmp_path)


@pytest.mark.parametrize(
    ("source", "target", "message"),
    [
        ("def make(): ...", "mien.py", "Did you mean"),
        ("def make(): ...", "mine.py:mak", "Did you mean make?"),
        ("def make(:", "mine.py", "line 1, is not valid Python"),
        ("def make(batchsize): ...", "mine.py", "Did you mean batch_size?"),
    ],
)
def test_a_faulty_model_file_is_refused_without_running_it(tmp_path, source, target, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(RequestError, match=re.escape(message)):
        read(f"+model=file model.path={tmp_path}/{target}")


def test_an_option_is_not_merged_into_a_saved_config(tmp_path):
    (tmp_path / "config.yaml").write_text(
        to_yaml(plan_config(read("model=gpt2-tiny strategy=ddp"))[0])
    )
    assert read("precision=bf16 executor=compile", tmp_path, name="config").precision.name == "bf16"
    for words in ("model=gpt2", "strategy=fsdp"):
        with pytest.raises(RequestError, match="cannot replace"):
            read(words, tmp_path, name="config")


def test_experiments_merge_and_need_their_header(tmp_path):
    (tmp_path / "experiment").mkdir()
    for name, text in (
        ("a", "# @package _global_\nsteps: 3"),
        ("b", "# @package _global_\nseed: 4"),
        ("c", "seed: 5"),
    ):
        (tmp_path / f"experiment/{name}.yaml").write_text(text)
    config = read("model=gpt2 +experiment=[a,b]", tmp_path)
    assert (config.steps, config.seed) == (3, 4)
    with pytest.raises(RequestError, match="@package _global_"):
        read("model=gpt2 +experiment=c", tmp_path)
