"""Shapes from the command line, the levels and files."""

import csv
import io
import json
import re

import pytest
import yaml
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from orchestrator import RequestError
from orchestrator.benchmarks.operator.plan import plan_operator
from orchestrator.benchmarks.operator.shapes import read_entries
from orchestrator.config.sources import options
from orchestrator.plan.request import read_config

from ...cases import machine
from ...product import ROOT

FLAGGEMS = ROOT.parent / "shared/data/flaggems_core_shapes.yaml"
CLEAN = [(128, 4096, 512), (1, 2048, 14336)]


def planned(words, on=None):
    return plan_operator(read_config(words.split(), []), on)[1]


def shapes(words):
    return [group.case.shape for group in planned(words).groups]


@pytest.fixture
def from_file(tmp_path):
    def from_file(name, content, op="mm"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return shapes(f"op={op} shapes_file={tmp_path / name}")

    return from_file


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", "128,4096,512\n1,2048,14336\n"),
        ("a.csv", "\ufeffM;N;K\r\n\r\n128;4096;512\r\n;;\r\n1;2048;14336"),
        ("a.csv", "Shapes of 2 layers,,\n,,\nM,N,K\n128,4096,512\n1,2048,14336\n"),
        ("a.csv", "Shapes 2026\n128,4096,512\n1,2048,14336\n"),
        ("a.csv", "sep=;\nk;note;M;n\n512;q, k;128;4.096\n14 336;;1,0;2048\n"),
        ("a.csv", ',M,N,K\n0,128,"4,096",512.0\n1,1,2048,1.4336E+04\n'),
        ("a.csv", "op,shape\nmm,128x4096x512\nadd,7\nMM,[1, 2048, 14336]\n"),
        ("a.csv", "# sizes\nB,M,N,K\n2,128,4096,512\n16,1,2048,14336\n"),
        ("a.csv", "M,N,K,remarks\n-,-,-\n128,4096,512,q and k\n1,2048,14336,\n"),
        ("a.csv", "M,N,K,us,tflops\n128,4096,512,12,1.5\n1,2048,14336,7,\n"),
        ("a.csv", "M;N;K;cuBLAS;Triton (µs)\n128;4096;512;12,25;9\n1;2048;14336;7;8\n"),
        ("a.csv", "cu_num,M,N,K,kernelId,splitK\n304,128,4096,512,0,0\n304,1,2048,14336,3,1\n"),
        ("a.csv", "M,N,K,a,b2,c,d,e\n128,4096,512,x,y,z,w\n1,2048,14336,x,y,z,w,v\n"),
        ("a.csv", "M,N,K,a,c,d,e\nrows,cols,,,,,\n128,4096,512,x,y,z,w\n1,2048,14336,x,y,z,w\n"),
        ("a.csv", "name,M,N,K\nq,128,4096,512\nsum,1,2048,14336\nTotal,129,6144,14848\n"),
        ("a.csv", "shape,time_ms\n128x4096x512,2\n1x2048x14336,3\n"),
        ("a.json", "```json\n// mine\n[[128, 4096, 512], [1, 2048, 14336]]\n```"),
        ("a.tsv", "M\tN\tK\n128\t4096\t512\n1\t2048\t14336\n".encode("utf-16")),
        ("a.json", '\ufeff{\n\t"shapes": [[128, 4096, 512], ["1", 2048.0, 14336],]\n}'),
        ("a.yml", "- [128, 4096, 512]\r\n- 1x2048x14336\r\n- [128, 4096, 512]\r\n"),
        (
            "a.yaml",
            "base: &b {shapes: [[128, 4096, 512], [1, 2048, 14336]]}\n"
            "MM: {<<: *b}\ndefault: [[1, 1, 1]]",
        ),
    ],
)
def test_files_as_people_save_them(from_file, name, content):
    assert from_file(name, content) == CLEAN


