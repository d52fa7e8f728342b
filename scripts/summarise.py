"""A report's trained models and the tables' modes against the first mode, on all their common test problems.

python scripts/summarise.py REPORT_FOLDER TABLE [TABLE ...]
"""

import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from sys3.core.storage import read_json
from sys3.harness.comparison import ScoredModel, means_by_problem, print_comparison, problem_key
from sys3.outcomes import read_outcomes


def main(folder, *tables):
    models = [ScoredModel.read(name, folder, name) for name in read_json(folder / "report.json")["scored_as"]]
    by_mode, groups = defaultdict(list), defaultdict(set)
    for row in (row for table in tables for row in read_outcomes(table) if row.split in ("test", None)):
        by_mode[row.mode].append(row)
        for column in {"source", "workload"} & (row.extra or {}).keys():
            groups[f"{column} {row.extra[column]}"].add(problem_key(row))
    last, price = models[-1], models[-1].headline_price
    baseline, *rivals = (
        replace(last, label=mode, by_price={price: means_by_problem(rows)}, sources={})
        for mode, rows in by_mode.items()
    )
    for each in [*rivals, *models]:
        print_comparison(baseline, replace(each, sources=groups))
    for rival in rivals:
        print_comparison(rival, replace(last, sources={}))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
