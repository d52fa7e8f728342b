"""Reads files and data sets as problems, and splits them.

The modules, in the order that data flows:

    files, rows, published      a file or a published data set becomes rows
    fields, choices, entries    a row of a problem file becomes a problem, and `doubts` warns of misread ones
    logs, traffic, workloads    a request log becomes a weighted sample of problems, grouped into workloads
    sources                     reads one source by either route
    likeness, splits            near-copies are found, and each problem gets a split
    rounds                      a run stores its problems, and a later round of training reads them
"""

from sys3.problems.sources import read_problems
from sys3.problems.splits import load_problems

__all__ = ["load_problems", "read_problems"]
