"""How often the verdict agrees with real training.

    python benchmarks/verdicts.py [--fitted]

The thresholds were set on the even rows of each reference table, and on the `-fitted` tables. Without the flag,
only the other rows are scored.
"""

import sys
from pathlib import Path

import actlab

sys.path.insert(0, str(Path(__file__).parent.parent / "tests"))
from model_family import build, mnist
from trained import STACK_TABLES, judge_stacks, rows_of, score

fitted = "--fitted" in sys.argv
for table in STACK_TABLES:
    rows = rows_of(table, fitted)
    print(f"{table}: {score(rows, judge_stacks(rows), 'accuracy', good=0.85)}")
rows, x = rows_of("models", fitted), mnist()[0][:32]
print(f"models: {score(rows, [actlab.probe(build(row), x) for row in rows], 'sgd', good=0.8)}")
