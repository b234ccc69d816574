import re
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from support import SMALL

import actlab
from actlab.config.model import load_config
from actlab.data.datasets import load_dataset, scale
from actlab.results.provenance import data_checksums
from actlab.stacks.preparation import build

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
    "a space before each comma": text(separator=" ,"),
    "decimal commas": text(separator=";").replace(".", ","),
    "quoted decimal commas": text([[f'"{cell}"'.replace(".", ",") for cell in row] for row in ROWS]),
    "spaces and decimal commas": text(separator=" ").replace(".", ","),
    "the same under a title": "Survey, 2024\n\n" + text(separator=" ").replace(".", ","),
    "tabs after commas": text(separator=",\t"),
    "aligned": "".join("".join(f"{cell:>8}" for cell in row) + "\n" for row in [HEADER, *ROWS]),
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
    assert data.notes[0].startswith("d.csv: Read 12 rows, 3 features")
    assert bool(data.notes[1:]) == ("title" in name or name in ("sep line", "pandas index"))


@pytest.mark.parametrize("target", [None, "3", "-1", "last"])
def test_no_header(here, target):
    data = load(here, text(header=None), target)
    assert np.array_equal(data.features, FEATURES) and data.classes == ("a", "b")


@pytest.mark.parametrize("header", [HEADER, None])
@pytest.mark.parametrize("row", [0, 5, 11])
@pytest.mark.parametrize("column", [0, 2])
@pytest.mark.parametrize("cell", ["inf", "tall"])
def test_a_bad_cell_is_named_by_row_and_column(here, cell, column, row, header):
    rows = [list(each) for each in ROWS]
    rows[row][column] = cell
    with pytest.raises(actlab.ActlabError, match=f"row {row + 1 + bool(header)}, column {column + 1}"):
        load(here, text(rows, header), "last")


@pytest.mark.parametrize("header", [HEADER, None])
@pytest.mark.parametrize("row", [0, 5, 11])
@pytest.mark.parametrize("column", [0, 2, 3])
@pytest.mark.parametrize("cell", ["", "NaN"])
def test_a_row_with_a_missing_cell_is_left_out_and_counted(here, cell, column, row, header):
    rows = [list(each) for each in ROWS]
    rows[row][column] = cell
    data = load(here, text(rows, header), "last")
    assert np.array_equal(data.features, np.delete(FEATURES, row, axis=0))
    assert np.array_equal(data.labels, np.delete(LABELS, row))
    assert data.notes[-1].endswith(f": {row + 1 + bool(header)} (1 in all).")


def test_a_short_row_is_left_out_and_counted(here):
    data = load(here, text([["1", "2"], *ROWS]))
    assert np.array_equal(data.features, FEATURES) and "in 'age' and 'kind': 2 (1 in all)" in data.notes[-1]


def test_a_column_that_is_mostly_missing_is_left_out_in_place_of_its_rows(here):
    content = rents("rooms,rent,floor,label", "{0},{1},NA,{2}").replace("NA", "4", 2)
    data = read(here, content)
    assert_rents(data)
    assert "mostly missing: 'floor'" in data.notes[-1]
    assert read(here, content, columns=("rent", "floor")).features.tolist() == [[850, 4], [990, 4]]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "empty"),
        (text([]), "no rows of numbers"),
        (text([*ROWS, ["1", "2", "3", "a", "5"]]), "row 14: .*more than 4 cells.*`skip_rows`"),
        (text([["1", "", "3", "a"], ["", "2", "3", "b"]]), "every row has a missing cell"),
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


RENTS = [(3, 850, "a"), (2, 990, "a"), (4, 1200, "a"), (3, 1100, "b"), (5, 2450, "b"), (1, 640, "b")]


def rents(header="rooms,rent,label", row="{0},{1},{2}", thousands=""):
    lines = [
        row.format(rooms, f"{rent:,}".replace(",", thousands), label, at=at)
        for at, (rooms, rent, label) in enumerate(RENTS, 1)
    ]
    return "\n".join([header, *lines, ""])


def read(here, content, target=None, **keys):
    (here / "d.csv").write_text(content, encoding="utf-8")
    return load_dataset("d.csv", target, labelled=False, **keys)


