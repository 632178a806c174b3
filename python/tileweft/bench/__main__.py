"""Runs suites beside their rivals, verifies each case, and prints the times and their ratios."""

import argparse
import contextlib
import dataclasses
import io
import os
import sys
import time
from collections.abc import Iterator, Sequence
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from tileweft import _core
from tileweft.bench import report
from tileweft.bench.suite import BUILT_IN, SuiteError

_CHART_KINDS = (".png", ".svg", ".pdf")


def _stop(message: str, status: int = 2) -> NoReturn:
    print(f"tileweft.bench: {message}", file=sys.stderr)
    raise SystemExit(status)


if find_spec("torch") is None:
    _stop("it needs PyTorch, which is not installed: pip install torch")

import torch  # noqa: E402

from tileweft.bench import catalog, parallel  # noqa: E402
from tileweft.bench.compare import compare  # noqa: E402
from tileweft.bench.rivals import libraries  # noqa: E402
from tileweft.bench.timing import Timer  # noqa: E402
from tileweft.bench.trial import Setting  # noqa: E402


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _stop(message)


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    epilog = "For a whole language model, see `python -m tileweft.bench model --help`, and `train --help`."
    parser = _Parser(prog="python -m tileweft.bench", description=__doc__, epilog=epilog)
    names = ", ".join(catalog.NAMES)
    parser.add_argument("suites", nargs="+", metavar="SUITE", help=f"{names}, or a CSV file of shapes")
    parser.add_argument("--csv", type=Path, metavar="FILE", help="write the times here")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw a chart here: .png, .svg or .pdf")
    parser.add_argument("--pass", dest="which", choices=catalog.PASSES, default="forward", help="of the layer")
    parser.add_argument("--dtype", choices=("bf16", "f16"), default="bf16")
    parser.add_argument("--device", default="auto", help="auto, cpu, cuda or cuda:N")
    parser.add_argument("--logits", choices=catalog.LOGITS, default="both", help="of attention, or of a router")
    parser.add_argument("--back-to-back", action="store_true", help="put no other kernel between the calls")
    parser.add_argument("--only", metavar="TEXT", action="append", help="run only cases with this in name or shape")
    parser.add_argument("--without", metavar="RIVAL", action="append", default=[], help="leave out this rival")
    return parser.parse_intermixed_args(arguments)


def _check_outputs(options: argparse.Namespace) -> None:
    """Before the run, so that none is wasted."""
    taken = {
        path.resolve() for path in (*BUILT_IN.values(), *(Path(x) for x in options.suites if x not in catalog.NAMES))
    }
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


def _write(path: Path, data: bytes) -> None:
    try:
        report.write_whole(path, data)
    except OSError as error:
        _stop(f"cannot write the results: {error.strerror}")


def _recover(device: torch.device) -> None:
    """Frees the memory of old graphs once it is much. A fault on the GPU cannot be recovered from, and ends the run."""
    if device.type != "cuda":
        return
    try:
        torch.cuda.synchronize(device)
    except RuntimeError as error:
        _stop(f"the GPU can no longer be used: {report.first_line(error)}", status=1)
    if torch.cuda.memory_reserved(device) > torch.cuda.get_device_properties(device).total_memory // 4:
        torch.cuda.empty_cache()


