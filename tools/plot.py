"""Draw the loss and the validation curves of one run or of several, each score with its baselines dashed.

python tools/plot.py out/vla                          # writes out/vla/curves.png
python tools/plot.py out/a out/b --output a_and_b.png
"""

import argparse
import json
import math
import sys
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING or __package__ != "nanorecipes.tools":
    sys.path.insert(1, str(Path(__file__).resolve().parents[1]))
    import common
else:  # installed by pip
    from .. import common

Curves = dict[str, list[tuple[int, float]]]  # metric: (step, value)
DASHES = ["--", ":", "-.", (0, (1, 4)), (0, (6, 1, 1, 1, 1, 1))]


def read_curves(run: Path) -> Curves:
    path = run if run.is_file() else run / "metrics.jsonl"
    common.check(path.is_file(), f"{run} has no metrics.jsonl; name a run's folder, such as out/vla")
    curves: Curves = defaultdict(list)
    with common.reading(path):
        for line in path.read_text(encoding="utf-8-sig").splitlines(keepends=True):
            if line.strip() and line.endswith(("\n", "}")):  # a live run may be halfway through its last row
                row = json.loads(line)
                for key in row:
                    if key == "train/loss" or (key.startswith("val/") and not key.endswith("/samples")):
                        curves[key].append((row["step"], row[key]))
    common.check(curves, f"{path} has no loss or score yet; let the run take a step")
    return curves


def panel_of(key: str, keys: list[str]) -> str:
    """A baseline is named after its score, as val/wer_constant is after val/wer, and is drawn with that."""
    key = key.replace("progress_wrong_instruction", "progress_final")
    return min((score for score in keys if f"{key}_".startswith(f"{score}_")), key=len, default=key)


def draw(runs: dict[str, Curves]) -> Any:
    keys = sorted({key for curves in runs.values() for key in curves})
    panels = list(dict.fromkeys(panel_of(key, keys) for key in keys))
    columns = min(len(panels), 3)
    rows = math.ceil(len(panels) / columns)
    figure = common.need("matplotlib.figure", "plot").Figure(figsize=(4.5 * columns, 3.2 * rows), layout="constrained")
    named: set[str] = set()  # a baseline stands once in the legend
    for place, panel in enumerate(panels, 1):
        axes = figure.add_subplot(rows, columns, place, title=panel, xlabel="step")
        baselines = [key for key in keys if key != panel == panel_of(key, keys)]
        for number, (name, curves) in enumerate(runs.items()):
            if panel in curves:
                marker = "o" if len(curves[panel]) < 30 else ""
                axes.plot(*zip(*curves[panel], strict=True), color=f"C{number}", marker=marker, label=name)
            for i, key in enumerate(baselines):
                if key in curves:
                    label = key.split("/")[-1] if key not in named else None
                    named.add(key)
                    style = {"color": f"C{number}", "linestyle": DASHES[i % len(DASHES)], "linewidth": 1}
                    axes.plot(*zip(*curves[key], strict=True), **style, label=label)
        low, high = axes.dataLim.intervaly
        if 0 < 30 * low < high:
            axes.set_yscale("log")
        for text in axes.legend(fontsize=8).get_texts():
            text.set_parse_math(False)  # a folder's name may have a $ in it
    return figure


def main(arguments: list[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="a run's folder")
    parser.add_argument("--output", type=Path, help="a .png, .svg or .pdf; by default in the first run's folder")
    options = parser.parse_args(arguments)
    folder = options.runs[0].parent if options.runs[0].is_file() else options.runs[0]
    output = options.output or folder / ("curves.png" if len(options.runs) == 1 else "comparison.png")
    try:
        common.check(output.suffix.lower() in (".png", ".svg", ".pdf"), f"{output} must end in .png, .svg or .pdf")
        figure = draw({str(run): read_curves(run) for run in options.runs})
        output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(output)
    except (common.UserError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    print(f"wrote {output}")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