def assert_rents(data):
    assert data.features.tolist() == [[rooms, rent] for rooms, rent, _ in RENTS]
    assert data.labels.tolist() == [0, 0, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("content", "note"),
    [
        (rents(), "Read 6 rows, 2 features ('rooms' and 'rent') and the label 'label', with 2 classes ('a' and 'b')"),
        (rents("Id,rooms,rent,label", "{at},{0},{1},{2}"), "identifies the rows: 'Id'"),
        (rents("rooms,flatId,rent,label", "{0},7{1}{at},{1},{2}"), "identifies the rows: 'flatId'"),
        (rents("Lfd,rooms,rent,label", "10{at},{0},{1},{2}"), "numbers the rows: 'Lfd'"),
        (rents("Serial No.,rooms,rent,label", "{1},{0},{1},{2}"), "numbers the rows: 'Serial No.'"),
        (rents(",Unnamed: 0,rooms,rent,label", "{at},{at},{0},{1},{2}"), "index 0, 'Unnamed: 0'"),
        (rents(row="{at},{0},{1},{2}"), "identifies the rows: index 0"),
        (rents('"rooms" "rent" "label"', '"flat {at}" {0} {1} "{2}"'), "identifies the rows: index 0"),
        (rents("rooms,seen,rent,label", "{0},2024-01-0{at},{1},{2}"), "it is text: 'seen'"),
        (rents("rooms,spare,rent,label", "{0},,{1},{2}"), "it is mostly missing: 'spare'"),
        (rents("# rooms rent label", "{0} {1} {2}"), "('rooms' and 'rent')"),
        (rents("# Flats, as let\n# rooms,rent,label") + "# end\n", "open with # are skipped: 1 and 9"),
        (rents().replace(",a", ",rent").replace(",b", ",rooms"), "('rent' and 'rooms')"),
        (rents().replace(",a", ",1.1").replace(",b", ",1.10"), "('1.1' and '1.10')"),
        (rents().replace(",a", ",2.0", 1).replace(",a", ",2").replace(",b", ",10"), "('2' and '10')"),
        (rents().replace("3,1100", "\ufeffrooms,rent,label\n3,1100"), "repeat the header are skipped: 5"),
        (rents("rooms;rent;label", "{0};{1},00;{2}", "."), "Read 6 rows"),
        (rents("rooms;rent;label", "{0};{1};{2}", "\xa0"), "Read 6 rows"),
        (rents(row='{0},"{1}.00",{2}', thousands=","), "Read 6 rows"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_a_saved_form_gives_the_clean_rows_and_says_how(here, content, note):
    data = read(here, content)
    assert_rents(data)
    assert note in " ".join(data.notes)


@pytest.mark.parametrize(
    ("content", "cause", "keys"),
    [
        (rents("rooms;rent;label", "{0};{1};{2}", "."), "row 4, column 2.*thousands", {"decimal": "comma"}),
        (rents("rooms;rent;label", "{0};{1};{2}", ","), "row 4, column 2.*thousands", {"decimal": "point"}),
        (rents(thousands="."), "'1.200'.*thousands", {"decimal": "comma"}),
        (rents(row='{0}.0,"{1}",{2}', thousands=",") + "18,7230,Total", "row 8 sums", {"skip_rows": (8,)}),
        (rents().replace("3,1100", "9,3040,Subtotal\n3,1100"), "row 5 sums", {"skip_rows": (5,)}),
        (rents() + "3,1205,Mean\n", "row 8 sums", {"skip_rows": (8,)}),
        (rents() + "18,7230,all\n", "row 8 sums", {"skip_rows": (8,)}),
        (rents("rooms,rent,label\n-,EUR,-"), "row 2, column 2", {"skip_rows": (2,)}),
        (rents("rooms,rent,fee,label", "{0},{1},{at},{2}").replace("850,", "850,$"), "'\\$1'", {"ignore": ("fee",)}),
        (rents("rooms,rent,class,label", "{0},{1},x,{2}"), "'class' or 'label'", {"target": "label"}),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_what_reads_two_ways_names_the_key_that_settles_it(here, content, cause, keys):
    with pytest.raises(actlab.ActlabError, match=f"{cause}.*`{next(iter(keys))}"):
        read(here, content)
    assert_rents(read(here, content, **keys))


def test_thousands_are_noticed_far_down_a_long_file(here):
    with pytest.raises(actlab.ActlabError, match=r"row 30002.*`decimal`"):
        read(here, "size,rent\n" + "0.5,850\n" * 30_000 + "0.7,1.200\n")


@pytest.mark.parametrize("names", ["400,410,420", "400.5,410.5,420.5", "2021,2020,1999"])
def test_a_header_of_numbers_is_never_a_row(here, names):
    content = text([row[:3] for row in ROWS], names.split(","))
    with pytest.raises(actlab.ActlabError, match="`header`"):
        read(here, content)
    assert np.array_equal(read(here, content, header=True).features, FEATURES)
    assert len(read(here, content, header=False).features) == 13


@pytest.mark.parametrize(("names", "label"), [("1,2,3", ""), ("7,2,4,kind", ",a")])
def test_a_header_of_numbers_within_the_rows_range_is_never_a_row(here, names, label):
    rows = [f"{at % 9},{at % 2},{at % 7 + 3}{label}" for at in range(20)]
    with pytest.raises(actlab.ActlabError, match=r"row 1 .*`header`"):
        read(here, "\n".join([names, *rows]))
    assert "no header, so row 1 is data" in read(here, "\n".join(rows)).notes[-1]


@pytest.mark.parametrize("header", ["", "size\n"])
def test_one_column_with_decimal_commas_is_never_two(here, header):
    content = header + "29,06\n44,09\n34,63\n"
    with pytest.raises(actlab.ActlabError, match="`decimal`"):
        read(here, content)
    assert read(here, content, decimal="comma").features.tolist() == [[29.06], [44.09], [34.63]]


def test_a_gap_in_one_column_names_its_row(here):
    with pytest.raises(actlab.ActlabError, match="row 4"):
        read(here, 'size\n1.5\n2.5\n""\n3.5\n')


def test_true_and_false_are_1_and_0(here):
    assert read(here, "rooms,let\n3,False\n2,TRUE\n").features.tolist() == [[3, 0], [2, 1]]


@pytest.mark.parametrize("name", ["Id", "k"])
def test_a_row_number_cant_give_away_sorted_classes(here, name):
    noise = np.random.default_rng(0).normal(size=300)
    rows = [[str(at), str(value), "ab"[at >= 150]] for at, value in enumerate(noise)]
    (here / "d.csv").write_text(text(rows, [name, "noise", "label"]))

    def accuracy(**keys):
        return actlab.train("tanh", data="d.csv", depth=1, seeds=1, **keys).training[-1]["accuracy"]

    assert accuracy() < 0.7 and accuracy(columns=f"{name},noise") > 0.9


def test_a_column_that_only_rises_is_asked_about_before_training(here):
    content = text([[str(at * at), *row] for at, row in enumerate(ROWS)], ["k", *HEADER])
    with pytest.raises(actlab.ActlabError, match=r"'k' may number the rows.*`ignore`"):
        load(here, content)
    assert np.array_equal(load_dataset("d.csv", "kind", True, ignore=("k",)).features, FEATURES)


def test_reading_keys_are_flags_and_survive_in_the_saved_config(cli, here):
    (here / "d.csv").write_text(rents("rooms;rent;age;label", "{0};{1};7;{2}", ".") + "Total\n")
    keys = ["--decimal", ",", "--separator", ";", "--ignore", "age", "--skip-rows", 8, "--header", "yes"]
    said = cli("compare", "tanh", "--data", "d.csv", "--batch", 4, *keys, *SMALL, "--out", "o").stdout
    assert "Read 6 rows, 2 features" in said
    assert actlab.run("o/config.yaml").layers == actlab.load("o").layers


def test_time_is_linear_in_the_columns(here):
    def seconds(width):
        pixels = np.random.default_rng(0).integers(0, 256, (100, width)).astype(str).tolist()
        content = text([[*row, "a"] for row in pixels], [*(f"p{at}" for at in range(width)), "label"])
        start = time.process_time()
        assert read(here, content).features.shape == (100, width)
        return time.process_time() - start

    assert seconds(8000) < 25 * seconds(1000)  # a square would give 64


def test_checksums_follow_the_rows_and_not_how_they_are_saved(here):
    def checksums(content):
        (here / "d.csv").write_bytes(content.encode())
        return data_checksums(build(load_config({"activations": "tanh", "data": "d.csv", "batch": 4})).builder)

    clean = checksums(rents())
    assert list(clean) == ["d.csv"] and checksums(rents().replace("\n", "\r\n")) == clean
    assert checksums(rents().replace("640", "641")) != clean != checksums(rents().replace("640,b", "640,a"))


def noise_with(here, name, values, order=range(300), labels=None):
    """Three sorted classes, a feature of noise, and one more column."""
    noise = np.random.default_rng(0).normal(size=300).round(4)
    labels = labels or "a" * 100 + "b" * 100 + "c" * 100
    rows = [[str(values[at]), str(noise[at]), labels[at]] for at in order]
    return load(here, text(rows, [name, "noise", "kind"]))


IDS = np.sort(np.random.default_rng(1).choice(9000, 300, replace=False))
SHUFFLED = np.random.default_rng(2).permutation(300)


@pytest.mark.parametrize("name", ["customerid", "CUSTOMERID", "pid", "photoid", "jobid", "arrivalid", "...1", "acid"])
def test_an_identifier_is_left_out_of_shuffled_rows(here, name):
    data = noise_with(here, name, IDS, SHUFFLED)
    assert data.features.shape == (300, 1) and f" the rows: '{name}'" in data.notes[-1]


def test_a_few_whole_measurements_that_never_repeat_are_a_feature(here):
    anscombe = [10, 8, 13, 9, 11, 14, 6, 4, 12, 7, 5]
    content = text([[str(x), row[0]] for x, row in zip(anscombe, ROWS, strict=False)], ["x", "y"])
    assert read(here, content).features[:, 0].tolist() == anscombe


@pytest.mark.parametrize(
    ("name", "values", "order"),
    [
        ("k", IDS[::-1], range(300)),
        ("subject", np.arange(300) // 2, range(300)),
        ("subject", IDS[::-3].repeat(3), range(300)),
        ("time", np.arange(300) / 2, range(300)),
        ("time", (10 - np.arange(300) / 30).round(3), range(300)),
        ("customerid", IDS[::3].repeat(3), SHUFFLED),
        ("ticket", IDS * 1009, SHUFFLED),
        ("time", np.arange(300) / 2, SHUFFLED),
    ],
)
def test_what_may_number_the_rows_is_asked_about(here, name, values, order):
    with pytest.raises(actlab.ActlabError, match=f"'{name}' may number the rows.*`ignore`.*`columns`"):
        noise_with(here, name, values, order)
    assert load_dataset("d.csv", "kind", True, ignore=(name,)).features.shape == (300, 1)
    assert load_dataset("d.csv", "kind", True, columns=(name, "noise")).features.shape == (300, 2)


@pytest.mark.parametrize("name", ["subject", "order_num", "customer key"])
def test_distinct_numbers_under_a_counters_name_are_left_out(here, name):
    assert f"numbers the rows: '{name}'" in noise_with(here, name, IDS, SHUFFLED).notes[-1]


def test_row_numbers_that_r_saved_twice_are_asked_about(here):
    rows = [[str(place + 1), str(IDS[at]), "0.5", "abc"[at // 100]] for place, at in enumerate(SHUFFLED[:60])]
    with pytest.raises(actlab.ActlabError, match="'X' may number the rows"):
        load(here, text(rows, ["", "X", "size", "kind"]))


@pytest.mark.parametrize(
    ("values", "labels"),
    [
        (IDS / 10, None),
        (np.arange(300) // 10, None),
        (IDS * 1009, ["ab"[(at >= 150) != (at % 25 == 0)] for at in range(300)]),
    ],
    ids=["a clock with gaps", "ten rows for each subject", "a few wrong labels"],
)
def test_any_other_column_that_gives_the_label_away_is_named(here, values, labels):
    assert "gives the label away: 'k'. " in noise_with(here, "k", values, SHUFFLED, labels).notes[-1]


def test_ties_on_rows_sorted_by_class_give_nothing_away(here):
    assert len(noise_with(here, "k", SHUFFLED % 2).notes) == 1


@pytest.mark.parametrize("name", ["acid", "Humid", "GRID", "valid", "citric acid", "amount_paid", "steroid"])
def test_a_word_that_ends_in_id_is_a_feature(here, name):
    assert noise_with(here, name, IDS[SHUFFLED] * 1009).features.shape == (300, 2)


def test_a_measurement_that_the_file_is_sorted_by_is_a_feature(here):
    measured = np.sort(np.random.default_rng(3).normal(50, 10, 300))
    by_age = noise_with(here, "age", measured.round(), labels="abc" * 100)
    assert by_age.features.shape == (300, 2) and len(by_age.notes) == 1
    by_mass = noise_with(here, "mass", measured.round(2))
    assert by_mass.features.shape == (300, 2) and "gives the label away: 'mass'" in by_mass.notes[1]


def test_a_column_of_three_decimals_says_which_mark_was_assumed(here):
    content = "rent,share,label\n8.820,0.125,a\n3.287,1.500,b\n"
    data = read(here, content)
    assert data.features.tolist() == [[8.82, 0.125], [3.287, 1.5]]
    assert "In 'rent', '.' is taken to mark decimals. If not, set `decimal`" in data.notes[-1]
    settled = read(here, content, decimal="comma", ignore=("share",))
    assert settled.features.tolist() == [[8820], [3287]] and "mark" not in " ".join(settled.notes)


@pytest.mark.parametrize(("encoding", "name", "classes"), [("cp1252", "Größe", "äö"), ("cp932", "身長", "犬猫")])
def test_a_file_that_isnt_utf_8_is_read_and_its_names_say_why_they_dont_match(here, encoding, name, classes):
    rows = [[*row[:3], classes[label]] for row, label in zip(ROWS, LABELS, strict=True)]
    content = f"{name}\n" + text(rows, [name, *HEADER[1:]])
    data = load(here, content.encode(encoding))
    assert np.array_equal(data.features, FEATURES) and np.array_equal(data.labels, LABELS)
    assert "\ufffd" in data.notes[0] and "udc" not in ascii(data.notes)
    for keys in ({"ignore": (name,)}, {"columns": (name,)}, {"target": name}):
        with pytest.raises(actlab.ActlabError, match="Save it as 'CSV UTF-8'"):
            load_dataset("d.csv", labelled=True, **{"target": "kind", **keys})
    with pytest.raises(actlab.ActlabError, match="row 15, column 1") as refusal:
        load(here, f"{content}{name},1,2,a\n".encode(encoding))
    assert "udc" not in ascii(refusal.value)


@pytest.mark.parametrize("header", [["kind", *HEADER[:3]], None])
@pytest.mark.parametrize(("classes", "count"), [(("# 1", "red"), 6), (("# 1", "# 2"), 12)])
def test_a_row_whose_label_opens_with_a_hash_is_data(here, classes, count, header):
    rows = [[classes[label], *row[:3]] for row, label in zip(ROWS, LABELS, strict=True)]
    data = load(here, "# Survey, 2024\n" + text(rows, header), "0")
    assert np.array_equal(data.features, FEATURES) and data.classes == classes
    assert f"({count} in all)" in data.notes[1] and "skipped: 1 (1 in all)" in data.notes[2]


def test_rows_that_are_commented_out_are_counted(here):
    data = read(here, rents() + "# 9,999,a\n" * 25)
    assert_rents(data)
    assert "17 more (25 in all)" in data.notes[1]


@pytest.mark.parametrize("cell", ["0{at}.01.2024", "{at}.1.24", "2{at}-A", "2{at}_b", "#143{at}"])
def test_dates_and_codes_are_left_out_as_text(here, cell):
    data = read(here, rents("seen,rooms,rent,label", cell + ",{0},{1},{2}"))
    assert_rents(data)
    assert "it is text: 'seen'" in data.notes[-1]


@pytest.mark.parametrize("cell", ["{at}.5%", "{at} kg", "({at})", "-${at}", "{at}.-", "$.{at}", "{at}. No"])
def test_numbers_with_units_are_text(here, cell):
    content = rents("fee,rooms,rent,label", cell + ",{0},{1},{2}")
    data = read(here, content)
    assert_rents(data)
    assert "it is text: 'fee'" in data.notes[-1]
    with pytest.raises(actlab.ActlabError, match=r"'fee'.*expected a number.*6 in the column"):
        read(here, content, columns=("fee", "rent"))


def test_a_class_may_be_called_na(cli, here):
    notes = read(here, rents().replace(",a", ",NA")).notes
    assert "'NA' is a gap" in notes[-2] and "`keep_labels`" in notes[-2] and "2, 3 and 4 (3 in all)" in notes[-1]
    keys = ["--data", "d.csv", "--batch", 4, "--keep-labels", "NA"]
    cli("compare", "tanh", *keys, *SMALL, "--out", "o")
    assert "2 classes ('NA' and 'b')" in actlab.run("o/config.yaml").notes[0]


def test_bad_cells_are_counted(here):
    content = "rooms,rent\n" + "1,850\n2,NA\n3,990\n" * 30
    data = read(here, content)
    assert len(data.features) == 60 and "(30 in all)" in data.notes[-1]
    with pytest.raises(actlab.ActlabError, match=r"row 3, column 2 .*'free' \(3 in the column"):
        read(here, content.replace("NA", "free", 3))


def test_a_column_of_codes_is_text_though_most_are_numbers(here):
    data = read(here, "ticket,fare\n" + "113803,7.25\nPC 17599,71.5\n373450,8.05\n" * 10)
    assert data.features.shape == (30, 1) and "it is text: 'ticket'" in data.notes[-1]


@pytest.mark.parametrize("column", range(4))
@pytest.mark.parametrize("quoted", [[0], [3], [10], [3, 4], [3, 9]])
def test_a_stray_quote_names_its_row(here, column, quoted):
    rows = [list(each) for each in ROWS]
    for row in quoted:
        rows[row][column] = '"' + rows[row][column]
    with pytest.raises(actlab.ActlabError, match=f"row {quoted[0] + 2}: .*quote"):
        load(here, text(rows))


def test_lines_that_a_quoted_cell_takes_in_are_counted(here):
    content = 'size,note\n1.5,ok\n2.5,"large\n3.5'
    assert "takes in the lines below: 3 (1 in all)" in read(here, content + '"\n').notes[1]
    with pytest.raises(actlab.ActlabError, match=r"row 3: .*quote.*`skip_rows`"):
        read(here, content + "\n")


def test_the_names_tell_the_separator_from_a_decimal_comma(here):
    data = read(here, "mass;size;label\n3,5 kg;2,5;a\n4,5 kg;1,25;b\n")
    assert data.features.tolist() == [[2.5], [1.25]] and data.classes == ("a", "b")


def test_a_file_of_categories_says_that_features_are_numbers(here):
    with pytest.raises(actlab.ActlabError, match="must be numbers, and there are none in 'age' and 'sex'"):
        read(here, "age,sex,label\nadult,man,1\nchild,woman,0\n")


def test_a_row_may_be_longer_than_the_limit_on_a_cell(here):
    assert read(here, (",".join(["0.123456789"] * 12_000) + "\n") * 2).features.shape == (2, 12_000)


def test_one_column_may_have_a_title_and_a_name(here):
    assert read(here, "Survey\nsize\n1.5\n2.5\n", columns=("size",)).features.tolist() == [[1.5], [2.5]]


def test_a_files_name_is_no_pattern(here):
    (here / "d1.csv").write_text(text())
    (here / "d[1].csv").write_text(rents())
    assert_rents(load_dataset("d[1].csv", None, labelled=False))


def misread(name, **keys):
    return load_dataset(str(Path(__file__).parent / "data" / "misread" / name), None, labelled=False, **keys)


@pytest.mark.parametrize(
    ("name", "note"),
    [
        ("id-column.csv", "identifies the rows: 'Id'"),
        ("saved-twice.csv", "identifies the rows: index 0, 'Unnamed: 0'"),
        ("short-header.csv", "identifies the rows: index 0"),
        ("savetxt.txt", "('rooms' and 'rent')"),
        ("two-exports.csv", "repeat the header are skipped: 5"),
        ("hash-in-a-cell.csv", "it is text: 'note'"),
        ("bars-in-text.csv", "it is text: 'note'"),
        ("text-with-digits.csv", "it is text: 'note'"),
        ("windows-1252.csv", "it is text: 'note'"),
        ("missing-cells.csv", "4 and 9 (2 in all)"),
    ],
)
def test_a_file_that_was_misread_gives_the_clean_rows(name, note):
    data = misread(name)
    assert_rents(data)
    assert note in " ".join(data.notes)


def test_a_stray_quote_is_settled_by_skipping_its_row():
    with pytest.raises(actlab.ActlabError, match=r"row 5: .*quote.*`skip_rows`"):
        misread("stray-quote.csv")
    assert len(misread("stray-quote.csv", skip_rows=(5,)).features) == 5


def test_the_spaces_in_dates_are_no_separator(here):
    assert read(here, "when,a\n27 Jan 2024,5\n28 Jan 2024,7\n").features.tolist() == [[5], [7]]
    assert read(here, "27 Jan 2024,5\n28 Jan 2024,7\n").features.tolist() == [[5], [7]]
    assert "30 rows, 2 features ('a' and 'b')" in misread("spelled-dates.csv").notes[0]


@pytest.mark.parametrize(
    ("odd_row", "said"),
    [
        ("0.5,7,b", "Read {after} rows"),
        ("0.5,,b", "missing cells in 'count': {line} "),
        ("0.5,1.200,b", "row {line}, column 2.*thousands"),
        ("oops,7,b", "row {line}, column 1.*expected a number"),
        ("x,count,label", "repeat the header are skipped: {line} "),
        ('0.5,7,"b', "row {line}: a quote is left open"),
        ("", "Read {before} rows"),
        ("0.5,7,b,9", "row {line}: .*more than 3 cells"),
        ("0.5,7,NA", "missing cells in 'label': {line} "),
        ("0.5,1.000,b", "row {line}, column 2.*thousands"),
        ("1e200,7,b", "row {line}, column 1.*within 1e100"),
    ],
)
@pytest.mark.parametrize("length", [50, 2500])
def test_a_long_file_is_read_as_a_short_one_is(here, length, odd_row, said):
    generator = np.random.default_rng(0)
    rows = [f"{generator.normal():.5f},{generator.integers(9)}, {'ab'[row % 2]}" for row in range(length)]
    try:
        outcome = " ".join(load(here, "\n".join(["x,count,label", *rows, odd_row, *rows[:5], ""]), None).notes)
    except actlab.ActlabError as error:
        outcome = str(error)
    assert re.search(said.format(line=length + 2, before=f"{length + 5:,}", after=f"{length + 6:,}"), outcome)


def test_rows_keep_their_lines_below_a_cell_of_several(here):
    content = rents('rooms,"monthly\nrent",label').replace(",b", ',"b\nc"') + "2,,a\n"
    data = read(here, content)
    assert_rents(data)
    assert data.classes == ("a", "b c") and "'monthly\\nrent': 12 (1 in all)" in data.notes[-1]


@pytest.mark.parametrize("header", ["note,rooms,rent,label", ""])
@pytest.mark.parametrize("note", ["Garden|Lift", "27 Jan 2024", "fine; but small"])
def test_a_mark_in_every_rows_text_is_no_separator(here, note, header):
    assert_rents(read(here, rents(header, note + ",{0},{1},{2}") + f"{note},2\n", "last"))


def test_a_decimal_comma_is_found_far_down_a_long_file(here):
    data = read(here, "rooms;size\n" + "2;40\n3;55\n" * 200 + "4;70,5\n")
    assert data.features.shape == (401, 2) and data.features[-1].tolist() == [4, 70.5]


def test_numbers_keep_their_last_digit(here):
    values = np.random.default_rng(0).normal(size=(50, 2)).tolist()
    assert read(here, "a,b\n" + "".join(f"{a!r},{b!r}\n" for a, b in values)).features.tolist() == values


@pytest.mark.parametrize("separator", ";\t")
def test_a_comma_in_every_name_is_no_separator(here, separator):
    assert_rents(read(here, rents("who;rooms;rent;label", "Smith, J;{0};{1};{2}").replace(";", separator)))


def test_a_stray_quote_in_a_title_hides_no_rows(here):
    with pytest.raises(actlab.ActlabError, match=r"row 1: .*quote"):
        read(here, '"Flats\n' + rents().replace("990,a", '990,"a"'))


def test_notes_under_a_short_table_dont_choose_the_separator(here):
    content = rents("note;rooms;rent;label", "ok;{0};{1};{2}") + "Let as seen, and furnished\n" * 9
    assert_rents(read(here, content))


def test_a_footnote_is_skipped_and_counted(here):
    data = read(here, rents() + "\nSource: Smith, 2020\n")
    assert_rents(data)
    assert "below the table are skipped: 9 (1 in all)" in data.notes[1]


def test_pandas_loads_only_for_a_csv_file():
    code = "import sys; from actlab.data.datasets import load_dataset as load; load('spirals', None, True); "
    subprocess.run([sys.executable, "-c", code + "assert 'pandas' not in sys.modules"], check=True)


@pytest.mark.parametrize("gap", ["NA", "", "-"])
def test_a_column_that_starts_with_gaps_is_kept(tmp_path, gap):
    rows = [f"{row % 7}.5,{gap if row < 210 else row % 5},{'ab'[row % 2]}" for row in range(3000)]
    (path := tmp_path / "late.csv").write_text("\n".join(["a,b,label", *rows]))
    assert load_dataset(str(path), None, True).features.shape == (2790, 2)


def test_a_serial_number_with_a_gap_is_left_out(tmp_path):
    rows = [f"{'' if row == 9 else row},{row % 7}.5,{'ab'[row % 2]}" for row in range(300)]
    (path := tmp_path / "gap.csv").write_text("\n".join(["k,a,label", *rows]))
    assert load_dataset(str(path), None, False).features.shape == (300, 1)


def loose_blocks(share):
    """Three classes in blocks of 100, in which this share of the labels is drawn anew."""
    generator = np.random.default_rng(4)
    return [generator.choice(list("abc")) if generator.random() < share else "abc"[at // 100] for at in range(300)]


def test_a_serial_number_that_was_typed_twice_is_left_out(here):
    data = noise_with(here, "k", np.maximum(np.arange(300), 1), SHUFFLED, loose_blocks(0.2))
    assert data.features.shape == (300, 1) and "`columns`" in data.notes[-1]


def test_numbers_with_two_rows_each_are_asked_about_and_ages_are_not(here):
    with pytest.raises(actlab.ActlabError, match="'k' may number the rows"):
        noise_with(here, "k", np.arange(300) // 2, SHUFFLED, loose_blocks(0.2))
    ages = np.sort(np.random.default_rng(5).integers(18, 90, 300))
    assert noise_with(here, "k", ages, SHUFFLED, loose_blocks(0.2)).features.shape == (300, 2)
    assert "gives the label away" in noise_with(here, "k", IDS * 1009, SHUFFLED, loose_blocks(0.2)).notes[-1]


@pytest.mark.parametrize(
    ("content", "lines"),
    [
        (rents() + "3,1205,Mean\n1.4,640,SD\n", (8, 9)),
        (rents() + "18,7230,all\n6,6,Count\n", (8, 9)),
        (rents() + "1,640,Min\n5,2450,Max\n", (8, 9)),
        (rents("rooms,rent,label\n18,7230,all"), (2,)),
    ],
)
def test_rows_of_statistics_are_named_together(here, content, lines):
    with pytest.raises(actlab.ActlabError, match=f"`skip_rows: {','.join(map(str, lines))}`"):
        read(here, content)
    assert_rents(read(here, content, skip_rows=lines))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (rents("all rooms rent label", "{0} {1} {2}"), "row 1 has 4 names, and the rows below it have 3 cells"),
        (rents(row="{0},5,{1},50,{2}"), "row 1 has 3 names, and the rows below it have 5 cells"),
        (rents() + "rent,rooms,label\n700,2,a\n", "row 8 names the columns in another order"),
    ],
)
def test_names_that_dont_fit_the_rows_are_refused(here, content, cause):
    with pytest.raises(actlab.ActlabError, match=cause):
        read(here, content)


def test_a_last_column_of_remarks_is_no_label(here):
    rows = [[*row, "late" if at == 3 else ""] for at, row in enumerate([*ROWS, *ROWS])]
    assert load(here, text(rows, [*HEADER, "remark"]), None).classes == ("a", "b")


def test_a_person_called_min_is_no_statistic(here):
    assert_rents(read(here, rents("who,rooms,rent,label", "P{at},{0},{1},{2}").replace("P5", "Min")))


def test_a_row_that_is_a_sum_by_chance_is_data(here):
    assert len(read(here, "sign\n" + "1\n-1\n" * 5 + "1\n1\n").features) == 12


def test_a_fault_in_the_file_is_laid_to_no_stack(here):
    (here / "d.csv").write_text("")
    with pytest.raises(actlab.ActlabError, match=r"^data: d\.csv: the file is empty"):
        actlab.compare("tanh", data="d.csv")
