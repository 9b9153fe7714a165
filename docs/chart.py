"""Draws speed.svg from the tables of performance.md: `make chart`."""

import re
from pathlib import Path

COLOURS = {"H100": "#1f6fb2", "H200": "#e08a1e"}
LEFT, TOP, PER_UNIT, BAR, ROW = 170, 56, 140, 12, 32


def read_ratios(page: str) -> dict[str, dict[str, float]]:
    """By model and workload, then by card."""
    ratios: dict[str, dict[str, float]] = {}
    for card in COLOURS:
        section = page.partition(f"## {card}\n")[2].partition("\n## ")[0]
        for model, workload, ratio in re.findall(r"^\| (\S+) \| ([^,|]+),.*\| ([\d.]+)x \|$", section, re.MULTILINE):
            ratios.setdefault(f"{model} {workload}", {})[card] = float(ratio)
    return ratios


def draw(ratios: dict[str, dict[str, float]]) -> str:
    width = LEFT + PER_UNIT * max(max(cards.values()) for cards in ratios.values()) + 50
    bottom, par = TOP + ROW * len(ratios), LEFT + PER_UNIT
    shapes = ['<rect width="100%" height="100%" fill="white"/>']
    shapes.append(f'<text x="{LEFT}" y="20" font-size="14" font-weight="bold">Speed of Cypris against vLLM</text>')
    for index, (card, colour) in enumerate(COLOURS.items()):
        shapes.append(f'<rect x="{LEFT + 70 * index}" y="31" width="{BAR}" height="{BAR}" fill="{colour}"/>')
        shapes.append(f'<text x="{LEFT + 70 * index + 17}" y="41">{card}</text>')
    for row, (label, cards) in enumerate(ratios.items()):
        shapes.append(f'<text x="{LEFT - 8}" y="{TOP + ROW * row + BAR + 4}" text-anchor="end">{label}</text>')
        for index, (card, ratio) in enumerate(cards.items()):
            y, length = TOP + ROW * row + BAR * index, round(PER_UNIT * ratio)
            shapes.append(f'<rect x="{LEFT}" y="{y}" width="{length}" height="{BAR - 1}" fill="{COLOURS[card]}"/>')
            shapes.append(f'<text x="{LEFT + length + 4}" y="{y + BAR - 2}" font-size="11">{ratio:.2f}x</text>')
    shapes.append(f'<path d="M{par} {TOP - 4}V{bottom}" stroke="black" stroke-dasharray="4 3"/>')
    shapes.append(f'<text x="{par}" y="{bottom + 14}" text-anchor="middle">vLLM</text>')
    frame = f'width="{width:.0f}" height="{bottom + 24}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])


if __name__ == "__main__":
    docs = Path(__file__).parent
    (docs / "speed.svg").write_text(draw(read_ratios((docs / "performance.md").read_text())))
