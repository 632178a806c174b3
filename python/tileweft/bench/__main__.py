"""Runs a suite of shapes beside the rival, verifies each, and prints the times and their ratios."""

import argparse
import contextlib
import io
import os
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from tileweft import _core
from tileweft.bench import report
from tileweft.bench.suite import BUILT_IN, Case, SuiteError, read_suite

_CHART_KINDS = (".png", ".svg", ".pdf")


def _stop(message: str, status: int = 2) -> NoReturn:
    print(f"tileweft.bench: {message}", file=sys.stderr)
    raise SystemExit(status)


if find_spec("torch") is None:
    _stop("it needs PyTorch, which is not installed: pip install torch")

import torch  # noqa: E402

from tileweft.bench import attention, decode, gemm, parallel, w4a16, wgrad  # noqa: E402

# The first whose columns a file has is taken, so each stands before those whose columns it includes.
_FAMILIES = {wgrad.GROUPED_COLUMNS: wgrad} | {
    family.COLUMNS: family for family in (parallel, wgrad, w4a16, gemm, attention, decode)
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _stop(message)


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = _Parser(prog="python -m tileweft.bench", description=__doc__)
    parser.add_argument("suite", help=f"{', '.join(BUILT_IN)}, or a CSV file with the columns of one of those")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write the times here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a chart here: .png, .svg or .pdf")
    parser.add_argument("--pass", dest="which", choices=gemm.PASSES, default="forward", help="of a linear layer")
    parser.add_argument("--dtype", choices=("bf16", "f16"), default="bf16")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    return parser.parse_args(arguments)


def _check_outputs(options: argparse.Namespace, source: Path) -> None:
    """Before the run, so that none is wasted."""
    taken = {source.resolve()}
    for path in filter(None, (options.csv, options.plot)):
        target = path.resolve()
        if target in taken:
            _stop(f"cannot write {path}: the run already uses that file")
        taken.add(target)
        if (target.exists() and not target.is_file()) or not os.access(f"{target.parent}/.", os.W_OK):
            _stop(f"cannot write {path}: it must be a file in a folder that exists and is writable")
    if options.plot and options.plot.suffix.lower() not in _CHART_KINDS:
        _stop(f"--plot is {options.plot}, but must end in {', '.join(_CHART_KINDS)}")
    if options.plot and find_spec("matplotlib") is None:
        _stop("--plot needs matplotlib: pip install matplotlib")


def _choose_device(name: str) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    own = gpus[_core.local_rank() % len(gpus)] if gpus else None
    chosen = {"auto": own or "cpu", "cuda": own or "cuda:0"}.get(name, name)
    if chosen not in ("cpu", *gpus):
        _stop(f"--device is {name!r}, but this machine has only {', '.join(['cpu', *gpus])}")
    return torch.device(chosen)


def _show_progress(text: str) -> None:
    if sys.stderr.isatty():
        print(f"\r\033[K{text}", end="", file=sys.stderr, flush=True)


def _run_all(
    runs: Sequence[tuple[Case, Callable[[], report.Result]]],
    device: torch.device,
    show: Callable[[report.Result], object],
) -> list[report.Result]:
    torch.manual_seed(0)
    results = []
    with torch.cuda.stream(torch.cuda.Stream(device)) if device.type == "cuda" else contextlib.nullcontext():
        for number, (case, run) in enumerate(runs, start=1):
            _show_progress(f"{number} of {len(runs)}: {case.shape}")
            try:
                results.append(run())
            except (RuntimeError, ValueError) as error:
                _show_progress("")
                _stop(f"{case.shape}: {str(error).splitlines()[0]}", status=1)
            _show_progress("")
            show(results[-1])
    return results


def main(arguments: Sequence[str] | None = None) -> None:
    options = _parse(arguments)
    source = BUILT_IN.get(options.suite, Path(options.suite))
    try:
        columns, cases = read_suite(source, list(_FAMILIES))
    except SuiteError as error:
        _stop(str(error))
    family = _FAMILIES[columns]
    if options.which not in family.PASSES:
        _stop(f"--pass is {options.which}, but this suite has only {', '.join(family.PASSES)}")
    _check_outputs(options, source)
    device = _choose_device(options.device)
    dtype = torch.bfloat16 if options.dtype == "bf16" else torch.float16
    on_gpu = device.type == "cuda"
    device_name = torch.cuda.get_device_name(device) if on_gpu else "the CPU"
    title = f"{source.stem}, {options.which}, {options.dtype}, on {device_name}"
    with contextlib.ExitStack() as stack:
        reports = True
        runs: list[tuple[Case, Callable[[], report.Result]]]
        if family is parallel:
            try:
                world, runs = stack.enter_context(parallel.joined(cases, dtype, device))
            except (RuntimeError, ValueError) as error:
                _stop(str(error).splitlines()[0])
            title += f", {world.size} ranks joined by {world.transport}"
            reports = world.rank == 0
        else:
            runs = [(case, partial(family.run_case, case, options.which, dtype, device)) for case in cases]
        if not reports:
            _run_all(runs, device, lambda result: None)
            return
        print(title, report.HEADING, sep="\n")
        results = _run_all(runs, device, lambda result: print(result.line(device_name), flush=True))
    print(report.summary(results))

    try:
        if options.csv:
            report.write_whole(options.csv, report.as_csv(source.stem, results))
        if options.plot:
            report.write_whole(options.plot, report.as_chart(title, results, options.plot.suffix[1:].lower()))
    except OSError as error:
        _stop(f"cannot write the results: {error.strerror}")


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may hold what the terminal cannot show.
    main()
