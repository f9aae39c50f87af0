"""The benchmarks, on tiny problems: they count work rightly, check results and report failures."""

import csv
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

import fovea
from bench import chart, comparison, features, peers, random_calls, sparse, suite, training, workloads
from bench.peers import recorded_times
from bench.problems import COLUMNS, HERE, Inputs, read_problems
from bench.reference import GradientReference, Reference, WrongResultError

TINY = """group,name,sequences,heads,kv_heads,dim,dim_v,causal,window_left,dtype,page,q_spread
prefill,dense,2x40:40,4,2,64,64,1,-1,bf16,0,4
prefill,chunk,1x9:50,4,4,96,64,1,-1,fp16,0,1
prefill,ragged,1x3:3 2x33:33,2,1,64,64,1,7,bf16,0,1
decode,page16,3x2:37,4,1,64,64,1,-1,bf16,16,1
decode,mixed,1x20:45 2x1:30,4,2,64,64,1,-1,bf16,1,1
decode,latent,2x1:70,4,1,576,512,1,-1,bf16,64,1
fp8,narrow,1x40:40,2,2,128,128,0,-1,e4m3,0,1
"""
OPTIONS = f"""{COLUMNS}
options,bias,3x20:21,2,2,32,32,0,-1,bf16,0,1,bias=hq layout=heads_first
options,float-mask,3x20:21,2,2,32,32,0,-1,fp32,0,1,bias=b unaligned_bias
options,padded,3x20:20,4,2,32,32,0,-1,fp16,0,1,mask=padding layout=fused
options,causal-mask,3x5:20,2,2,32,32,0,-1,bf16,0,1,mask=causal
options,lengths,3x1:20,2,2,32,32,1,-1,bf16,0,1,device_lengths
options,prefix,3x1:70,2,1,32,32,1,-1,bf16,16,1,shared_keys=32
extras,cache,3x1:70,2,1,32,32,1,-1,bf16,16,1,cache_dtype=e4m3
extras,q8_0,3x1:70,2,1,64,64,1,-1,bf16,16,1,cache_dtype=q8_0
extras,q4_0,3x1:70,2,1,64,64,1,-1,bf16,0,1,cache_dtype=q4_0 layout=heads_first
extras,softcap,1x20:20,2,1,32,32,1,-1,bf16,0,4,softcap=2
extras,quantize,1x70:70,2,2,64,64,1,-1,bf16,0,1,quantize=e4m3
extras,e4m3_token,3x1:70,2,1,64,64,1,-1,bf16,16,1,cache_dtype=e4m3_token
extras,int4_token,3x1:70,2,1,64,64,1,-1,bf16,16,1,cache_dtype=int4_token
extras,nvfp4,3x1:70,2,1,64,64,1,-1,bf16,16,1,cache_dtype=nvfp4
extras,sparse,1x128:128,2,2,32,32,0,-1,bf16,0,1,sparse_block=8
"""
SPARSE = f"""{COLUMNS}
blocks,blocks-64,1x128:512,2,2,32,32,0,-1,bf16,0,1,sparse_block=64
top-k,prefill,1x9:70,4,1,576,512,0,-1,bf16,0,1,top=20
top-k,records,3x2:64,4,1,576,512,0,-1,bf16,16,1,cache_dtype=flash_mla top=20 whole_cache
top-k,top-blocks,3x1:64,4,2,32,32,0,-1,bf16,0,1,top=3 top_block=8
"""


@pytest.fixture
def tiny(tmp_path, monkeypatch):
    monkeypatch.setattr("bench.timing.REST", 0)
    monkeypatch.setattr("bench.timing.MAX_BURST_CALLS", 2)
    (tmp_path / "tiny.csv").write_text(TINY)
    return tmp_path / "tiny.csv"


def run_suite(tiny, *flags):
    status = suite.main(["--device=cpu", f"--problems={tiny}", f"--out={tiny.parent}", *flags])
    rows = csv.DictReader((tiny.parent / "results.csv").read_text().splitlines())
    return status, {row["name"]: row for row in rows}


