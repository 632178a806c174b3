import csv
import runpy
import sys
from pathlib import Path

import pytest
import torch

import tileweft
from tileweft.bench import attention, catalog, gemm, w4a16
from tileweft.bench.__main__ import main
from tileweft.bench.report import Peer, Result, summary
from tileweft.bench.suite import BUILT_IN, Case, SuiteError, read_suite
from tileweft.bench.trial import WrongResultError

BENCHMARKS = Path(__file__).parents[3] / "benchmarks"


def read(tmp_path, data):
    (tmp_path / "shapes.csv").write_bytes(data if isinstance(data, bytes) else data.encode())
    return read_suite(tmp_path / "shapes.csv", [gemm.COLUMNS, attention.COLUMNS])[1]


@pytest.mark.parametrize(
    "data",
    [
        "name,m,n,k\ncafé,16,4096,8\n",
        "\ufeffName;M;N;K\r\n;;;\r\n\r\ncafé;16;4096;8\r\n;;;\r\n",
        "name\tm\tn\tk\rcafé\t16\t4096\t8".encode("utf-16"),
        "name,m,n,k\ncafé,16,4096,8".encode("cp1252"),
        'My shapes,,\n\n K , N ,M,notes,name\n8.0,"4,096",16,"a, b",café\n# the end\n',
        "sep=;\nname;m;n;k;\ncafé;16,00;4\xa0096;8;\nname;m;n;k;\nTotal;16;4096;8\n",
    ],
)
def test_reads_shapes_however_they_are_saved(tmp_path, data):
    assert read(tmp_path, data) == [Case("café", (16, 4096, 8))]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        ("m,n,k\n\n1,2,3\n1,big,3\n", "row 4, column n is 'big'"),
        ("m;n;k\n1;2\n", "row 2, column k is ''"),
        ("m;n;k\n4.000;2;3\n", "row 2, column m is '4.000'"),
        ("m,n,k\n0,2,3\n", "column m is '0'"),
        ("m,n,k\n1.5,2,3\n", "column m is '1.5'"),
        ("m,n,k\n4,096,2,3\n", "row 2 has 4 cells"),
        ("m,n,k,M\n1,2,3,4\n", "two columns called m"),
        ("m,n\n1,2\n", "no row names the columns m, n, k"),
        ("m,n,k\n", "no shapes"),
        ("PK\x03\x04", "save it as CSV"),
    ],
)
def test_names_what_is_wrong(tmp_path, data, words):
    with pytest.raises(SuiteError, match=words):
        read(tmp_path, data)


def test_has_the_built_in_suites():
    assert len(read_suite(BUILT_IN["gemm"], [gemm.COLUMNS])[1]) == 39
    assert len(read_suite(BUILT_IN["attention"], [attention.COLUMNS])[1]) == 23
    assert len(read_suite(BUILT_IN["w4a16"], [w4a16.COLUMNS])[1]) == 42


def test_a_suite_with_groups_is_of_four_bits(tmp_path, device):
    (tmp_path / "shapes.csv").write_text("m,n,k,group\n3,64,256,128\n")
    main([str(tmp_path / "shapes.csv"), "--device", device, "--csv", str(tmp_path / "out.csv")])
    peers = [row["peer"] for row in csv.DictReader((tmp_path / "out.csv").read_text().splitlines())]
    assert peers[-2:] == (["tinygemm", "cublas-16bit"] if device == "cuda" else ["torch-16bit"])


@pytest.mark.parametrize(
    ("group", "options", "peer"),
    [("", [], "grouped_mm"), ("", ["--pass", "backward"], "transformers"), (",32", [], "grouped_mm-16bit")],
)
def test_a_layer_of_experts_is_timed_on_even_and_skewed_routes(group, options, peer, tmp_path, device):
    (tmp_path / "shapes.csv").write_text(
        f"tokens,hidden,intermediate,experts,top_k{',group' * bool(group)}\n9,64,32,4,2{group}\n"
    )
    main([str(tmp_path / "shapes.csv"), "--device", device, "--csv", str(tmp_path / "out.csv"), *options])
    rows = list(csv.DictReader((tmp_path / "out.csv").read_text().splitlines()))
    assert [row["suite"].endswith("-skewed") for row in rows if row["peer"] == peer] == [False, True]


