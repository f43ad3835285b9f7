"""One check's verdict on one host, as the JSON of `verify` has it."""

from typing import Literal, TypedDict

CheckStatus = Literal["pass", "fail", "skip"]


class _Verdict(TypedDict):
    id: str
    scope: Literal["node", "workload"]
    status: CheckStatus
    detail: str


class CheckResult(_Verdict, total=False):
    # From the check's docstring. A failure that the runner reports by itself has neither.
    proves: str
    fix: str