BOMB = "a0: &a0 [1, 1]\n" + "".join(
    f"a{n + 1}: &a{n + 1} [{', '.join([f'*a{n}'] * 9)}]\n" for n in range(9)
)
CHAIN = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(30))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "M,N,K\n1,2,3\n4,five,6\n", "line 3, 'five' is not"),
        ("a.csv", "M,N,K\n4,five,6\n1,2,3\n", "line 2, 'five' is not"),
        ("a.csv", "M,N,K\n,2,3\n1,2,3\n", "line 2, a size is missing"),
        ("a.csv", "M,N,K\n1,2,3\n#N/A,2,3\n", "line 3, '#N/A' is not"),
        ("a.csv", "M,N,K,reps\n1,2,3,4\n", "and not the column reps"),
        ("a.csv", "M,N,K\n1,2,3\n1,,3\n", "line 3, a size is missing"),
        ("a.csv", "M;N;K\n2,000;2;3\n", "may be 2 or 2000"),
        ("a.csv", "M,N,K\n1,2,0\n", "is not a whole number from 1"),
        ("a.csv", "M,N,K,dtype\n1,2,3,fp4\n", "cannot take the dtype fp4"),
        ("a.csv", "M,N,K,us\n1,2.5,3,4.5\n", "line 2, '2.5' is not"),
        ("a.csv", "", "no row holds a shape"),
        ("a.xlsx", b"PK\x03\x04\0\0", "is not text"),
        ("a.yaml", "add: [[1]]", "no shapes for mm"),
        ("a.yaml", "[64, 64, 64]", "one shape or several"),
        ("a.yaml", "mm: [[1, 2, 064]]", "leading zero"),
        ("a.yaml", "mm: [[1, 2, 3], [1, -2, 3]]", "in shape 2, -2 is not"),
        ("a.yaml", "mm: [[1, 2, 3]]\nmm: [[4, 5, 6]]", "line 2 repeats the key mm"),
        ("a.yaml", "mm: &a [*a]", "before that is complete"),
        ("a.yaml", BOMB, "more than 500,000 values"),
        ("a.yaml", CHAIN, "aliases included"),
        ("a.json", "[" * 17 + "]" * 17, "nested more than 16"),
        ("a.json", "[" * 100_000, "nest"),
        ("a.csv", "1,2,3\n" * 200_000, "larger than the 1 MiB"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_faulty_files(from_file, name, content, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        from_file(name, content)


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rows=st.lists(st.lists(st.integers(1, 10**6), min_size=1, max_size=4), min_size=1, max_size=6),
    delimiter=st.sampled_from(",;\t"),
    title=st.booleans(),
)
@example(rows=[[1], [1, 1]], delimiter=",", title=True)
def test_every_format_gives_the_same_shapes(tmp_path, rows, delimiter, title):
    table, width = io.StringIO(), max(map(len, rows))
    padded = [[*row, *[""] * (width - len(row))] for row in [*[["My shapes"]] * title, *rows]]
    csv.writer(table, delimiter=delimiter).writerows(padded)
    for name, text in (
        ("a.csv", table.getvalue()),
        ("a.json", json.dumps(rows)),
        ("a.yaml", yaml.dump(rows)),
    ):
        (tmp_path / name).write_text(text)
        assert read_entries(tmp_path / name)["default"].shapes == tuple(map(tuple, rows))


@pytest.mark.skipif(
    not FLAGGEMS.exists(), reason="FlagGems' core_shapes.yaml is not in ../shared/data"
)
def test_the_flaggems_file():
    raw, entries = yaml.safe_load(FLAGGEMS.read_text()), read_entries(FLAGGEMS)
    assert list(entries) == list(raw)
    plan = planned(f"op=mm shapes_file={FLAGGEMS}")
    for name, entry in entries.items():
        if [list(shape) for shape in entry.shapes] != raw[name]["shapes"]:
            assert name in re.split(r"[ ,.]+", " ".join(plan.notes))
    assert plan.groups[0].case.shape == (384, 384, 384)
    for words, name in (
        ("op=torch op.function=cosh op.form=out", "cosh_out"),
        ("op=group_norm", "group_norm"),
        ("op=gelu phase=backward", "gelu_backward"),
        ("op=batch_norm", "NormBenchmark"),
        ("op=stacked_add", "Benchmark"),
    ):
        assert shapes(f"{words} shapes_file={FLAGGEMS}") == list(map(tuple, raw[name]["shapes"]))


@pytest.mark.parametrize(
    ("entries", "phase", "taken"),
    [
        ("softmax softmax_backward UnaryReductionBenchmark", "backward", "softmax_backward"),
        ("softmax softmax_backward", "forward_backward", "softmax"),
        ("UnaryReductionBenchmark Softmax_Backward", "backward", "Softmax_Backward"),
        ("Benchmark softmax_backward", "forward_backward", "Benchmark"),
        ("softmax_backward UnaryReductionBenchmark", "forward", "UnaryReductionBenchmark"),
        ("Benchmark softmax softmax_backward_out", "backward", "softmax"),
    ],
)
def test_a_backward_entry_is_for_the_backward(tmp_path, entries, phase, taken):
    sizes = {name: [[8, size]] for size, name in enumerate(entries.split(), start=1)}
    (tmp_path / "a.yaml").write_text(yaml.dump(sizes))
    plan = planned(f"op=softmax phase={phase} shapes_file={tmp_path / 'a.yaml'}")
    assert [list(group.case.shape) for group in plan.groups] == sizes[taken]
    passed_over = "softmax_backward" in sizes and taken != "softmax_backward"
    assert ("The entry softmax_backward is for phase=backward." in plan.notes) == passed_over


@pytest.mark.parametrize(
    ("text", "shape"),
    [
        ("batch,time,channels\n8,100,64\n", (8, 100, 64)),
        ("batch,time_steps,channels,time\n8,100,64,1.5\n", (8, 100, 64)),
        ("rows,cols,precision\n8,64,tf32\n", (8, 64)),
        ("rows,cols,data_type\n8,64,fp16\n", (8, 64)),
    ],
)
def test_a_table_gives_the_cases_that_it_gave_in_the_first_release(tmp_path, text, shape):
    (tmp_path / "a.csv").write_text(text)
    (group,) = planned(f"op=add device=cpu shapes_file={tmp_path / 'a.csv'}").groups
    assert (group.case.shape, group.case.dtype) == (shape, "float32")


TUNED = """\
M,N,K,bias,dtype,outdtype,us
8,32,64,False,torch.bfloat16,torch.float32,3.25
8,32,64,False,FP16,torch.float16,3
16,32,64,True,torch.float8_e4m3fnuz,torch.bfloat16,2.5
24,32,64,False,,,
40,32,64,False,bf16,bf16,4
Total,160,320,,,,12.75
"""


def test_each_row_of_a_gemm_table_has_its_own_dtype_unless_dtypes_is_given(tmp_path):
    def cases(words):
        plan = planned(f"op=mm device=cpu shapes_file={tmp_path / 'a.csv'} {words}")
        return [(g.case.shape[0], g.case.dtype) for g in plan.groups], " ".join(plan.notes)

    (tmp_path / "a.csv").write_text(TUNED)
    found, notes = cases("")
    assert found == [(8, "bfloat16"), (40, "bfloat16"), (8, "float16"), (24, "float32")]
    assert (
        "columns bias, outdtype, us; the totals in line 7." in notes
        and "dtype torch.float8_e4m3fnuz, so" in notes
    )
    assert cases("max_shapes=1")[0] == [(8, "bfloat16"), (8, "float16")]
    found, notes = cases("dtypes=[float64]")
    assert found == [(m, "float64") for m in (8, 16, 24, 40)] and "since dtypes is given" in notes


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=40)
@given(
    columns=st.permutations(["M", "N", "K", "dtype", "time (ms)", "kernel", "TFLOP/s", "torch"]),
    sizes=st.lists(st.integers(1, 10**5), min_size=3, max_size=3),
    delimiter=st.sampled_from(",;\t"),
)
def test_a_gemm_tables_columns_may_stand_in_any_order(tmp_path, columns, sizes, delimiter):
    row = dict(zip("MNK", sizes, strict=True)) | {"dtype": "half", "kernel": "tile_64x64"}
    row |= {"time (ms)": 2, "TFLOP/s": 100, "torch": 0.25}
    with (tmp_path / "a.csv").open("w") as file:
        csv.writer(file, delimiter=delimiter).writerows([columns, map(row.get, columns)])
    entry = read_entries(tmp_path / "a.csv", ["M", "N", "K"])["default"]
    assert (entry.shapes, entry.dtypes) == ((tuple(sizes),), ("half",))


