"""Draws the suite's results as an SVG: a panel for each group, and a bar for each problem's speed-up."""

import argparse
import csv
import statistics
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from pathlib import Path

Row = Mapping[str, str]

PEER_NAMES = {"cudnn": "cuDNN", "sdpa": "PyTorch SDPA"} | {f"fa{n}": f"FlashAttention-{n}" for n in (2, 3, 4)}
MARGIN, TOP, LINE = 16, 62, 17
LABEL_WIDTH, BAR_WIDTH, PANEL_WIDTH = 128, 250, 430
COLUMNS = 2
AHEAD, BEHIND, INK, FAINT = "#2a6fb0", "#c9772b", "#1f2328", "#59636e"


def _text(x: float, y: float, text: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y:.0f}" {style}>{escape(text)}</text>'


def _panel(rows: Sequence[Row], x: float, y: float, unit: float) -> Iterator[str]:
    """One group, below its heading at (x, y); `unit` is the length of a bar at 1x."""
    mean = statistics.geometric_mean(float(row["speedup"]) for row in rows)
    yield _text(x, y, f"{rows[0]['group']}: {mean:.2f}x", 'font-size="13" font-weight="bold"')
    left = x + LABEL_WIDTH
    for index, row in enumerate(rows, start=1):
        speedup, baseline = float(row["speedup"]), y + index * LINE
        yield _text(left - 6, baseline, row["name"], 'text-anchor="end"')
        yield (
            f'<rect x="{left}" y="{baseline - 10}" width="{speedup * unit:.1f}" height="12" '
            f'fill="{AHEAD if speedup >= 1 else BEHIND}"/>'
        )
        mark = "" if row["rival_source"] == "live" else "*"
        yield _text(left + max(speedup, 1) * unit + 5, baseline, f"{speedup:.2f}{mark}")
    yield f'<path d="M{left + unit:.1f} {y + 4}v{len(rows) * LINE + 2}" stroke="{INK}"/>'


def draw(rows: Sequence[Row]) -> str:
    rows = [row for row in rows if row.get("speedup")]
    if not rows:
        raise ValueError("no result has a peer to compare with")
    unit = BAR_WIDTH / max(1, *(float(row["speedup"]) for row in rows))
    peers = ", ".join(name for peer, name in PEER_NAMES.items() if any(row.get(f"{peer}_us") for row in rows))
    note = f"{rows[0]['card']} {rows[0]['mode']}".strip() + f". The line is the fastest of {peers}."
    if any(row["rival_source"] != "live" for row in rows):
        note += " * Against a recorded time."
    parts = [
        _text(MARGIN, 24, "Fovea's speed-up over the fastest peer", 'font-size="15" font-weight="bold"'),
        _text(MARGIN, 41, note, f'fill="{FAINT}"'),
    ]

    bottoms = [TOP + 6] * COLUMNS
    for group in dict.fromkeys(row["group"] for row in rows):
        members = [row for row in rows if row["group"] == group]
        column = bottoms.index(min(bottoms))
        parts += _panel(members, MARGIN + column * PANEL_WIDTH, bottoms[column], unit)
        bottoms[column] += (len(members) + 2) * LINE

    width, height = COLUMNS * PANEL_WIDTH + 2 * MARGIN, max(bottoms) - LINE
    opening = (
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        f'viewBox="0 0 {width} {height}" font-family="sans-serif" font-size="11" fill="{INK}">'
    )
    return "\n".join([opening, '<rect width="100%" height="100%" fill="white"/>', *parts, "</svg>", ""])


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a results.csv from bench.suite")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    args = parser.parse_args(argv)
    args.chart.write_text(draw(list(csv.DictReader(args.results.read_text().splitlines()))))


if __name__ == "__main__":
    main()
