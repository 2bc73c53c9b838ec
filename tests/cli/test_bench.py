"""`jaxflash bench`."""

import dataclasses
import json
import time

import jax
import numpy as np
import pytest

from jaxflash.cli import machine, main
from jaxflash.cli.bench import cases, contenders, draws, measuring, summary, workload
from jaxflash.cli.bench.cases import Case
from jaxflash.cli.bench.runners import JaxRunner

QUICK = ["bench", "--max-tokens", "32", "--seconds", "0.001"]
TINY = Case("tiny", 1, 32, 2, 1, 16, "float32")


def test_table_json_and_plot(tmp_path, capsys):
    pytest.importorskip("matplotlib")
    files = ["--json", str(tmp_path / "rows.json"), "--plot", str(tmp_path / "rows.png")]
    assert main([*QUICK, "--cases", "oss-tp8", "--contenders", "xla", *files]) == 0
    assert capsys.readouterr().out.count("oss-tp8") == 2
    rows = json.loads((tmp_path / "rows.json").read_text())["rows"]
    assert [row["passes"] for row in rows] == ["forward", "both"]
    for row in rows:
        ours, xla = row["contenders"]["jaxflash"], row["contenders"]["xla"]
        assert xla["ratio"] == xla["seconds"] / ours["seconds"]
        assert 0 < xla["difference"] < 0.02  # although only ours has sinks
    assert (tmp_path / "rows.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_derivatives_agree_with_those_of_xla_and_stand_beside_the_plain_passes(tmp_path):
    path = tmp_path / "rows.json"
    assert main([*QUICK, "--cases", "?vp-causal", "--contenders", "xla,cudnn", "--json", str(path)]) == 0
    rows = json.loads(path.read_text())["rows"]
    names = [(row["case"]["derivative"], row["passes"]) for row in rows]
    assert names == [("jvp", "forward"), ("jvp", "both"), ("hvp", "both")]
    for row in rows:
        assert 0 < row["contenders"]["xla"]["difference"] < 0.02
        assert row["contenders"]["control"]["ratio"] and row["contenders"]["cudnn"]["unsupported"]


def test_fp8_rows_agree_with_16_bits_on_the_same_values(tmp_path):
    path = tmp_path / "rows.json"
    assert main([*QUICK, "--cases", "fp8-d256", "--contenders", "xla", "--json", str(path)]) == 0
    (row,) = json.loads(path.read_text())["rows"]
    assert row["contenders"]["control"]["difference"] < 0.05 and row["contenders"]["xla"]["unsupported"]


def test_peers_that_fail_or_disagree_are_reported(monkeypatch, capsys):
    def exhausted(inputs):
        raise RuntimeError("RESOURCE_EXHAUSTED: 41 GB")

    monkeypatch.setitem(contenders.PEERS, "cudnn", lambda case: exhausted)
    monkeypatch.setitem(contenders.PEERS, "xla", lambda case: lambda inputs: inputs["query"])
    arguments = [*QUICK, "--cases", "cpu-oss", "--passes", "forward", "--contenders"]
    assert main([*arguments, "cudnn"]) == 0
    assert "cudnn on cpu-oss forward: out of memory" in capsys.readouterr().out
    assert main([*arguments, "xla"]) == 1
    assert "xla on cpu-oss forward: out differs from that of jaxflash" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("differences", "has_failed"),
    [
        ({"fa3": np.nan}, False),
        ({"fa3": 0.5, "cudnn": 0.004}, False),
        ({"fa3": np.nan, "cudnn": 0.5}, True),
        ({"jaxflash": np.nan, "cudnn": 0.0}, True),
        ({"pallas": np.nan, "cudnn": 0.004}, True),
    ],
)
def test_only_our_own_errors_fail_a_row(differences, has_failed):
    found = {name: measuring.Measurement(1.0, difference=one) for name, one in ({"jaxflash": 0} | differences).items()}
    assert measuring.Row(TINY, "forward", 1, found).has_failed == has_failed


def test_a_peer_that_returns_nan_is_named_and_still_timed(monkeypatch, capsys):
    monkeypatch.setitem(contenders.PEERS, "fa3", lambda case: lambda inputs: inputs["query"] * np.nan)
    start = time.perf_counter()
    assert main([*QUICK, "--cases", "1x8x2/1x16", "--passes", "forward", "--contenders", "fa3", "--rest", "0.1"]) == 0
    assert time.perf_counter() - start > 2 * 4 * 0.1  # two contenders, four rounds
    assert "fa3 on 1x8x2/1x16 forward: out is not finite" in capsys.readouterr().out


def test_options_are_timed_beside_the_plain_call():
    case = dataclasses.replace(TINY, softcap=1.0, alibi=True, dropout=0.5, value_size=8, control=True)
    (row,) = measuring.measure([case], ["both"], 0.001, ["xla"])
    assert row.speedup("control") > 0
    assert row.measurements["control"].difference is None
    assert row.measurements["xla"].unsupported
    assert not row.has_failed


@pytest.mark.parametrize(("score_mod", "mask_mod"), [("table", "neighbours"), ("alibi", "chunks")])
def test_functions_agree_with_the_dense_arrays_of_xla(score_mod, mask_mod):
    case = dataclasses.replace(TINY, score_mod=score_mod, mask_mod=mask_mod)
    (row,) = measuring.measure([case], ["both"], 0.001, ["xla", "cudnn"])
    assert row.measurements["xla"].difference < 1e-2
    assert row.measurements["cudnn"].unsupported
    pairs = {"neighbours": 32 * 13 - sum(range(7)), "chunks": sum(range(33))}  # the last windows pass the last token
    assert workload.operations(case, "forward") == 4 * 16 * 2 * pairs[mask_mod]


