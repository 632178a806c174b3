"""Finds the suites that the command line names."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from tileweft.bench import attention, backward, decode, gemm, moe, parallel, w4a16, wgrad
from tileweft.bench.calls.suites import SUITES
from tileweft.bench.rivals.w4a16 import OUTSIDE_RIVALS
from tileweft.bench.suite import BUILT_IN, Case, SuiteError, read_suite
from tileweft.bench.trial import Job, Setting

_BACKWARD = {"backward": "attention", "backward-unseen": "attention-unseen"}
"""The suites of attention's backward pass, and whose shapes each has."""
_MAIN = [name for name in sorted([*BUILT_IN, *_BACKWARD]) if name != "parallel"]
_GROUPS = {"main": _MAIN, "all": [*_MAIN, *SUITES]}
NAMES = (*sorted([*BUILT_IN, *_BACKWARD]), *SUITES, *_GROUPS)
_BOTH = ("forward", "backward")
PASSES = (*gemm.PASSES, "backward")
LOGITS = ("noise", "sharp", "both")

# The first whose columns a file has is taken, so each stands before those whose columns it includes.
_FAMILIES = {wgrad.GROUPED_COLUMNS: wgrad, w4a16.COLUMNS_WITH_ZEROS: w4a16, moe.COLUMNS_IN_4_BITS: moe} | {
    family.COLUMNS: family for family in (parallel, wgrad, w4a16, gemm, attention, decode, moe)
}


@dataclass(frozen=True)
class Suite:
    name: str
    jobs: Sequence[Job]
    outside_rivals: Sequence[str] = ()
    """The rivals that come from other packages than PyTorch."""
    sharpness: float = 1
    prepare: Callable[[Sequence[Case], Setting], None] = lambda _cases, _setting: None
    """Runs before any case is timed."""
    passes: Sequence[str] = ("forward",)
    across_ranks: Sequence[Case] = ()
    """Cases that become jobs only once the ranks have joined."""

    def narrowed(self, texts: Sequence[str] | None) -> "Suite":
        jobs = [job for job in self.jobs if not texts or any(text in job.case.label for text in texts)]
        return dataclasses.replace(self, jobs=jobs)


def _backward_suite(name: str, cases: Sequence[Case], logits: str) -> Suite:
    """This pass does the same work on any logits, so they are sharp only on request."""
    jobs = [Job(case, partial(backward.trial, case.sizes)) for case in cases]
    name, sharpness = (f"{name}-sharp", attention.SHARP) if logits == "sharp" else (name, 1)
    return Suite(name, jobs, ["flash3"], sharpness, passes=_BOTH)


def _suites_named(name: str, which: str, logits: str) -> Iterator[Suite]:
    if name in _BACKWARD:
        yield _backward_suite(name, read_suite(BUILT_IN[_BACKWARD[name]], [attention.COLUMNS])[1], logits)
        if name == "backward":
            yield Suite("both-passes", backward.BOTH_PASSES, passes=_BOTH)
        return
    if name in SUITES:
        yield Suite(name, SUITES[name]())
        return
    source = BUILT_IN.get(name, Path(name))
    columns, cases = read_suite(source, list(_FAMILIES))
    family, name = _FAMILIES[columns], source.stem
    if family is parallel:
        yield Suite(name, (), across_ranks=cases)
        return
    jobs = [Job(case, partial(family.trial, case.sizes)) for case in cases]
    if family is attention and which == "backward":
        yield _backward_suite(name, cases, logits)
    elif family is attention:
        if logits != "sharp":
            yield Suite(name, jobs, ["flash3"], passes=_BOTH)
        if logits != "noise":
            yield Suite(f"{name}-sharp", jobs, ["flash3"], attention.SHARP, passes=_BOTH)
    elif family is moe:
        is_packed = columns is moe.COLUMNS_IN_4_BITS
        rivals = [] if which == "backward" else ["vllm-moe", *["humming"] * is_packed]
        for kind, title, sharpness in (("noise", name, 1.0), ("sharp", f"{name}-skewed", moe.SKEWED)):
            if logits in (kind, "both"):
                yield Suite(title, jobs, rivals, sharpness, moe.prepare, ("forward",) if is_packed else _BOTH)
    elif family is decode:
        yield Suite(name, jobs, ["flash3"])
    elif family is w4a16:
        yield Suite(name, jobs, OUTSIDE_RIVALS, prepare=w4a16.prepare)
    else:
        yield Suite(name, jobs, passes=gemm.PASSES if family is gemm else ("forward",))


def find(names: Sequence[str], which: str, logits: str, only: Sequence[str] | None) -> list[Suite]:
    """Each name is a built-in suite, a group of them, or a CSV file. `only` keeps cases that have one of its texts."""
    expanded = dict.fromkeys(member for name in names for member in _GROUPS.get(name, [name]))
    suites = [suite.narrowed(only) for name in expanded for suite in _suites_named(name, which, logits)]
    for suite in suites:
        if which not in suite.passes:
            raise SuiteError(f"--pass is {which}, but {suite.name} has only {', '.join(suite.passes)}")
        if suite.across_ranks and len(suites) > 1:
            raise SuiteError(f"{suite.name} runs across ranks, so it must be the only suite")
        if sum(other.name == suite.name for other in suites) > 1:
            raise SuiteError(f"two suites are called {suite.name}; rename a file")
    suites = [suite for suite in suites if suite.jobs or suite.across_ranks]
    if not suites:
        raise SuiteError("no case has a text of --only in its name or shape")
    return suites
