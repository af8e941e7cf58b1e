"""The exit status of commands, for every released spelling and position of their flags."""

import shutil
from pathlib import Path

import pytest

import orchestrator

from .support import DATA, RUNS, command, copy_files, copy_run, python, records_of, save

DRY = "dry_run=true"
ACCEPTED = [
    "--version",
    "+model=gpt2 --version",
    "--help",
    "-h",
    "+op=mm --help",
    "-h +collective=all_reduce",
    "+suite=smoke --help",
    "--cfg job",
    "-c job +model=gpt2",
    "+model=gpt2 --cfg=job --resolve",
    "+model=gpt2 --cfg job -p model",
    "--package model.layers -c job +model=gpt2",
    "+model=gpt2 --cfg job --package=_global_",
    "+model=file --cfg job",
    f"model=gpt2 strategy=fsdp {DRY}",
    f"++model=gpt2 ++steps=3 +warmup=1 {DRY}",
    f"+model=GPT2 +strategy=FSDP precision=BF16 {DRY}",
    f"+model=gpt2 steps=3 steps=4 {DRY}",
    f"+model=gpt2 'steps=${{warmup}}' warmup=3 {DRY}",
    f"+model=gpt2 device=cuda world_size=512 strategy=fsdp {DRY}",
    "+model=gpt2 dry_run=True",
    f"-m +model=gpt2 seed=1,2 {DRY}",
    f"+model=gpt2 --multirun seed=1,2 {DRY}",
    f"+model=gpt2 'seed=range(1,3)' {DRY} -m",
    f"-m 'model=glob(gpt2*)' 'seed=choice(1,2)' {DRY}",
    f"+suite=memory seed=1,2 {DRY}",
    f"+model=gpt2 search=batch strategy=ddp,fsdp {DRY}",
    f"--config-dir conf +model=deep {DRY}",
    f"+model=deep {DRY} --config-dir=conf",
    f"+model=deep -cd conf {DRY}",
    f"--config-path conf +model=deep {DRY}",
    f"-cp conf -cd paired/new +model=deep {DRY}",
    f"--config-dir paired/new --config-name config {DRY}",
    f"-cn config -cd paired/new steps=5 {DRY}",
    f"--config-name=config.yaml --config-dir=paired/new {DRY}",
    "list",
    "--json list",
    "--config-dir conf list",
    "describe gpt2",
    "describe file",
    "describe smoke",
    "--json describe mm",
    "describe --json fsdp strategy.wrap=size",
    "-cd conf describe deep",
    "resume sweep",
    "resume sweep/",
    "resume sweep --retry",
    "resume --retry sweep",
    "--retry resume sweep",
    "resume sweep --retry=failed",
    "resume sweep --retry=OOM,timeout,crashed,error,incorrect",
    "resume sweep --part 0/1",
    "resume sweep --part=1/2",
    "--part 0/2 resume sweep",
    "resume sweep timeout_s=10 +compile_timeout_s=20",
    f"resume sweep replicates=2 {DRY}",
    f"resume sweep replicates=2 launcher=slurm launcher.time=30 {DRY}",
    f"resume sweep replicates=2 --config-dir conf launcher=ours {DRY}",
    "compare sweep sweep",
    "compare sweep/results.jsonl sweep",
    "compare --json sweep sweep",
    "--json compare sweep sweep",
    "compare format=MARKDOWN sweep sweep",
    "compare sweep sweep +format=text",
    "compare sweep along=variant",
    "compare sweep along=variant baseline=foreach",
    "compare paired",
    "compare paired/base paired/new",
    f"-m paired +model=gpt2 seed=1,2 base.strategy=ddp +new.strategy=fsdp {DRY}",
    f"paired --config-dir conf +model=deep new.executor=compile {DRY}",
    "report sweep",
    "report sweep/results.jsonl",
    "report out=pages/both.html sweep inspected",
    "export sweep rows.md",
    "export sweep rows.CSV table=RANKS",
    "export format=csv sweep rows.txt",
    "export sweep rows.txt format=markdown",
    "export sweep rows.txt format=parquet table=samples",
    "export sweep rows.txt --json",
]
FAILED = [
    "resume format1",
    "resume format1 --retry=oom",
    "compare sweep inspected",
    "compare format1 along=variant policy=policy.yaml",
]
REFUSED = [
    "--unknown",
    "--multi +model=gpt2",
    "--cfg",
    "--cfg nonsense",
    "--config-dir",
    "-m",
    "gpt2",
    "lst",
    "steps=3",
    "+model=gpt2 extra",
    "+model=gpt3",
    "+model=gpt2 +op=mm",
    "+model=gpt2 stpes=3",
    "+model=gpt2 steps=0",
    "+model=gpt2 steps=many",
    "+model=gpt2 model.depth=3",
    "+model=gpt2 model.heads=7",
    "+model=gpt2 strategy=ddp,fsdp",
    "+model=gpt2 strategy=ddp strategy.wrap=size",
    "+model=gpt2 strategy=single world_size=2",
    "+model=gpt2 strategy=fsdp optimizer=rprop",
    "+model=gpt2 strategy=fsdp_tp world_size=3",
    "+model=gpt2 strategy=ddp world_size=2 batch_size=4 global_batch_size=6",
    "+model=gpt2 device=cpu precision=tf32",
    "+model=gpt2 device=cpu executor=cudagraphs",
    "+model=gpt2 executor=triton precision=fp32 'executor.kernels=[copies,linear,optimizer]'",
    "+model=gpt2 search=batch profile=true",
    "+model=gpt2 env.HF_TOKEN=x",
    "+model=gpt2 env.RANK=1",
    "+model=gpt2 hydra/launcher=joblib",
    "+model=gpt2 out=sweep",
    "+model=gpt2 --json",
    "+model=gpt2 --retry",
    "+model=gpt2 --part 0/1",
    "+model=gpt2 -p model",
    "+model=gpt2 --resolve",
    "+model=gpt2 --config-dir nowhere",
    "-m +model=gpt2 replicates=1,2",
    "-m +model=gpt2 strategy=ddp,single strategy.wrap=size",
    "+model=file",
    "+model=file model.path=nowhere.py:make",
    "+model=file model.path=own.py:nothing",
    "+op=mm shapes=8x8",
    "+op=mm 'variants=[nonsense]'",
    "+op=mm 'dtypes=[]'",
    "+op=mm shapes_file=nowhere.yaml",
    "+op=mm device=cpu timer=kernel",
    "+op=mm precision=bf16",
    "+op=mm batch_size=2",
    "+collective=all_reduce 'sizes=[large]'",
    "+suite=nonsense",
    "--config-name nowhere",
    "+model=gpt2 --cfg job -p nothing",
    "+suite=smoke --cfg job",
    "list gpt2",
    "doctor now",
    "doctor --json",
    "describe",
    "describe gpt3",
    "describe gpt2 fsdp",
    "resume",
    "resume nowhere",
    "resume conf",
    "resume sweep oom",
    "resume sweep --retry oom",
    "resume sweep --retry=ok",
    "resume sweep batch_size=4",
    "resume sweep --part 2/2",
    "resume sweep --part one",
    "resume sweep --part 0/1 --retry",
    "resume sweep --part 0/1 timeout_s=5",
    "compare",
    "compare sweep",
    "compare sweep nowhere",
    "compare sweep sweep sweep",
    "compare sweep sweep format=xml",
    "compare sweep sweep policy=nowhere.yaml",
    "compare sweep sweep baseline=eager",
    "compare sweep sweep along=variant",
    "compare sweep sweep colour=red",
    "compare sweep sweep -m",
    "compare sweep sweep --retry",
    "compare sweep along=seed",
    "compare sweep along=variant baseline=nonsense",
    "compare sweep newer",
    "compare sweep damaged",
    "paired",
    "paired +model=gpt2 sweep",
    "paired +model=gpt2 replicates=3",
    "paired +model=gpt2 new.search=batch",
    "paired +model=gpt2 new.out=x",
    "paired +model=gpt2 new.dir=nowhere",
    "paired +model=gpt2 new.python=nowhere",
    "paired +model=gpt2 new.seed=1 budget_s=0",
    "report",
    "report nowhere",
    "report newer",
    "report sweep page.html",
    "report sweep out=sweep/results.jsonl",
    "report sweep --cfg job",
    "export sweep",
    "export sweep rows.txt",
    "export sweep rows.csv table=steps",
    "export sweep rows.md table=ranks",
    "export sweep rows.json format=github table=samples",
    "export sweep sweep/plan.json",
    "export damaged rows.csv",
]


