"""Verdicts scored against networks that were really trained."""

from dataclasses import dataclass

from support import DATA, read_csv

import actlab

STACK_TABLES = ("deep_stacks", "trainability")


def _network(row):
    return tuple(cell for key, cell in row.items() if key not in ("seed", "accuracy", "sgd", "adam", "trains"))


def rows_of(table, fitted=False):
    """The rows that set the thresholds, or those that had no say: of the reference table, and of new draws.

    A row that repeats the network of a fitted one, under any seed, has had a say.
    """
    reference = read_csv(DATA / f"{table}.csv")
    used = reference[::2] + read_csv(DATA / f"{table}-fitted.csv")
    if fitted:
        return used
    seen = set(map(_network, used))
    return [row for row in reference[1::2] + read_csv(DATA / f"{table}-held-out.csv") if _network(row) not in seen]


def judge_stacks(rows):
    stacks = [{key: cell for key, cell in row.items() if key not in ("accuracy", "trains")} for row in rows]
    return actlab.compare([{**stack, "label": str(index)} for index, stack in enumerate(stacks)]).stacks


@dataclass(frozen=True)
class Score:
    """Each is a list of booleans."""

    right: list  # `healthy` is the outcome, for each labelled row
    missed: list  # there is no finding, for each that failed
    alarmed: list  # there is a finding, for each that trained well
    trained: list  # for each labelled row: what always answering "healthy" would get right

    def __str__(self):
        return ", ".join(f"{name} {sum(all_)} of {len(all_)} ({share(all_):.1%})" for name, all_ in vars(self).items())


def share(flags):
    return sum(flags) / len(flags)


def score(rows, results, column, good):
    pairs = list(zip(rows, results, strict=True))
    return Score(
        [result.healthy == (row["trains"] == "true") for row, result in pairs if row["trains"]],
        [not result.findings for row, result in pairs if row["trains"] == "false"],
        [bool(result.findings) for row, result in pairs if float(row[column]) >= good],
        [row["trains"] == "true" for row in rows if row["trains"]],
    )
