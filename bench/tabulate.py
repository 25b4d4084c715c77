"""Turns the benchmarks' JSON into the table and the chart of docs/performance.md.

usage: ./dev bench --json | python3 bench/tabulate.py CHART.svg
"""

import json
import math
import sys
from html import escape
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def figure(value: float | None, unit: str = "") -> str:
    """Three digits, or all of the whole ones."""
    if not value:
        return ""
    return f"{value:,.{max(0, 2 - math.floor(math.log10(value)))}f}{unit}"


def table(rows: list[Row]) -> str:
    lines = [
        "| Row | spool ms | Peer ms | Ratio | Target | Step MB | Share of peak |",
        "|---|--:|--:|--:|---|--:|---|",
    ]
    for row in rows:
        target = f"{row['target']:g}x" if "target" in row else ""
        if "cost" in row:
            limit = f" of {row['cost_limit']:g}" if "cost_limit" in row else ""
            target = f"{row['cost']:.1f}{limit} {row['cost_unit']}"
        shares = {"copy": row.get("bandwidth_share"), "matmul": row.get("arithmetic_share")}
        cells = [
            f"`{row['name']}`",
            figure(1000 * row["spool"]["seconds"]),
            figure(row["peer"] and 1000 * row["peer"]["seconds"]),
            figure(row.get("ratio"), "x"),
            target + (", **missed**" if row.get("met") is False else ""),
            figure(row.get("step_bytes", 0) / 1e6),
            "".join(f"{share:.0%} of `{peak}`" for peak, share in shares.items() if share),
        ]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def chart(rows: list[Row]) -> str:
    """A bar from 1x to each ratio, on a scale of powers of two, and a tick at each target."""
    pitch, octave, one = 20, 80, 270
    bottom = 30 + pitch * len(rows)
    octaves = math.ceil(math.log2(max(2, *(row["ratio"] for row in rows))))
    width = one + octave * octaves + 50
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{bottom + 24}"'
        ' font-family="sans-serif" font-size="12">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="18">Speed as a multiple of the peer\'s. A tick marks the target.</text>',
    ]
    for power in range(-1, octaves + 1):
        x = one + octave * power
        parts.append(f'<path d="M{x} 28V{bottom}" stroke="#ccc"/>')
        parts.append(f'<text x="{x}" y="{bottom + 16}" text-anchor="middle">{2**power}x</text>')
    for index, row in enumerate(rows):
        y = 40 + pitch * index
        end = one + round(octave * math.log2(row["ratio"]))
        colour = "#d9822b" if row.get("met") is False or row["ratio"] < 1 else "#2b6cb0"
        parts.append(f'<text x="10" y="{y + 4}">{escape(row["name"])}</text>')
        parts.append(f'<path d="M{one} {y}H{end}" stroke="{colour}" stroke-width="12"/>')
        if "target" in row:
            tick = one + round(octave * math.log2(row["target"]))
            parts.append(f'<path d="M{tick} {y - 9}v18" stroke="black" stroke-width="2"/>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    report = json.load(sys.stdin)
    if failed := [row["name"] for row in report["rows"] if "error" in row]:
        sys.exit(f"these rows failed: {', '.join(failed)}")
    if not report["peer"]:
        sys.exit("the run had no peer, so there are no ratios to draw")
    print(f"{report['hardware']}, {report['threads']} threads, beside {report['peer']}\n")
    print(table(report["rows"]))
    Path(sys.argv[1]).write_text(chart([row for row in report["rows"] if "ratio" in row]))
