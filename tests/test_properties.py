"""Any input gives a result or names its cause: never another exception, a NumPy warning or a NaN."""

import functools
import json
import os
from decimal import Decimal

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

import actlab
from actlab.config.keys import RunKeys, StackKeys, names
from actlab.config.model import load_config
from actlab.config.reader import parse_yaml
from actlab.data.datasets import load_dataset
from actlab.display.console import Screen
from actlab.display.terminal import show_result
from actlab.network.activations import CATALOGUE
from actlab.network.formulas import parse_activation
from actlab.storage.archive import manifest_of

EXAMPLES = int(os.environ.get("ACTLAB_FUZZ", 150))  # set it far higher for a long search
NAMES = [each.name for each in CATALOGUE]

formulas = st.recursive(
    st.sampled_from(["x", "x", "x", "0", "1", "-2", "0.5", "1e-200", "1e200", "pi"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, st.sampled_from(["+", "-", "*", "/", "**", ">", "<="]), inner),
        st.builds("{}({})".format, st.sampled_from([*NAMES, "exp", "log", "sqrt", "abs", "cos", "-"]), inner),
        st.builds("{}({}, {})".format, st.sampled_from(["min", "max", "elu", "relu"]), inner, inner),
        st.builds("where({}, {}, {})".format, inner, inner, inner),
    ),
    max_leaves=6,
)
sizes = st.sampled_from([0, 1e-100, 1e-20, 0.1, 1, 1, 3, 1e20, 1e100])
signed = st.builds(lambda size, sign: size * sign, sizes, st.sampled_from([1, -1]))
configs = st.fixed_dictionaries(
    {
        "activations": st.lists(st.sampled_from(NAMES) | formulas, min_size=1, max_size=2),
        "depth": st.sampled_from([1, 2, 12]),
        "width": st.sampled_from([1, 2, 9]),
        "seeds": st.integers(1, 3),
    },
    optional={
        "init": st.sampled_from(["he", "orthogonal", "torch_default", "normal(1e100)", "uniform(1e-100)"]),
        **dict.fromkeys(["gain", "bias_std", "input_std"], sizes),
        **dict.fromkeys(["bias_mean", "input_mean", "residual"], signed),
        "norm": st.sampled_from(["layer", "batch", "rms"]),
        "dropout": st.sampled_from([0.5, 0.999]),
        "input_corr": st.sampled_from([-1, 0.5, 1]),
        "input_features": st.sampled_from([1, 5]),
        "batch": st.sampled_from([1, 2, 100]),
        "engine": st.sampled_from(["dense", "implicit"]),
    },
)
junk = st.recursive(
    st.none()
    | st.booleans()
    | st.floats()
    | st.integers()
    | st.text(max_size=8)
    | st.sampled_from(["tanh", "1", "1:2:3", "auto"]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(["activation", "gain", "stack", "layer", "var", "from", "epochs", "params", "label", 1]),
            inner,
            max_size=3,
        )
    ),
    max_leaves=6,
)


ATTEMPTS = []  # whether each input of the running test was accepted


def attempt(function, *args, **keywords):
    try:
        result = function(*args, **keywords)
    except actlab.ActlabError as error:
        assert str(error)
        ATTEMPTS.append(False)
        return None
    ATTEMPTS.append(True)
    return result


def accepts(least):
    """Make a property test fail unless this share of its inputs is accepted, since a refusal proves nothing."""

    def decorate(test):
        @functools.wraps(test)
        def counted(**fixtures):
            ATTEMPTS.clear()
            test(**fixtures)
            assert sum(ATTEMPTS) >= least * len(ATTEMPTS) > 0

        return counted

    return decorate


@accepts(0.2)
@settings(max_examples=EXAMPLES)
@given(configs)
@example({"activations": ["sqrt(where(x, 0, x))", "x * 1e200"], "depth": 1, "width": 1, "seeds": 1})
def test_any_config(config):
    if result := attempt(actlab.run, config):
        cells = [cell for row in result.layers + result.seeds + result.histograms for cell in row.values()]
        assert all(Decimal(cell).is_finite() for cell in cells if isinstance(cell, float | Decimal))
        assert all(row["var"] is None or row["var"] >= 0 for row in result.seeds)
        assert all(stack.has("mean") or stack.healthy is False for stack in result.stacks)
        json.dumps(manifest_of(result), allow_nan=False)
        show_result(Screen(quiet=True), result)