def test_work_is_counted_as_in_the_record():
    problems = {problem.name: problem for problem in (*workloads.workloads(), *read_problems())}
    for row in csv.DictReader((HERE / "peers.csv").read_text().splitlines()):
        assert problems[row["name"]].flop / 1e9 == pytest.approx(float(row["gflop"]), abs=0.006)
        assert problems[row["name"]].bytes_moved / 1e6 == pytest.approx(float(row["megabytes"]), abs=0.06)
    problems = {problem.name: problem for problem in read_problems([HERE / "training.csv"])}
    for row in csv.DictReader((HERE / "peers_backward.csv").read_text().splitlines()):
        assert problems[row["name"]].flop / 1e9 == pytest.approx(float(row["forward_gflop"]), abs=0.006)
    assert recorded_times("NVIDIA H200")["ragged"] == {"fa2": 1191.8, "fa3": 576.7}


def test_suite_writes_every_problem_and_a_chart(tiny):
    status, rows = run_suite(tiny)
    assert status == 0
    assert list(rows) == [problem.name for problem in read_problems([tiny])]
    assert (rows["dense"]["rival"], rows["dense"]["rival_source"]) == ("sdpa", "live")
    chart.main([str(tiny.parent / "results.csv"), str(tiny.parent / "again.svg")])
    assert (tiny.parent / "again.svg").read_text() == (tiny.parent / "results.svg").read_text()
    assert "dense" in ElementTree.parse(tiny.parent / "again.svg").getroot().itertext()


def test_suite_options(tiny):
    status, rows = run_suite(
        tiny, "--only=decode", "--cache=e4m3", "--invariant", "--splits=2", "--sustained=1e-3"
    )
    assert status == 0
    assert list(rows) == ["page16", "mixed", "latent"]
    assert rows["mixed"]["mode"] == "invariant splits=2 cache=e4m3 sustained=0.001"


def test_every_option_agrees_with_the_reference_and_with_sdpa(tiny):
    tiny.write_text(OPTIONS)
    status, rows = run_suite(tiny, "--only=.", "--quick")
    assert status == 0
    assert [row["rival"] for row in rows.values()] == ["sdpa"] * 5 + [""] + ["same_work"] * 9


def test_a_problem_is_read_back_from_its_row(tiny):
    problems = [*workloads.workloads(), *(random_calls.draw_call(1, number) for number in range(100))]
    tiny.write_text("\n".join([COLUMNS, *(problem.csv_row() for problem in problems)]))
    assert read_problems([tiny]) == problems


def test_another_build_runs_on_its_own_library(tiny, capsys):
    path = str(Path(fovea.__file__).parent.parent)
    status, rows = run_suite(tiny, "--only=dense", f"--beside={path}")
    assert status == 0
    assert float(rows["dense"][f"{path}_us"]) > 0
    assert f"prefill beside {path}" in capsys.readouterr().out
    assert "/libfv000.so" in Path("/proc/self/maps").read_text()


def test_random_calls(tiny, capsys):
    assert random_calls.main(["--device=cpu", "--count=12", "--size=2e-4", "--worst=2", "--quick"]) == 0
    *_, header, worst, second = capsys.readouterr().out.splitlines()
    assert header.strip() == COLUMNS
    assert float(worst.partition("x")[0]) <= float(second.partition("x")[0])


def test_training(tiny):
    tiny.write_text(f"{OPTIONS}dropout,dropped,2x20:20,4,2,32,32,1,-1,fp16,0,1,dropout=0.1\n")
    flags = ["--device=cpu", f"--problems={tiny}", f"--out={tiny.parent}", "--only=bias|padded|dropped"]
    assert training.main([*flags, "--quick"]) == 0
    rows = csv.DictReader((tiny.parent / "results.csv").read_text().splitlines())
    assert {row["name"]: row["rival"] for row in rows} == dict.fromkeys(("bias", "padded", "dropped"), "sdpa")