def test_four_bit_weights_may_have_zeros_and_any_shape(tmp_path, capsys):
    (tmp_path / "shapes.csv").write_text("m,n,k,group,zeros\n3,64,256,128,1\n65,13,100,32,1\n2,9,20,128,0\n")
    main([str(tmp_path / "shapes.csv"), "--device", "cpu"])
    out = capsys.readouterr().out
    assert "\nup to 64 tokens, against torch-16bit: geometric mean" in out
    assert "\nover 64 tokens, against ours-without-zeros: geometric mean" in out
    assert all(f"{rival} is missing" in out for rival in ("humming", "marlin", "machete"))


def test_knows_a_suite_of_attention_by_its_columns(tmp_path, capsys, device):
    header = "Batch;Heads Q;heads-kv;seq_q;seq_kv;dim_qk;dim_vo;causal\n"
    with pytest.raises(SuiteError, match="row 2, column causal is '2'"):
        read(tmp_path, header + "1;1;1;8;8;64;64;2")
    cases = read(tmp_path, header + "2;4;2;70;90;64;64;TRUE\n1;2;2;8;8;128;128;0")
    assert [case.shape for case in cases] == ["2x4x2x70x90x64x64x1", "1x2x2x8x8x128x128x0"]
    main([str(tmp_path / "shapes.csv"), "--device", device, "--plot", str(tmp_path / "both.svg")])
    out = capsys.readouterr().out
    assert "\nshapes: against" in out
    assert "\nshapes-sharp: against" in out


def test_sharp_logits_come_from_a_larger_q(tmp_path, monkeypatch):
    (tmp_path / "shapes.csv").write_text("batch,heads_q,heads_kv,seq_q,seq_kv,dim_qk,dim_vo,causal\n1,2,2,64,8,64,64,0")
    spreads = []
    monkeypatch.setattr(attention, "verify", lambda q, *_, causal: spreads.append(round(float(q.std()))))
    for logits in ("both", "sharp", "noise"):
        main([str(tmp_path / "shapes.csv"), "--device", "cpu", "--logits", logits])
    assert spreads == [1, 6, 6, 1]


def test_a_failing_case_is_reported_and_the_rest_are_saved_as_they_come(tmp_path, capsys, monkeypatch):
    (tmp_path / "shapes.csv").write_text("name,m,n,k\nx,1,8,8\nx,2,8,8\nx,3,8,8\nskipped,4,8,8\n")
    table, saved = tmp_path / "out.csv", []

    def verify(a, b, d):
        if len(a) == 2:
            saved.append(table.read_text())
            raise WrongResultError("7 outputs are wrong")

    monkeypatch.setattr(gemm, "verify", verify)
    with pytest.raises(SystemExit, match="1"):
        main([str(tmp_path / "shapes.csv"), "--device", "cpu", "--csv", str(table), "--only", "x "])
    assert "1x8x8" in saved[0]
    assert [row["shape"] for row in csv.DictReader(table.read_text().splitlines())] == ["1x8x8", "3x8x8"]
    assert "x 2x8x8 failed: 7 outputs are wrong" in capsys.readouterr().out


def test_the_best_rival_is_chosen_for_each_case_and_is_never_a_baseline():
    def result(name, first, second):
        return Result(Case(name, (1,)), 10, (Peer("a", first), Peer("b", second), Peer("c", 1, is_baseline=True)), 1, 1)

    lines = summary([result("one", 20, 90), result("two", 90, 80)])
    assert lines[0] == "against the best rival: geometric mean 4.000, worst 2.000 (one 1), 2 cases"
    assert lines[3].startswith("against c: geometric mean 0.100")


def test_knows_a_suite_of_decode_by_its_columns(tmp_path, capsys, device):
    (tmp_path / "shapes.csv").write_text("batch,heads_q,heads_kv,seq_kv,dim\n2,4,2,300,64")
    main([str(tmp_path / "shapes.csv"), "--device", device])
    assert "2x4x2x300x64" in capsys.readouterr().out


