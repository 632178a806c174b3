"""Runs suites and their unseen shapes several times, and ranks the cases by what is left to gain."""

import argparse
import csv
import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean, median_low
from types import ModuleType

import torch

from gpu_options import parse_for_gpu
from tileweft.bench import attention, decode, gemm, report, w4a16, wgrad
from tileweft.bench.report import Result
from tileweft.bench.suite import BUILT_IN, read_suite

FAMILIES = {"gemm": gemm, "attention": attention, "decode": decode, "w4a16": w4a16, "wgrad": wgrad}
RECORDED_RIVALS = ("marlin", "machete", "tinygemm", "flash3")
HERE = Path(__file__).parent

Runs = list[list[Result]]
"""For each run, a result for each case."""


def measure(family: ModuleType, path: Path, count: int, dtype: torch.dtype) -> Runs:
    _, cases = read_suite(path, [wgrad.GROUPED_COLUMNS, family.COLUMNS])
    return [[family.run_case(case, "forward", dtype, torch.device("cuda")) for case in cases] for _ in range(count)]


def middle(runs: Runs) -> list[Result]:
    """For each case, the run with the median ratio."""
    return [sorted(results, key=lambda x: x.ratio)[(len(results) - 1) // 2] for results in zip(*runs, strict=True)]


def print_mean(label: str, runs: Runs) -> None:
    mean = median_low(geometric_mean(result.ratio for result in run) for run in runs)
    worst = min(middle(runs), key=lambda result: result.ratio)
    print(f"{label}: {len(runs[0])} cases, geometric mean {mean:.3f}, worst {worst.ratio:.3f} ({worst.case.shape})")


def print_against_recorded(runs: Runs, card: str, rivals: Sequence[str], by_tokens: bool) -> None:
    rows = csv.DictReader((HERE / "recorded.csv").read_text().splitlines())
    times = {row["shape"]: row for row in rows if row["card"] in card and any(row[rival] for rival in rivals)}
    known = [[result for result in run if result.case.shape in times] for run in runs]
    if not known[0]:
        return

    def against_best(result: Result) -> Result:
        best = min(float(times[result.case.shape][rival] or "inf") for rival in rivals)
        return dataclasses.replace(result, peer_us=best)

    compared = [list(map(against_best, run)) for run in known]
    print_mean("against the best recorded rival", compared)
    tokens = sorted({result.case.sizes[0] for result in known[0]})
    for least, most in [*zip(tokens, tokens, strict=True), (1, 64), (256, tokens[-1])] if by_tokens else []:
        chosen = [[result for result in run if least <= result.case.sizes[0] <= most] for run in compared]
        print_mean(f"  {most} tokens" if least == most else f"  {least} to {most} tokens", chosen)
    if controls := [
        float(times[x.case.shape][x.peer]) / x.peer_us for x in middle(known) if x.peer in times[x.case.shape]
    ]:
        print(f"as a control, {known[0][0].peer} ran at {geometric_mean(controls):.3f} of its recorded speed")


def likeness(unseen: Result, suite: Sequence[Result]) -> float:
    """Its ratio, over that of the three cases of the suite that are nearest in arithmetic and bytes."""
    nearest = sorted(suite, key=lambda x: math.hypot(math.log(x.flops / unseen.flops), math.log(x.size / unseen.size)))
    return unseen.ratio / geometric_mean(result.ratio for result in nearest[:3])


def print_ranking(results: Sequence[Result], card: str) -> None:
    print(report.HEADING, *(result.line(card) for result in sorted(results, key=lambda x: x.ratio)), sep="\n")
    shares = sorted((floor / x.ours_us, x.case.shape) for x in results if (floor := x.floor_us(card)))
    print("farthest from the floor:", ", ".join(f"{shape} {share:.0%}" for share, shape in shares[:5]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="+", choices=FAMILIES)
    parser.add_argument("--runs", type=int, default=3, choices=range(1, 10), metavar="N")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--rival", choices=RECORDED_RIVALS, help="this recorded one alone, instead of the best")
    options = parse_for_gpu(parser)
    card = torch.cuda.get_device_name()
    torch.manual_seed(0)
    torch.cuda.set_stream(torch.cuda.Stream())
    for name in options.families:
        suite, unseen = (
            measure(FAMILIES[name], path, options.runs, getattr(torch, options.dtype))
            for path in (BUILT_IN[name], HERE / "unseen" / f"{name}.csv")
        )
        print(f"\n{name} on {card}")
        print_ranking(middle(suite) + middle(unseen), card)
        print_mean(f"the suite against {suite[0][0].peer}", suite)
        print_against_recorded(suite, card, [options.rival] if options.rival else RECORDED_RIVALS, name == "w4a16")
        print_mean("unseen shapes", unseen)
        mean = geometric_mean(likeness(result, middle(suite)) for result in middle(unseen))
        print(f"their ratios are {mean:.3f} of those of the suite's cases of similar size", flush=True)


if __name__ == "__main__":
    main()
