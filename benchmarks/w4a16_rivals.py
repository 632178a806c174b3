"""Compares a run of the 4-bit suite with the recorded microseconds of Marlin, Machete and tinygemm on the same card.

python -m tileweft.bench w4a16 --csv run.csv && python benchmarks/w4a16_rivals.py h100 run.csv
"""

import argparse
import csv
import statistics
from collections import defaultdict
from pathlib import Path

RIVALS = ("marlin", "machete", "tinygemm")


def read(path: Path) -> list[dict[str, str]]:
    return list(csv.DictReader(path.read_text().splitlines()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("card", choices=("h100", "h200"))
    parser.add_argument("run", type=Path)
    parser.add_argument("--rival", choices=RIVALS, help="this one alone, instead of the best")
    options = parser.parse_args()
    recorded = {row["shape"]: row for row in read(Path(__file__).with_suffix(".csv")) if row["card"] == options.card}
    ratios: dict[int, list[tuple[float, str]]] = defaultdict(list)
    rivals = [options.rival] if options.rival else RIVALS
    controls = []
    for row in read(options.run):
        shape = row["shape"]
        if row["peer"] == "cublas-16bit" and shape in recorded:
            best = min(float(recorded[shape][rival] or "inf") for rival in rivals)
            ratios[int(shape.split("x")[0])].append((best / float(row["ours_us"]), shape))
            controls.append(float(recorded[shape]["cublas-16bit"]) / float(row["peer_us"]))
    for tokens, cases in sorted(ratios.items()):
        mean = statistics.geometric_mean(ratio for ratio, _ in cases)
        print(
            f"m = {tokens}: {len(cases)} cases, geometric mean {mean:.3f}, worst {min(cases)[0]:.3f} ({min(cases)[1]})"
        )
    print(f"all: geometric mean {statistics.geometric_mean(ratio for x in ratios.values() for ratio, _ in x):.3f}")
    print(f"as a control, cuBLAS ran at {statistics.geometric_mean(controls):.3f} of its recorded speed")


if __name__ == "__main__":
    main()
