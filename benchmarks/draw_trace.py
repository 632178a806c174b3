"""Draws one rank of a file from `tileweft dist-gemm --trace`, with a row for each warp."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.patches import Patch

COLOURS = {
    "compute": "tab:blue",
    "store": "navy",
    "send": "tab:orange",
    "sum": "tab:green",
    "receive": "tab:purple",
    "wait": "gainsboro",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("picture", type=Path)
    parser.add_argument("--rank", type=int, default=0)
    options = parser.parse_args()
    warps = defaultdict(list)
    for event in json.loads(options.trace.read_text())["traceEvents"]:
        if event["ph"] == "X" and event["pid"] == options.rank + 1:
            warps[event["tid"]].append(event)
    # Warps are grouped by the first work that they do.
    rows = sorted(
        (list(COLOURS).index(min(work, key=lambda event: event["ts"])["name"]), warp)
        for warp, events in warps.items()
        if (work := [event for event in events if event["name"] != "wait"])
    )
    figure = Figure(figsize=(9, 4.5), layout="constrained")
    axes = figure.subplots()
    for row, (_, warp) in enumerate(rows):
        bars = [(event["ts"] / 1e3, event["dur"] / 1e3) for event in warps[warp]]
        axes.broken_barh(bars, (-row, 1), facecolors=[COLOURS[event["name"]] for event in warps[warp]])
    axes.set(xlabel="Milliseconds", ylabel=f"Warps of rank {options.rank}", yticks=[])
    axes.margins(0)
    legend = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    figure.legend(handles=legend, loc="outside upper center", ncols=len(legend), frameon=False)
    figure.savefig(options.picture, dpi=100)


if __name__ == "__main__":
    main()
