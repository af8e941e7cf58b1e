"""Multiruns and suites: what they expand to, in which order it runs, and what is missing."""

import itertools
import re
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from orchestrator import RequestError
from orchestrator.config.compose import Composer, compose
from orchestrator.config.overrides import quoted, swept, value_of
from orchestrator.config.sources import options
from orchestrator.launch.placement import Allocation, Member
from orchestrator.plan import saved, schedule
from orchestrator.plan.amend import Amendment
from orchestrator.plan.request import read_request
from orchestrator.plan.schedule import plan_points
from orchestrator.results.files import to_plain

from ..cases import machine
from ..stored import command

SUITE = """\
settings:
  model: gpt2
  env: {NCCL_DEBUG: WARN}
matrix:
  strategy: [ddp, fsdp]
  batch_size: [8, 16]
exclude:
  - {strategy: DDP, batch_size: 16}
include:
  - {strategy: single, batch_size: 1, env.FLAG: True, env.OCTAL: 010}
"""


def sweep(words):
    return read_request(words.split(), multirun=True)


def points(words, on=None):
    return plan_points(sweep(words), Allocation.of(on or machine()))


def cases(words, on=None):
    return [point.case for point in schedule.distinct(points(words, on))]


def test_hydras_ways_to_sweep():
    found = cases("model=glob(gpt2-*,exclude=*l*) seed=range(1,3) model.bias=choice(true,false)")
    assert [(c.workload, c.seed, c.workload_args["bias"]) for c in found] == list(
        itertools.product(["gpt2-medium", "gpt2-tiny"], [1, 2], [True, False])
    )
    found = cases("op=add shapes=[[1,2]],[[3]] dtypes=[fp32],[bf16]")
    assert [(c.shape, c.dtype) for c in found] == list(
        itertools.product([(1, 2), (3,)], ["float32", "bfloat16"])
    )


def test_a_key_is_left_out_where_it_has_no_meaning():
    found = cases("model=gpt2 strategy=ddp,fsdp strategy.reshard_after_forward=true,false")
    assert [c.strategy_args.get("reshard_after_forward") for c in found] == [None, True, False]


