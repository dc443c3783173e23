"""The page of measured speeds says what the kept results say."""

import json
import shutil

import pytest

from benchmarks.page import __main__ as command
from benchmarks.page import results, text
from benchmarks.page.charts import CHARTS


def test_the_page_is_up_to_date():
    page = text.PAGE.read_text()
    assert page == text.filled(page), "run `make performance`"
    for name, chart in CHARTS.items():
        assert chart.stamp in text.PAGE.with_name(name).read_text(), "run `make performance`"


def test_every_result_has_a_command_and_is_shown():
    assert {path.stem for path in results.FOLDER.iterdir()} == set(results.COMMANDS)
    page = text.PAGE.read_text()
    assert [x for x in results.COMMANDS.values() if f"`{x}`" not in page] == []


def test_a_table_that_the_page_lacks_is_named():
    with pytest.raises(ValueError, match=r"once on the page: lost, sweep$"):
        text.filled(text.PAGE.read_text().replace("table sweep", "table lost"))


@pytest.fixture
def report(tmp_path, monkeypatch):
    """A result for a copy of the page, whose charts are not drawn."""
    monkeypatch.setattr(results, "FOLDER", shutil.copytree(results.FOLDER, tmp_path / "results"))
    monkeypatch.setattr(text, "PAGE", tmp_path / shutil.copy(text.PAGE, tmp_path))
    monkeypatch.setattr(command, "CHARTS", {})
    return json.loads(results.path_of("decode_gpu").read_text())


def keep(report, folder):
    (path := folder / "decode_gpu.json").write_text(json.dumps(report))
    return command.main(["--keep", str(path), "--commit", "abc1234"])


def test_a_new_result_reaches_its_table_the_slower_cases_and_the_chart(report, tmp_path):
    stamp = CHARTS["overview.svg"].stamp
    report["rows"][0] |= {"name": "new", "speedup": 0.123456, "kernels": [["profiled", 1.0]]}
    assert keep(report, tmp_path) == 0
    page = text.PAGE.read_text()
    assert "| 0.12 |" in page and "`new` 0.12" in page and "commit abc1234" in page
    assert CHARTS["overview.svg"].stamp != stamp
    assert "profiled" not in results.path_of("decode_gpu").read_text()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda report: report["rows"][0].update(name="x", error="wrong"), "cases failed: x"),
        (lambda report: report["conditions"].update(device="a CPU"), "cannot come from a CPU"),
    ],
)
def test_a_bad_result_leaves_the_kept_one(report, spoil, message, tmp_path, capsys):
    before = results.load("decode_gpu")
    spoil(report)
    assert keep(report, tmp_path) == 1
    assert message in capsys.readouterr().err
    assert results.load("decode_gpu") == before


@pytest.mark.slow
@pytest.mark.usefixtures("report")
def test_a_command_is_run_with_its_variables(monkeypatch):
    line = "THP_MEM_ALLOC_ENABLE=0 host_time --device cpu --filter trace"
    monkeypatch.setitem(results.COMMANDS, "host_time_cpu", line)
    assert command.main(["--measure", "host_time_cpu", "--commit", "abc1234"]) == 0
    result = results.load("host_time_cpu")
    assert (list(result.rows), result.conditions["THP_MEM_ALLOC_ENABLE"]) == (["trace"], "0")