@pytest.fixture(autouse=True)
def files(in_an_empty_folder):
    copy_files()
    for name in ("sweep", "inspected", "paired", "format1"):
        copy_run(name)
    shutil.copytree(DATA / "manual" / "conf", "conf")
    Path("policy.yaml").write_text("{}")
    record = records_of(RUNS["largest"])[0]
    save("newer", [record | {"schema": 1000}])
    save("damaged", [record | {"summary": record["summary"] | {"step_ms_mean": "long"}}])


@pytest.mark.parametrize("line", ACCEPTED)
def test_success_is_0(line):
    said = command(line)
    assert said.status == 0 and said.out, said.err


@pytest.mark.parametrize("line", FAILED)
def test_a_failed_case_or_gate_is_1(line):
    said = command(line)
    assert said.status == 1 and said.out, said.err


@pytest.mark.parametrize("line", REFUSED)
def test_a_refusal_is_2_with_a_message_and_makes_no_folder(line):
    before = set(Path().iterdir())
    said = command(line)
    assert said.status == 2 and said.err and not said.out
    assert set(Path().iterdir()) == before


def test_no_arguments_show_the_help_and_are_2():
    said = command("")
    assert said.status == 2 and said.out == command("--help").out


def test_the_version_follows_the_name():
    assert command("--version").lines == [f"orchestrator {orchestrator.__version__}"]


@pytest.mark.parametrize(("line", "status"), [("list", 0), ("resume format1", 1), ("lst", 2)])
def test_the_process_ends_with_the_status(line, status):
    assert python(f"-m orchestrator {line}").status == status