def test_what_cannot_run_is_skipped_with_its_reason():
    found = points("model=gpt2 strategy=ddp device=cpu,cuda world_size=2,3 global_batch_size=8")
    assert [point.skip and point.skip.split()[0] for point in found] == [
        None, "global_batch_size=8", "device=cuda", "global_batch_size=8",
    ]  # fmt: skip
    assert len({point.case.id for point in found}) == 4
    ran = [
        p.case.world_size for p in points("suite=scaling strategy=ddp", machine(4)) if not p.skip
    ]
    assert ran == [1, 2, 4]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("strategy=ddp,fdsp", "Did you mean fsdp?"),
        ("strategy=ddp,fsdp strategy.reshard=true", "Unknown key strategy.reshard"),
        ("seed=1,2 stpes=1", "Did you mean steps?"),
        ("steps=1,0", "a whole number from 1"),
        ("world_size=2,4", "runs on one rank"),
        ("lr=interval(0,1)", "not a list of values"),
        ("seed=range(0)", "gives no value"),
        ("seed=range(1000000000000)", "may have 10,000"),
        ("seed=range(101) steps=range(1,101)", "10,100 points"),
        ("seed=range(11) replicates=10000", "at most 100,000 cases"),
        ("replicates=1,2", "replicates holds for the whole run"),
        ("launcher=local,slurm", "launcher holds for the whole run"),
        ("env.RANK=1", "set by the launch"),
        ("env.HF_TOKEN=x", "looks like a secret"),
        ("env=x", "env.NCCL_ALGO=Ring"),
        ("env.A-B=1", "not the name of a variable"),
        ("suite=smok", "Did you mean smoke?"),
        ("launcher=slurm launcher.time=1h", "not a time"),
        ("launcher=slurm launcher.nnodes=2", "Did you mean launcher.nodes?"),
        ("launcher.nodes=2", "launcher="),
        ("launcher=nodes launcher.nodes=2 launcher.rdzv_endpoint=a:b", "not HOST:PORT"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        sweep(f"model=gpt2 {words}")


@pytest.mark.parametrize(
    "words",
    [
        "model=gpt2 strategy=fsdp_compile executor.scope=block steps=3 model.layers=${steps}",
        "op=mm shapes=[[1,2,3],[4,5,6]] timer=wall timer.kernels=a,b out=null",
        "model=gpt2 env.A=True env.B=1e3 launcher=slurm launcher.setup=[a,'b,c']",
    ],
)
def test_the_quick_composer_agrees_with_hydra(words):
    assert Composer((), None).compose(words.split()) == compose(words.split())


TEXT = st.text(st.characters(codec="utf-8", exclude_categories=["Cc"]), max_size=12)


@given(st.lists(TEXT, min_size=1, max_size=3))
def test_quoted_values_of_a_variable_stay_as_they_are(values):
    texts = swept("env.A", ",".join(map(quoted, values)))
    assert [value_of("env.A", text) for text in texts] == values


def test_a_suite_and_what_the_command_line_does_to_it(tmp_path):
    (tmp_path / "mine.yaml").write_text(SUITE)
    found = cases(f"suite={tmp_path}/mine.yaml")
    assert [(c.strategy, c.batch_size) for c in found] == [
        ("ddp", 8), ("fsdp", 8), ("fsdp", 16), ("single", 1),
    ]  # fmt: skip
    assert found[3].env == {"FLAG": "True", "NCCL_DEBUG": "WARN", "OCTAL": "010"}
    found = cases(f"suite={tmp_path}/mine.yaml batch_size=4 seed=1,2")
    assert [(c.strategy, c.batch_size, c.seed) for c in found] == list(
        itertools.product(["ddp", "fsdp", "single"], [4], [1, 2])
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_suite_as_an_editor_saves_it(tmp_path, encoding):
    (tmp_path / "clean.yaml").write_text(SUITE)
    (tmp_path / "saved.yml").write_text(f"---\n{SUITE}\n\n", encoding, newline="\r\n")
    assert cases(f"suite={tmp_path}/saved.yml") == cases(f"suite={tmp_path}/clean.yaml")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("matrix:", "matrx:", "Did you mean matrix?"),
        ("DDP", "dpp", "never occurs"),
        ("[8, 16]", "[]", "no value for batch_size"),
        ("  batch_size: [8, 16]", "  strategy: [ddp]", "repeats the key strategy"),
        ("env.FLAG: True", "replicates: 2", "Put it under `settings`"),
        ("env.FLAG: True", "stpes: 2", "Did you mean steps?"),
        ("[8, 16]", "[" * 40 + "]" * 40, "nested more than"),
    ],
)
def test_a_faulty_suite(tmp_path, old, new, message):
    (tmp_path / "mine.yaml").write_text(SUITE.replace(old, new))
    with pytest.raises(RequestError, match=re.escape(message)):
        sweep(f"suite={tmp_path}/mine.yaml")


# The smoke suite has a test that really runs it.
@pytest.mark.parametrize("name", sorted(options("suite", []).keys() - {"smoke"}))
def test_every_point_of_a_built_in_suite_can_run(name):
    node = Member(0, machine(8))
    nodes = Allocation(tuple(replace(node, node=number) for number in range(8)))
    assert not [point.skip for point in plan_points(sweep(f"suite={name}"), nodes) if point.skip]


def test_a_search_opens_only_the_keys_that_are_left_open():
    found = cases("model=gpt2 search=best executor=eager checkpointing=none,full")
    assert {(c.strategy, c.executor, c.checkpointing) for c in found} == set(
        itertools.product(["ddp", "fsdp"], ["eager"], ["none", "full"])
    )


def test_a_request_and_its_plan_come_back_from_their_files(tmp_path):
    rows = (
        "model: gpt2, strategy: fsdp",
        "op: mm",
        "collective: broadcast",
        "model: gpt2, executor: liger",
    )
    rows += ("model: gpt2, strategy: ddp, emulate: true, world_size: 8, network.intra_gb_per_s: 9",)
    (tmp_path / "all.yaml").write_text("include:\n" + "".join(f"  - {{{row}}}\n" for row in rows))
    words = [
        f"suite={tmp_path / 'all.yaml'}",
        r"env.A=\${x} \\",
        "launcher=slurm",
        "launcher.setup=echo ${HOME:-/}",
    ]
    request = read_request(words)
    assert request.shared.launcher.setup == ("echo ${HOME:-/}",)
    (tmp_path / "request.json").write_text(saved.request_text(request))
    assert saved.load_request(tmp_path) == request
    planned = saved.keep_plan(tmp_path, request, plan_points(request, Allocation.of(machine())))
    # The first plan counts, whatever a later job's node would make of the request.
    kept = saved.keep_plan(tmp_path, request, plan_points(request, Allocation.of(machine(8))))
    assert to_plain(kept) == to_plain(planned)
    later = Amendment(["timeout_s=9", "launcher.nodes=3"]).apply(request)
    assert {point.timeout_s for point in saved.load_plan(tmp_path, later)} == {9}
    assert later.shared.launcher == replace(request.shared.launcher, nodes=3)
    with pytest.raises(RequestError, match="resume cannot change steps"):
        Amendment(["steps=9"])


