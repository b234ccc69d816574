import sys

import numpy as np
import pytest

import actlab
from actlab.config.datasets import load_dataset, scale

FEATURES = np.random.default_rng(0).normal(size=(12, 3)).round(2)
LABELS = np.arange(12) % 2
ROWS = [[*map(str, row), "ab"[label]] for row, label in zip(FEATURES, LABELS, strict=True)]
HEADER = ["height", "mass", "age", "kind"]


def text(rows=ROWS, header=HEADER, separator=","):
    return "".join(separator.join(row) + "\n" for row in ([header] if header else []) + rows)


def load(here, content, target="kind"):
    (here / "d.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_dataset(str(here / "d.csv"), target, labelled=True)


VARIANTS = {
    "semicolons": text(separator=";"),
    "tabs": text(separator="\t"),
    "spaces": text(separator="  "),
    "padded": text(separator=" , "),
    "decimal commas": text(separator=";").replace(".", ","),
    "quoted decimal commas": text([[f'"{cell}"'.replace(".", ",") for cell in row] for row in ROWS]),
    "bom and crlf": "\ufeff" + text().replace("\n", "\r\n"),
    "old mac": text().replace("\n", "\r"),
    "empty rows": "\n" + text().replace("a\n", "a\n,,,\n\n"),
    "title": "Survey, 2024\n\n" + text(),
    "padded title": "Survey;;;\n" + text(separator=";"),
    "sep line": "sep=;\n" + text(separator=";"),
    "trailing separators": text().replace("\n", ",\n"),
    "upper case": text(header=[name.upper() for name in HEADER]),
    "latin-1": text(header=["größe", *HEADER[1:]]).encode("latin-1"),
    "pandas index": text([[str(at), *row] for at, row in enumerate(ROWS)], ["", *HEADER]),
    "pandas numbers": text(header=["0", "1", "2", "kind"]),
    "label first": text([row[::-1][:1] + row[:3] for row in ROWS], ["kind", *HEADER[:3]]),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_csv_as_people_save_it_is_the_clean_one(here, name):
    data = load(here, VARIANTS[name])
    assert np.array_equal(data.features, FEATURES) and np.array_equal(data.labels, LABELS)
    assert bool(data.notes) == (name in ("title", "padded title", "sep line", "pandas index"))


@pytest.mark.parametrize("target", [None, "3", "-1", "last"])
def test_no_header(here, target):
    data = load(here, text(header=None), target)
    assert np.array_equal(data.features, FEATURES) and data.classes == ("a", "b")


@pytest.mark.parametrize("header", [HEADER, None])
@pytest.mark.parametrize("row", [0, 5, 11])
@pytest.mark.parametrize("column", [0, 2])
@pytest.mark.parametrize("cell", ["", "NaN", "inf", "tall"])
def test_a_bad_cell_is_named_by_row_and_column(here, cell, column, row, header):
    rows = [list(each) for each in ROWS]
    rows[row][column] = cell
    with pytest.raises(actlab.ActlabError, match=f"row {row + 1 + bool(header)}, column {column + 1}"):
        load(here, text(rows, header), "last")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (text([]), "no rows of numbers"),
        (text([["1", "2"], *ROWS]), "row 2, column 3"),
        (text([*ROWS, ["1", "2", "3", "a", "5"]]), "row 14 has 5 cells"),
        (text([*ROWS, ["1", "2", "3", ""]]), "label is missing"),
        (text([['"1,234"', "1", "2", row[3]] for row in ROWS]), "decimals or thousands"),
        (text([*ROWS, ["1,5", "2", "3", "a"]], separator=";"), "one decimal mark"),
        (text(header=[*HEADER[:3], "kinds"]), "Did you mean 'kinds'"),
        (text(header=None), "no header"),
        (text([[*row[:3], "Cat" if at else "cat"] for at, row in enumerate(ROWS)]), "one class or two"),
        (text([[*row[:3], str(at)] for at, row in enumerate(ROWS)]), "isn't a set of classes"),
        (text().encode("utf-16"), "UTF-8"),
    ],
    ids=lambda value: repr(value)[-30:],
)
def test_unusable_csvs_name_their_cause(here, content, cause):
    with pytest.raises(actlab.ActlabError, match=cause):
        load(here, content)


def test_numpy_files(here):
    np.save("d.npy", np.column_stack([FEATURES, LABELS]))
    np.savez("d.npz", X=FEATURES, y=LABELS)
    for name in ("d.npy", "d.npz"):
        data = load_dataset(name, None, labelled=True)
        assert np.array_equal(data.features, FEATURES) and np.array_equal(data.labels, LABELS)


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


@pytest.mark.parametrize(("save", "name"), [(np.save, "d.npy"), (np.savez, "d.npz")])
def test_numpy_files_are_never_unpickled(here, save, name):
    save(name, np.array([Trap()], dtype=object))
    with pytest.raises(actlab.ActlabError, match="never unpickled"):
        load_dataset(name, None, labelled=False)
    assert not (here / "sprung").exists()


def test_scaling_uses_only_the_fitted_rows_and_zeroes_constants():
    rows = np.array([[1.0, 0.1], [3.0, 0.1], [3.0, 0.1], [1.0, 0.1], [100.0, 7.0]])
    assert scale(rows, rows[:4], "standardize").tolist() == [[-1, 0], [1, 0], [1, 0], [-1, 0], [98, 0]]


def test_data_is_relative_to_the_config_and_a_saved_config_finds_it(here):
    (here / "project").mkdir()
    (here / "project" / "d.csv").write_text(text())
    (here / "project" / "c.yaml").write_text("activations: tanh\ndata: d.csv\ntarget: Kind\ndepth: 2\nwidth: 4")
    result = actlab.run("project/c.yaml")
    result.save("out/deep")
    assert actlab.run("out/deep/config.yaml").layers == result.layers
    assert str(here).encode() not in b"".join(path.read_bytes() for path in (here / "out/deep").iterdir())


def test_a_missing_extra_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(actlab.ActlabError, match=r"pip install .*\[datasets\]"):
        actlab.compare("tanh", data="digits")
