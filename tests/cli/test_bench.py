"""`jaxflash bench`."""

import dataclasses
import json

import numpy as np
import pytest

from jaxflash.cli import main
from jaxflash.cli.bench import cases, contenders, measuring, workload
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
    "features",
    [{"documents": 3, "window": 5}, {"varlen": True, "batch": 2}, {"decode": True, "causal": False, "page_size": 4}],
    ids=["documents", "varlen", "paged"],
)
def test_each_form_of_call_does_the_peers_attention(features):
    (row,) = measuring.measure([dataclasses.replace(TINY, **features)], ["forward"], 0.001, ["xla"])
    assert row.measurements["xla"].difference < 1e-2
    assert not row.has_failed


@pytest.mark.parametrize(("differentiated", "passes"), [([], 1), (["query", "key", "value"], 2)])
def test_a_chain_keeps_every_call(on_the_host, differentiated, passes):
    attend = contenders.attend("cpu", TINY, None)
    runner = JaxRunner(attend, differentiated, workload.float_shapes(TINY), chain=3)
    assert runner._timed.as_text().count('custom_call_target="jaxflash_') == 3 * passes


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
    assert len(set(names)) == len(cases.GPU + cases.CPU + cases.SWEEP)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--cases", "lama"], "'lama', which matches no case"),
        (["--contenders", "flash"], "expected some of cudnn"),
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