MIXED = points("model=gpt2 strategy=ddp world_size=1,2 executor=compile,eager env.A=1,2")
MIXED += points("op=add,mul shapes=[[1],[2]] variants=[eager,compile]")


@given(st.permutations(MIXED), st.integers(1, 3), st.integers(1, 5))
def test_every_task_is_in_one_job_and_workers_start_once_a_round(order, replicates, parts):
    shares = [schedule.share_of(order, part, parts) for part in range(parts)]
    jobs = [schedule.tasks_of(share, replicates) for share in shares]
    keys = [(task.group.id, task.replicate) for tasks in jobs for task in tasks]
    assert len(keys) == len(set(keys)) == 12 * replicates
    for tasks in jobs:
        needs = [task.workers for task in tasks]
        assert len(list(itertools.groupby(needs))) == len(set(needs))


@given(st.data())
def test_a_task_is_missing_until_its_last_case_is_recorded(data):
    tasks = schedule.tasks_of(MIXED, 2)
    records = [
        SimpleNamespace(key=(case.id, task.replicate), group=None, task=task)
        for task in tasks
        for case in task.group.cases()
    ]
    lost = data.draw(st.sets(st.sampled_from(range(len(records)))))
    kept = [record for number, record in enumerate(records) if number not in lost]
    expected = [task for task in tasks if any(records[n].task is task for n in lost)]
    assert schedule.missing(tasks, kept) == expected


@given(st.lists(st.integers(1, 8), min_size=1, max_size=5), st.integers(1, 48))
def test_ranks_share_a_gpu_only_when_there_are_too_few(gpus, ranks):
    allocation = Allocation(tuple(Member(node, machine(n)) for node, n in enumerate(gpus)))
    placements = allocation.place(True, ranks)
    assert [own.rank for own in placements] == list(range(ranks)) and placements[0].member == 0
    assert {own.shared_device for own in placements} == {ranks > sum(gpus)}
    for node in {own.node for own in placements}:
        local = [own for own in placements if own.node == node]
        assert [own.local_rank for own in local] == list(range(local[0].local_ranks))


def test_tasks_that_each_see_one_gpu_and_their_own_cores():
    def task(node, local):
        own = machine(1, cores=4)
        own = replace(own, gpus=(replace(own.gpus[0], uuid=f"{node}.{local}"),))
        return Member(node, own, tuple(range(4 * local, 4 * local + 4)))

    allocation = Allocation(tuple(task(n, k) for n in range(2) for k in range(2)), one_each=True)
    placements = allocation.place(True, allocation.usual_ranks("cuda"))
    assert [(s.local_rank, s.threads, s.shared_device) for s in placements] == [
        (0, 4, False), (1, 4, False),
    ] * 2  # fmt: skip
    assert allocation.machine.cores == 8


def test_points_that_come_to_one_case_get_all_that_any_asks_for():
    (task,) = schedule.tasks_of(
        points("model=gpt2 executor=compile check=false,true breakdown=false,true"), 1
    )
    assert task.case.checked and task.case.breakdown


def test_a_points_arguments_give_the_same_case_in_another_folder(tmp_path, monkeypatch, capsys):
    (tmp_path / "here/mine/model").mkdir(parents=True)
    (tmp_path / "here/mine/model/deep.yaml").write_text("defaults: [gpt2]\nlayers: 36\n")
    monkeypatch.chdir(tmp_path / "here")
    (point,) = read_request(["model=deep"], [Path("mine")]).points
    monkeypatch.chdir(tmp_path)
    said = command(capsys, *point.arguments, "--cfg", "job", "-p", "model.layers")
    assert (said.status, said.out.split()[-1]) == (0, "36")