@pytest.mark.parametrize("which", gemm.PASSES)
def test_runs_a_suite_and_writes_its_files(tmp_path, capsys, device, which):
    (tmp_path / "mine.csv").write_text("name,m,n,k\nsmall,40,72,56\n,33,17,9\n")
    table, chart = tmp_path / "out.csv", tmp_path / "out.png"
    main([str(tmp_path / "mine.csv"), "--device", device, "--pass", which, "--csv", str(table), "--plot", str(chart)])
    assert "geometric mean" in capsys.readouterr().out
    header, *rows = csv.reader(table.read_text().splitlines())
    assert header == ["suite", "name", "shape", "ours_us", "peer", "peer_us"]
    assert [row[:3] for row in rows] == [["mine", "small", "40x72x56"], ["mine", "", "33x17x9"]]
    assert chart.read_bytes().startswith(b"\x89PNG")
    assert len(list(tmp_path.iterdir())) == 3


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["nothing"], "--help lists the built-in suites"),
        (["gemm", "parallel"], "must be the only suite"),
        (["gemm", str(BUILT_IN["gemm"])], "two suites are called gemm"),
        (["all", "--only", "no such text"], "no case has"),
        (["gemm", "--device", "cuda:99"], "this machine has only"),
        (["gemm", "--csv", "nowhere/x.csv"], "cannot write"),
        (["gemm", "--csv", str(BUILT_IN["gemm"])], "already uses"),
        (["gemm", "--plot", "x.doc"], "must end in"),
        (["attention", "--pass", "input-grad"], "only forward"),
        (["gemm", "--fast"], "--fast"),
    ],
)
def test_refuses_bad_usage_in_one_line(capsys, arguments, words):
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    (line,) = capsys.readouterr().err.splitlines()
    assert words in line


def test_verification_can_fail():
    torch.manual_seed(0)
    a, b = torch.randn(2, 64, 36864).bfloat16()
    right = (a.double() @ b.double().T).bfloat16()
    gemm.verify(a, b, right)
    unwritten = right.clone()
    unwritten[5, 6] = torch.nan
    for wrong in (unwritten, torch.zeros_like(right), (a[:, 64:].double() @ b[:, 64:].double().T).bfloat16()):
        with pytest.raises(WrongResultError):
            gemm.verify(a, b, wrong)


def test_verification_of_attention_can_fail():
    torch.manual_seed(0)
    q, (k, v) = torch.randn(1, 130, 1, 64).bfloat16(), torch.randn(2, 1, 16384, 1, 64).bfloat16()
    right = tileweft.attention(q, k, v)
    attention.verify(q, k, v, right, False)
    unwritten = right.clone()
    unwritten[0, 5, 0, 6] = torch.nan
    for wrong in (unwritten, torch.zeros_like(right), tileweft.attention(q, k[:, 80:], v[:, 80:])):
        with pytest.raises(WrongResultError):
            attention.verify(q, k, v, wrong, False)


def test_the_floor_is_the_larger_of_arithmetic_and_bytes():
    result = Result(Case("", (1,)), ours_us=20, peers=(Peer("cublas", 30),), flops=8 * 10**9, size=47 * 10**6)
    assert result.floor_us("NVIDIA H200") == pytest.approx(10)
    assert result.floor_us("NVIDIA H100 80GB HBM3") == pytest.approx(14.92, abs=0.01)
    assert result.floor_us("the CPU") is None


@pytest.mark.parametrize("family", ["gemm", "attention", "decode", "w4a16", "wgrad"])
def test_the_unseen_shapes_are_in_no_other_suite(family):
    suites = catalog.find([name for name in BUILT_IN if name.startswith(family)], "forward", "noise", None)
    shapes = {suite.name: {job.case.sizes for job in suite.jobs} for suite in suites}
    assert len(shapes.pop(f"{family}-unseen").difference(*shapes.values())) == 10


@pytest.mark.parametrize("name", ["host_time", "scaling"])
def test_a_script_that_needs_a_gpu_says_so(name, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(sys, "argv", [name])
    monkeypatch.syspath_prepend(BENCHMARKS)
    with pytest.raises(SystemExit, match="2"):
        runpy.run_path(str(BENCHMARKS / f"{name}.py"), run_name="__main__")
    assert "it needs a GPU" in capsys.readouterr().err
