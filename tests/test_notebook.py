"""The notebook in examples/ runs in a real kernel, and its cells show what its text says."""

import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient
from traitlets.config import Config

NOTEBOOK = Path(__file__).parents[1] / "examples" / "table_to_policy.ipynb"


def code_cells(notebook):
    return [cell for cell in notebook.cells if cell.cell_type == "code"]


def numbers_in(text):
    return [float(each.replace(",", "")) for each in re.findall(r"-?\d[\d,]*(?:\.\d+)?", text)]


def test_it_is_valid_and_is_kept_without_outputs():
    nbformat.validate(notebook := nbformat.read(NOTEBOOK, 4))
    assert {(len(cell.outputs), cell.execution_count) for cell in code_cells(notebook)} == {(0, None)}


@pytest.mark.slow
def test_it_takes_a_table_to_a_served_policy(tmp_path, monkeypatch):
    for name in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):  # So that it finds no kernel or profile of the user's.
        monkeypatch.setenv(name, str(tmp_path / name))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    monkeypatch.chdir(tmp_path)  # The kernel's sockets have relative paths.
    over_unix_sockets = Config(KernelManager={"transport": "ipc"})
    client = NotebookClient(nbformat.read(NOTEBOOK, 4), config=over_unix_sockets, timeout=600)
    cells = code_cells(client.execute())
    shown = {cell.id: each.data for cell in cells for each in cell.outputs if each.output_type == "execute_result"}
    text = {name: data["text/plain"] for name, data in shown.items()}

    assert text["data"].startswith("Dataset of 7,500 transitions in 300 episodes\n")
    assert re.match(r"<CQL on Pump: .*2,000 steps; loss \d", text["algorithm"])
    assert "<table" in shown["history"]["text/html"] and text["history"].splitlines()[-1].startswith("2000 ")
    assert [cell.id for cell in cells for each in cell.outputs if "image/png" in each.get("data", ())] == ["history"]
    assert re.search(r"^cql .* better\nlogged .* the baseline\n", text["comparison"], re.M)
    assert re.search(r"over 26 steps, with gamma=1\.\n.*95% confidence interval", text["comparison"])
    assert "Warning" not in text["comparison"]

    assert "confidence interval" in text["estimate"] and "standard deviation over 300 episodes" in text["evaluation"]
    (estimate, low, high), earned = numbers_in(text["estimate"]), numbers_in(text["evaluation"])[0]
    assert low < estimate < high and estimate == pytest.approx(earned, rel=0.1)
    assert earned > -6_000  # The crews' timing costs about 9,000 euros.
    assert text["served"] == "['wait', 'service']"
    assert (tmp_path / "pumps" / "1" / "saved_model.pb").is_file()