def test_draws_follow_the_seed_and_span_their_ranges():
    drawn = draws.draw("random", 200, seed=1)
    assert drawn[:5] == draws.draw("random", 5, seed=1) != draws.draw("random", 5, seed=2)
    assert {case.batch for case in drawn} == set(range(1, 17))
    assert {case.heads // case.kv_heads for case in drawn} == set(range(1, 9))
    assert 500 <= min(case.tokens for case in drawn) < 600 < 18000 < max(case.tokens for case in drawn) <= 20000
    short = draws.draw("short", 200, seed=1)
    assert min(case.tokens for case in short) == 16
    assert all(case.bias or case.mask for case in short)


def test_a_draw_is_summed_up_over_the_fastest_peer():
    def row(case, **seconds):
        return measuring.Row(case, "both", 1, {name: measuring.Measurement(one) for name, one in seconds.items()})

    first, second = draws.draw("random", 2, seed=0)
    rows = [row(first, jaxflash=1, cudnn=8, xla=9, pallas=0.1), row(second, jaxflash=2, cudnn=4, xla=1, fa3=None)]
    fastest, cudnn, _ = summary.summarize([*rows, row(TINY, jaxflash=100, cudnn=1)])
    assert fastest == ("random", "both", summary.FASTEST, 2, 0.5, "random-1", pytest.approx(2))
    assert cudnn == ("random", "both", "cudnn", 2, 2, "random-1", pytest.approx(4))


@pytest.mark.parametrize(
    "features",
    [
        {"documents": 3, "window": 5},
        {"varlen": True, "batch": 2},
        {"decode": True, "causal": False, "page_size": 4},
        {"bias": True, "mask": "keys"},
    ],
    ids=["documents", "varlen", "paged", "masked"],
)
def test_each_form_of_call_does_the_peers_attention(features):
    (row,) = measuring.measure([dataclasses.replace(TINY, **features)], ["forward"], 0.001, ["xla"])
    assert row.measurements["xla"].difference < 1e-2
    assert not row.has_failed


@pytest.mark.parametrize(
    "features",
    [
        {"new_tokens": 5, "baseline": "dense", "layout": "head_major", "page": 7},
        {"others": (2, 9, 20), "layout": "interleaved", "cache": "int8"},
        {"value_size": 8, "baseline": "copy"},
    ],
    ids=["dense", "mixed", "latent"],
)
def test_a_serving_step_does_the_attention_of_its_control(features):
    step = cases.Step("tiny", 3, 32, 4, 2, 16, "float32", **features)
    (row,) = measuring.measure([step], workload.PASSES, 0.001, ["xla", "reference"])
    assert row.measurements["reference"].difference < 1e-4
    assert step.baseline == "copy" or row.measurements["control"].difference < 1e-4
    assert row.speedup("control") > 0 and row.measurements["xla"].unsupported


@pytest.mark.parametrize(("differentiated", "passes"), [([], 1), (["query", "key", "value"], 2)])
def test_a_chain_keeps_every_call(on_the_host, differentiated, passes):
    attend = contenders.attend("cpu", TINY, None)
    runner = JaxRunner(attend, differentiated, workload.random_shapes(TINY), chain=3)
    assert runner._timed.as_text().count('custom_call_target="jaxflash_') == 3 * passes
    assert runner._timed.memory_analysis().alias_size_in_bytes > 0
    assert runner.timer(workload.random_arrays(TINY, jax.random.key(0)))(3) > 0


@pytest.mark.parametrize("implementation", ["cuda"], indirect=True)
def test_held_multiprocessors_are_timed_beside_a_free_card(implementation):
    (row,) = measuring.measure([TINY], ["forward"], 0.001, [], held=[8, 16])
    assert list(row.measurements) == ["jaxflash", "held-8", "held-16"]
    assert all(one.seconds > 0 and not one.failure for one in row.measurements.values())


def test_operations_count_visible_pairs():
    case = dataclasses.replace(TINY, documents=3, window=5)
    ids, distance = workload.integers(case)["segment_ids"][0], np.subtract.outer(np.arange(32), np.arange(32))
    pairs = np.sum((ids[:, None] == ids) & (distance >= 0) & (distance < 5))
    assert workload.operations(case, "forward") == 4 * 16 * 2 * pairs
    assert workload.operations(dataclasses.replace(TINY, causal=False), "both") == 3.5 * 4 * 16 * 2 * 32 * 32
    assert workload.operations(dataclasses.replace(TINY, decode=True), "forward") == 4 * 16 * 2 * 32


def test_list_names_every_case_once(capsys):
    assert main(["bench", "--list"]) == 0
    names = [line.split()[0] for line in capsys.readouterr().out.splitlines()]
    assert len(set(names)) == len(names) == sum(map(len, cases.TABLES.values())) + 40 * len(draws.DRAWS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cases", "lama"], "'lama', which matches no case"),
        (["--contenders", "flash"], "expected some of cudnn"),
        (["--held", "0"], "expected a positive"),
        (["--held", "8", "1000"], "fewer than the card's" if machine.has_nvidia_gpu() else "needs an NVIDIA GPU"),
        (["--seconds", "nan"], "expected a positive number"),
        (["--json", "no/such/folder.json"], "a folder that exists"),
        (["--plot", "plot.txt"], "expected a .png"),
        (["--cases", "decode", "--passes", "both"], "forward pass only"),
    ],
)
def test_bad_options_are_named(arguments, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err
