"""A suite's results as a table, a CSV file and a chart."""

import csv
import io
import os
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tileweft.bench.suite import Case

_PEAK_FLOPS = 800e12
_PEAK_BYTES = {"H100": 3150e9, "H200": 4700e9}

HEADING = f"{'name':<32}{'shape':<32}{'ours us':>10}{'rival us':>10}{'ratio':>8}{'of floor':>10}  rival"


def bandwidth(device_name: str) -> float | None:
    """The bytes a second that a floor assumes, on a device whose peak we know."""
    return next((peak for name, peak in _PEAK_BYTES.items() if name in device_name), None)


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]


@dataclass(frozen=True)
class Peer:
    """A rival or a baseline, in its fastest mode."""

    name: str
    us: float
    mode: str = ""
    is_baseline: bool = False

    @property
    def label(self) -> str:
        return f"{self.name}/{self.mode}" if self.mode else self.name


@dataclass(frozen=True)
class Result:
    case: Case
    ours_us: float
    peers: tuple[Peer, ...]
    flops: int
    size: int
    """Bytes that must be read or written."""
    part: str = ""
    failures: Mapping[str, str] = field(default_factory=dict)
    """Why each rival or mode that is left out failed."""

    @property
    def best(self) -> Peer:
        """The fastest rival, or the first baseline if there is no rival."""
        return min((peer for peer in self.peers if not peer.is_baseline), key=lambda x: x.us, default=self.peers[0])

    @property
    def ratio(self) -> float:
        return self.best.us / self.ours_us

    def floor_us(self, device_name: str) -> float | None:
        """The least time that the arithmetic and the bytes allow, on a device whose peaks we know."""
        peak = bandwidth(device_name)
        return None if peak is None else 1e6 * max(self.flops / _PEAK_FLOPS, self.size / peak)

    def line(self, device_name: str) -> str:
        floor = self.floor_us(device_name)
        share = "-" if floor is None else f"{floor / self.ours_us:.0%}"
        times = f"{self.ours_us:>10.1f}{self.best.us:>10.1f}{self.ratio:>8.3f}{share:>10}"
        others = [f"{x.label} {x.us:.1f} us, {x.us / self.ours_us:.3f}" for x in self.peers if x is not self.best]
        ran = {peer.name for peer in self.peers}
        others += [f"{name} failed" for name in sorted({name.partition("/")[0] for name in self.failures} - ran)]
        return f"{self.case.name:<31} {self.case.shape:<32}{times}  {'; '.join([self.best.label, *others])}"


def _mean_and_worst(against: str, ratios: Sequence[tuple[float, Case]]) -> str:
    mean = statistics.geometric_mean(ratio for ratio, _ in ratios)
    worst, case = min(ratios, key=lambda pair: pair[0])
    count = "1 case" if len(ratios) == 1 else f"{len(ratios)} cases"
    return f"against {against}: geometric mean {mean:.3f}, worst {worst:.3f} ({case.label}), {count}"


def _means(results: Sequence[Result]) -> list[str]:
    ratios: dict[str, list[tuple[float, Case]]] = {}
    for result in results:
        for peer in result.peers:
            ratios.setdefault(peer.name, []).append((peer.us / result.ours_us, result.case))
    lines = [_mean_and_worst(name, each) for name, each in ratios.items()]
    if len({peer.name for result in results for peer in result.peers if not peer.is_baseline}) > 1:
        best = [(result.ratio, result.case) for result in results if not result.best.is_baseline]
        lines.insert(0, _mean_and_worst("the best rival", best))
    return lines


def summary(results: Sequence[Result]) -> list[str]:
    """The mean and the worst case against each peer, for the whole suite and for each of its parts."""
    lines = _means(results)
    parts = dict.fromkeys(result.part for result in results)
    for part in parts if len(parts) > 1 else ():
        lines += [f"{part}, {line}" for line in _means([result for result in results if result.part == part])]
    failures = Counter(failure for result in results for failure in result.failures.items())
    return lines + [f"{name} failed in {count} of the cases: {why}" for (name, why), count in failures.items()]


def as_csv(suites: Mapping[str, Sequence[Result]]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["suite", "name", "shape", "ours_us", "peer", "peer_us"])
    writer.writerows(
        [suite, result.case.name, result.case.shape, f"{result.ours_us:.2f}", peer.name, f"{peer.us:.2f}"]
        for suite, results in suites.items()
        for result in results
        for peer in result.peers
    )
    return text.getvalue().encode()


def as_chart(title: str, suites: Mapping[str, Sequence[Result]], kind: str) -> bytes:
    """A panel for each suite, with a bar for each case from parity to its ratio. `kind` is png, svg or pdf."""
    from matplotlib.figure import Figure

    heights = [1.2 + 0.2 * len(results) for results in suites.values()]
    figure = Figure(figsize=(8, 0.3 + sum(heights)), layout="constrained")
    grid = figure.add_gridspec(len(suites), height_ratios=heights)
    for row, (suite, results) in enumerate(suites.items()):
        axes = figure.add_subplot(grid[row])
        places = range(len(results))
        colors = ["tab:blue" if result.ratio >= 1 else "tab:orange" for result in results]
        bars = axes.barh(places, [result.ratio - 1 for result in results], left=1, color=colors)
        axes.bar_label(bars, [f"{result.ratio:.2f}" for result in results], padding=2, fontsize=8)
        axes.set_yticks(places, [result.case.label for result in results], fontsize=8, parse_math=False)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.use_sticky_edges = False
        axes.margins(x=0.1, y=0.01)
        axes.invert_yaxis()
        axes.set_xlabel(f"speed relative to {' or '.join(dict.fromkeys(result.best.name for result in results))}")
        axes.set_title(f"{suite}\n{_means(results)[0]}", fontsize=8, loc="right", parse_math=False)
    figure.suptitle(title, fontsize=10, parse_math=False)
    image = io.BytesIO()
    figure.savefig(image, format=kind)
    return image.getvalue()


def write_whole(path: Path, data: bytes) -> None:
    """The file appears whole or not at all."""
    target = path.resolve()
    draft = target.with_name(f".tileweft-{os.getpid()}.partial")
    try:
        draft.write_bytes(data)
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