@accepts(0.15)
@settings(max_examples=EXAMPLES // 6)
@given(configs, st.sampled_from(["run", "train", "sweep", "tune"]))
def test_any_experiment_can_be_shown_saved_and_loaded(tmp_path_factory, config, kind):
    more = {
        "train": {"train": {"epochs": 1, "batch_size": 400}},
        "sweep": {"sweep": {"gain": [0, 1], "bias_std": [0, 1]}},
    }
    keys = {key: value for key, value in config.items() if key != "activations"}
    if kind == "tune":
        result = attempt(actlab.tune, config["activations"][0], **keys)
    else:
        result = attempt(actlab.run, config | more.get(kind, {}))
    if result:
        show_result(Screen(quiet=True), result)
        saved = result.save(tmp_path_factory.mktemp("any") / "result")
        assert actlab.load(saved).layers == result.layers


@accepts(0.2)
@settings(max_examples=EXAMPLES // 3)
@given(configs)
def test_any_config_passes_its_own_baseline(tmp_path_factory, config):
    folder = tmp_path_factory.mktemp("baselines")
    if attempt(actlab.check, config, baselines=folder, update=True):
        assert actlab.check(config, baselines=folder)


@accepts(0.02)
@settings(max_examples=EXAMPLES)
@given(
    st.dictionaries(
        st.sampled_from(["activations", "expect", "sweep", "train", *names(StackKeys), *names(RunKeys)]),
        junk,
        max_size=2,
    )
)
def test_any_values_for_keys(keys):
    if config := attempt(load_config, {"activations": ["tanh"], **keys}):
        assert load_config(config.to_dict()).to_dict() == config.to_dict()


@accepts(0.1)
@settings(max_examples=EXAMPLES)
@given(
    st.lists(st.sampled_from([*"[]{}:,-&*!|>'\"#?%\n\t ()", "a", "<<", ": ", "\n  ", "&a ", "*a", "\\U"])).map("".join)
    | st.binary()
)
def test_any_yaml(source):
    assert isinstance(attempt(parse_yaml, source), dict | list | str | None)


@accepts(0.1)
@settings(max_examples=EXAMPLES)
@given(
    formulas
    | st.text(max_size=12)
    | st.lists(st.sampled_from([*"x()*+-/,.=<>^e019_ '", "relu", "max", "alpha", "None"])).map("".join)
)
def test_any_formula_is_refused_or_round_trips(text):
    if activation := attempt(parse_activation, text):
        x = np.linspace(-3, 3, 13)
        with np.errstate(all="ignore"):
            assert np.array_equal(activation.value(x), parse_activation(activation.source).value(x), equal_nan=True)
            assert activation.slope(x).shape == x.shape


@accepts(0.2)
@settings(max_examples=EXAMPLES // 3)
@given(formulas)
def test_any_formula_can_be_shown(text):
    if gallery := attempt(actlab.show, text, at=[-1, 0, 1]):
        assert json.dumps(gallery.to_dict(), allow_nan=False)


@pytest.fixture(scope="module")
def csv_path(tmp_path_factory):
    return tmp_path_factory.mktemp("data") / "d.csv"


@settings(max_examples=EXAMPLES)
@given(
    table=st.integers(2, 4).flatmap(
        lambda n: st.lists(st.lists(st.floats(-1e9, 1e9), min_size=n, max_size=n), min_size=2, max_size=6)
    ),
    separator=st.sampled_from([",", ";", "\t", "|", " "]),
    newline=st.sampled_from(["\n", "\r\n", "\n\n"]),
    header=st.booleans(),
    title=st.sampled_from(["", "\ufeff", "Results\n"]),
    commas=st.booleans(),
)
def test_any_clean_table_reads_back_exactly(csv_path, table, separator, newline, header, title, commas):
    mark = "," if commas and separator == ";" else "."
    rows = [list("abcd"[: len(table[0])])] * header + [[repr(cell).replace(".", mark) for cell in row] for row in table]
    csv_path.write_bytes((title + newline.join(map(separator.join, rows))).encode())
    assert load_dataset(str(csv_path), None, labelled=False).features.tolist() == table


@accepts(0.1)
@settings(max_examples=EXAMPLES)
@given(
    st.sampled_from(["", "a,label\n1,0\n2.5,1\n", "1;2\n3;4\n"]),
    st.lists(st.sampled_from([*',;"\n\n\t .#', "1", "2.5", "a", "label", "nan", "1,5", "\0", "é"])).map("".join),
    st.sampled_from([None, "a", "0"]),
)
def test_any_csv(csv_path, start, rest, target):
    csv_path.write_bytes((start + rest).encode())
    if data := attempt(load_dataset, str(csv_path), target, labelled=False):
        assert np.isfinite(data.features).all()
