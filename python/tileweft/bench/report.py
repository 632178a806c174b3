"""A suite's results as a table, a CSV file and a chart."""

import csv
import io
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tileweft.bench.suite import Case

_PEAK_FLOPS = 800e12
_PEAK_BYTES = {"H100": 3150e9, "H200": 4700e9}

HEADING = f"{'name':<24}{'shape':<32}{'ours us':>10}{'rival us':>10}{'ratio':>8}{'of floor':>10}"


class WrongResultError(RuntimeError):
    """An output is outside its bound."""


@dataclass(frozen=True)
class Result:
    case: Case
    ours_us: float
    peer: str
    peer_us: float
    flops: int
    size: int
    """Bytes that must be read or written."""
    other_peers: tuple[tuple[str, float], ...] = ()
    """More rivals, with their microseconds."""

    @property
    def ratio(self) -> float:
        return self.peer_us / self.ours_us

    def floor_us(self, device_name: str) -> float | None:
        """The least time that the arithmetic and the bytes allow, on a device whose peaks we know."""
        peak = next((peak for name, peak in _PEAK_BYTES.items() if name in device_name), None)
        return None if peak is None else 1e6 * max(self.flops / _PEAK_FLOPS, self.size / peak)

    def line(self, device_name: str) -> str:
        floor = self.floor_us(device_name)
        share = "-" if floor is None else f"{floor / self.ours_us:.0%}"
        times = f"{self.ours_us:>10.1f}{self.peer_us:>10.1f}"
        others = "".join(f"   {name} {us:.1f} us, {us / self.ours_us:.3f}" for name, us in self.other_peers)
        return f"{self.case.name:<23} {self.case.shape:<32}{times}{self.ratio:>8.3f}{share:>10}{others}"


def summary(results: Sequence[Result]) -> str:
    lines = []
    for peer in dict.fromkeys(result.peer for result in results):
        own = [result for result in results if result.peer == peer]
        mean = statistics.geometric_mean(result.ratio for result in own)
        worst = min(own, key=lambda result: result.ratio)
        lines.append(f"against {peer}: geometric mean {mean:.3f}, worst {worst.ratio:.3f} ({worst.case.shape})")
    return "\n".join(lines)


def as_csv(suite: str, results: Sequence[Result]) -> bytes:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(["suite", "name", "shape", "ours_us", "peer", "peer_us"])
    writer.writerows(
        [suite, x.case.name, x.case.shape, f"{x.ours_us:.2f}", peer, f"{us:.2f}"]
        for x in results
        for peer, us in ((x.peer, x.peer_us), *x.other_peers)
    )
    return text.getvalue().encode()


def as_chart(title: str, results: Sequence[Result], kind: str) -> bytes:
    """A bar for each case, from parity to its ratio. `kind` is png, svg or pdf."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 1.4 + 0.2 * len(results)), layout="constrained")
    axes = figure.subplots()
    places = range(len(results))
    colors = ["tab:blue" if result.ratio >= 1 else "tab:orange" for result in results]
    bars = axes.barh(places, [result.ratio - 1 for result in results], left=1, color=colors)
    axes.bar_label(bars, [f"{result.ratio:.2f}" for result in results], padding=2, fontsize=8)
    axes.set_yticks(places, [f"{x.case.name}  {x.case.shape}" for x in results], fontsize=8, parse_math=False)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.use_sticky_edges = False
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.set_xlabel(f"speed relative to {results[0].peer}")
    figure.suptitle(f"{title}\n{summary(results)}", fontsize=10, parse_math=False)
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