class _Run:
    """Runs suites, and prints and saves each result as it comes."""

    def __init__(self, options: argparse.Namespace, setting: Setting) -> None:
        self.options, self.setting = options, setting
        self.timer = Timer(setting.device, spaced=not options.back_to_back)
        self.device_name = torch.cuda.get_device_name(setting.device) if setting.on_gpu else "the CPU"
        self.conditions = f"{options.which}, {options.dtype}, on {self.device_name}".removeprefix("forward, ")
        if setting.on_gpu:
            self.conditions += ", spaced" if self.timer.spaced else ", back to back"
        self.world_rank: int | None = None
        self.results: dict[str, list[report.Result]] = {}
        self.summaries: list[str] = []
        self.has_failed = False

    def say(self, *lines: str) -> None:
        if not self.world_rank:
            print(*lines, sep="\n", flush=True)

    @contextlib.contextmanager
    def across_ranks(self, suite: catalog.Suite) -> Iterator[catalog.Suite]:
        with contextlib.ExitStack() as stack:
            device = self.setting.device
            try:
                world, jobs = stack.enter_context(parallel.joined(suite.across_ranks, self.setting.dtype, device))
            except (RuntimeError, ValueError) as error:
                _stop(report.first_line(error))
            self.conditions += f", {world.size} ranks joined by {world.transport}"
            self.world_rank = world.rank
            self.timer = dataclasses.replace(self.timer, slowest=partial(parallel.slowest, device))
            yield dataclasses.replace(suite, jobs=jobs).narrowed(self.options.only)

    def run(self, suite: catalog.Suite) -> None:
        began = time.monotonic()
        wanted = [name for name in suite.outside_rivals if name not in self.options.without]
        missing = {name: why for name in wanted if (why := libraries.why_missing(name, self.setting.device))}
        notes = [f"{name} is missing: {why}" for name, why in missing.items()]
        setting = dataclasses.replace(
            self.setting, sharpness=suite.sharpness, outside_rivals=frozenset(wanted).difference(missing)
        )
        self.say(f"{suite.name}, {self.conditions}", report.HEADING)
        _show_progress("preparing the rivals")
        suite.prepare([job.case for job in suite.jobs], setting)
        torch.manual_seed(0)
        for number, job in enumerate(suite.jobs, start=1):
            _show_progress(f"{number} of {len(suite.jobs)}: {job.case.label}")
            try:
                result = compare(job, setting, self.timer, self.options.without)
            except Exception as error:
                _show_progress("")
                notes.append(f"{job.case.label} failed: {report.first_line(error)}")
                if self.world_rank is not None:  # The other ranks may have gone on, so the calls no longer match.
                    _stop(notes[-1], status=1)
                print(f"tileweft.bench: {notes[-1]}", file=sys.stderr, flush=True)
                self.has_failed = True
            else:
                _show_progress("")
                self.say(result.line(self.device_name))
                self.results.setdefault(suite.name, []).append(result)
                if self.options.csv and not self.world_rank:
                    _write(self.options.csv, report.as_csv(self.results))
            _recover(setting.device)
        lines = report.summary(self.results.get(suite.name, [])) + notes
        self.say(*lines, f"{suite.name} took {time.monotonic() - began:.0f} s", "")
        self.summaries += [f"{suite.name}: {line}" for line in lines]


def _run_model(name: str, arguments: Sequence[str]) -> None:
    """`name` is a command that runs a whole language model."""
    if find_spec("transformers") is None:
        _stop(f"{name} needs transformers, which is not installed: pip install transformers")
    command = import_module(f"tileweft.bench.{name}.command")
    parser = _Parser(prog=f"python -m tileweft.bench {name}", description=command.__doc__)
    command.add_arguments(parser)
    options = parser.parse_args(arguments)
    device = _choose_device(options.device)
    try:
        with torch.cuda.device(device if device.type == "cuda" else -1):
            is_right = command.run(options, device)
    except (OSError, ValueError) as error:
        _stop(report.first_line(error))
    if not is_right:
        raise SystemExit(1)


def main(arguments: Sequence[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    if arguments and arguments[0] in ("model", "train"):
        _run_model(arguments[0], arguments[1:])
        return
    options = _parse(arguments)
    try:
        suites = catalog.find(options.suites, options.which, options.logits, options.only)
    except SuiteError as error:
        _stop(str(error))
    _check_outputs(options)
    device = _choose_device(options.device)
    run = _Run(options, Setting(torch.bfloat16 if options.dtype == "bf16" else torch.float16, device, options.which))
    with contextlib.ExitStack() as stack:
        if suites[0].across_ranks:
            suites = [stack.enter_context(run.across_ranks(suites[0]))]
        if device.type == "cuda":
            stack.enter_context(torch.cuda.device(device))
            stack.enter_context(torch.cuda.stream(torch.cuda.Stream(device)))
        for suite in suites:
            run.run(suite)
    if len(suites) > 1:
        run.say(*run.summaries)
    if options.plot and run.results and not run.world_rank:
        _write(options.plot, report.as_chart(run.conditions, run.results, options.plot.suffix[1:].lower()))
    if run.has_failed:
        raise SystemExit(1)


if __name__ == "__main__":
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Names may hold what the terminal cannot show.
    main()