def test_filters():
    words = "op=add shapes=[[1],[2,2],[3,3],[4,4],[5,5],[6,6,6]]"
    assert shapes(f"{words} ndim=[1,3]") == [(1,), (6, 6, 6)]
    assert shapes(f"{words} min_elements=9 max_elements=16") == [(3, 3), (4, 4)]
    assert shapes(f"{words} ndim=2 max_shapes=2") == [(2, 2), (5, 5)]


@pytest.mark.parametrize(
    "name", [name for name in options("op", []) if name not in ("file", "torch")]
)
def test_every_operator_takes_its_own_shapes(name):
    config = read_config([f"op={name}", "level=comprehensive"], [])
    _, plan = plan_operator(config)
    assert not plan.notes and len(plan.groups) > len(config.op.layout.core) > 0


def test_variants_in_any_letter_case_and_what_is_missing():
    on = machine(gpus=1, versions={"triton": "3.6", "liger": "0.8"})
    plan = planned("op=rms_norm skip_variants=[COMPILE]", on)
    assert (
        plan.groups[0].variants == ("eager", "triton", "liger")
        and "pip install flag-gems" in plan.notes[0]
    )
    group = planned("op=rms_norm variants=[Liger,EAGER,FlashInfer,apex] dtypes=[BF16]", on).groups[
        0
    ]
    assert (group.variants, list(group.skipped)) == (("eager", "liger"), ["flashinfer", "apex"])
    assert (group.case.dtype, group.case.timer["name"], group.case.timer["cache"]) == (
        "bfloat16",
        "kernel",
        "cold",
    )


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("variants=[ligr]", "Did you mean liger?"),
        ("dtypes=[flaot32]", "Did you mean float32?"),
        ("metrics=[tiem]", "Did you mean time?"),
        ("timer.cach=hot", "Did you mean timer.cache?"),
        ("shape=[[1]]", "Did you mean shapes?"),
        ("shapes=[64,64]", "[[64,64]] or [[64],[64]]"),
        ("shapes=[[0]]", "not a whole number from 1"),
        ("op=mm shapes=[[1,2]]", "its dimensions are M, N, K"),
        ("shapes=[[1]] shapes_file=x", "not both"),
        ("min_elements=999999999999", "drop all 3 shapes"),
        ("batch_size=2", "only for models"),
        ("strategy=fsdp", "does not apply to an operator"),
        ("executor=compile", "variants=[compile]"),
        ("model=gpt2", "one of the two"),
        ("precision=bf16", "dtypes=[...]"),
        ("device=cpu timer=kernel", "needs a GPU"),
        ("timer=events timer.kernels=gemm", "needs timer=kernel"),
        ("steps=3 timer.time_s=1", "steps contradicts"),
        ("op=adamw phase=backward", "has no backward"),
        ("op=cosh", "op.function=cosh"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(RequestError, match=re.escape(message)):
        planned(words if words.startswith("op=") else f"op=rms_norm {words}")
