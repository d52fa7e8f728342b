"""Samples replies to problems and grades them.

`collection` leads. It asks the `journal` which samples are stored under the present `identity` of the model and
prompt, samples the rest, has `verdicts` grade them, and writes the outcome `table`.
"""

from sys3.outcomes.table import read_outcomes

__all__ = ["read_outcomes"]