def test_sparse(tiny, capsys):
    tiny.write_text(SPARSE)
    assert [problem.flop / problem.without_lists.flop for problem in read_problems([tiny])] == pytest.approx(
        [1 / 8, 20 / 70, 20 / 64, 24 / 64]
    )
    for flags, lines, published in [([], 4, 1), (["--backward"], 1, 0)]:
        assert sparse.main(["--device=cpu", f"--problems={tiny}", "--quick", *flags]) == 0
        printed = capsys.readouterr().out
        assert (printed.count("the dense rate"), printed.count("published, not measured")) == (
            lines,
            published,
        )


def test_flash_mla_is_given_the_same_problem(tiny, monkeypatch):
    monkeypatch.setattr(peers, "FLASH_MLA", "fovea.compat.flash_mla")
    tiny.write_text(SPARSE)
    problems = list(filter(peers._flash_mla_takes, read_problems([tiny])))
    assert [problem.name for problem in problems] == ["prefill", "records"]
    for problem in problems:
        inputs = Inputs(problem, torch.device("cpu"))
        Reference(inputs).check(peers._flash_mla(inputs))


def test_a_wrong_gradient_fails_the_check(tiny):
    tiny.write_text(OPTIONS)
    inputs = Inputs(read_problems([tiny])[0], torch.device("cpu"))
    reference = GradientReference(inputs)
    dq, dk, dv, d_bias = (gradient.bfloat16() for gradient in reference.expected)
    assert reference.check([dq, dk, dv, d_bias]) < 3e-3
    with pytest.raises(WrongResultError, match="dk has error"):
        reference.check([dq, dk.roll(1, 1), dv, d_bias])


def test_a_wrong_result_is_not_timed_and_the_run_goes_on(tiny, monkeypatch, capsys):
    attention = fovea.attention
    monkeypatch.setattr(fovea, "attention", lambda *qkv, window=None, **options: attention(*qkv, **options))
    status, rows = run_suite(tiny, "--only=ragged|mixed")
    assert (status, list(rows)) == (1, ["mixed"])
    assert "failed: ragged" in capsys.readouterr().out


def test_one_unwritten_row_fails_the_check(tiny):
    inputs = Inputs(read_problems([tiny])[0], torch.device("cpu"))
    out = fovea.attention(inputs.q, inputs.k, inputs.v, **inputs.options)
    out[1, 2, 3] = torch.nan
    with pytest.raises(WrongResultError, match="1 rows are not finite"):
        Reference(inputs).check(out)


@pytest.mark.parametrize(("cudnn_us", "source"), [(102, "recorded"), (104, "unconfirmed")])
def test_a_recorded_time_depends_on_cudnn_matching_its_own(cudnn_us, source):
    recorded = {"cudnn": 100, "fa3": 90}
    result = comparison.Result(read_problems()[0], "kernel", 0, 60, {"cudnn": cudnn_us}, recorded)
    assert (result.row["rival"], result.row["rival_source"], result.speedup) == ("fa3", source, 1.5)


def test_features(tiny, capsys):
    assert features.main(["--device=cpu", "--tokens=64", f"--problems={tiny}"]) == 0
    printed = capsys.readouterr().out
    for line in (
        "first call",
        "host, fovea",
        "bit mask",
        "alibi",
        "merge, bf16",
        "mode costs",
        "FP8 cache",
        "int8, 64",
    ):
        assert line in printed


def test_model(capsys):
    pytest.importorskip("transformers")
    from bench import model

    assert model.main(["--device=cpu", "--shape=tiny", "--tokens=40", "--new-tokens=3"]) == 0
    assert float(capsys.readouterr().out.split()[-1]) < 2e-2  # how far the logits differ
    assert model.main(["--device=cpu", "--shape=tiny", "--tokens=40", "--train"]) == 0
    assert float(capsys.readouterr().out.split()[-1]) < 4e-2  # how far the gradients differ
