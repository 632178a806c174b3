"""Prints how much of their communication the GEMMs across ranks hide, with the ranks on one GPU."""

import argparse
import json
import subprocess
from typing import Any

STRATEGIES = {
    "all-gather-k": ("pull", "push"),
    "all-reduce": ("one-shot", "two-shot"),
    "all-scatter": ("fused", "specialized", "producer-consumer", "bulk-synchronous"),
}

# At 700 TFLOP/s and 60 GB/s, each of these takes about as long to compute as to communicate.
BALANCED = (
    ("all-gather-a", 2, (16384, 24576, 4096)),
    ("all-gather-b", 2, (24576, 16384, 4096)),
    ("all-gather-k", 2, (32768, 24576, 4096)),
    ("reduce-scatter-a", 2, (16384, 4096, 24576)),
    ("reduce-scatter-b", 2, (16384, 4096, 24576)),
    ("all-reduce", 2, (8192, 4096, 49152)),
    ("all-scatter", 2, (16384, 8192, 24576)),
    ("all-gather-a", 4, (16384, 49152, 2048)),
    ("all-gather-k", 4, (32768, 49152, 2048)),
    ("reduce-scatter-a", 4, (8192, 4096, 73728)),
    ("all-reduce", 4, (8192, 4096, 114688)),
    ("all-scatter", 4, (8192, 8192, 49152)),
)
LONG_K = tuple(
    (schedule, ranks, (8192, 4608, 36864)) for schedule in ("all-scatter", "all-reduce") for ranks in (2, 4, 8)
)


def run(command: str, **flags: object) -> dict[str, Any]:
    """The command verifies its result. If that is wrong or there is no GPU, it says why, and we exit too."""
    arguments = [command, "dist-gemm", "--json", "--device=cuda", *(f"--{name}={x}" for name, x in flags.items())]
    ended = subprocess.run(arguments, stdout=subprocess.PIPE, check=False)
    if ended.returncode != 0:
        raise SystemExit(ended.returncode)
    report: dict[str, Any] = json.loads(ended.stdout)
    return report


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("link", choices=("direct", "host"))
    parser.add_argument("--command", default="build/tileweft")
    parser.add_argument("--strategies", action="store_true", help="time each by name too")
    options = parser.parse_args()
    for schedule, ranks, (m, n, k) in BALANCED if options.link == "host" else LONG_K:
        flags = {"schedule": schedule, "ranks": ranks, "m": m, "n": n, "k": k, "link": options.link}
        report = run(options.command, **flags)
        times = {name: report[f"{name}_ms"] for name in ("compute", "communication", "unfused", "fused")}
        ratio = times["fused"] / max(times["compute"], times["communication"])
        for strategy in STRATEGIES.get(schedule, ("fused",)) if options.strategies else ():
            times[f"({strategy})"] = run(options.command, strategy=strategy, **flags)["time_ms"]
        listed = ", ".join(f"{name} {time:.2f}" for name, time in times.items())
        print(f"{schedule}, {ranks} ranks, {m} x {n} x {k}: {ratio:.2f}x; in ms, {listed}", flush=True)


if __name__ == "__main__":
    main()
