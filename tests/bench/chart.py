"""A bar chart in SVG, with one panel for each state of the page cache."""

from pathlib import Path

LABELS, PANEL, FIGURE, ROW, TOP = 250, 270, 50, 24, 60


def colour(name: str) -> str:
    return "#1f6feb" if "loader" in name else "#24292f" if name == "limit" else "#afb8c1"


def write_chart(path: Path, title: str, panels: dict[str, dict[str, float]]) -> None:
    names = list(next(iter(panels.values())))
    longest = max(seconds for panel in panels.values() for seconds in panel.values())
    width, height = LABELS + len(panels) * (PANEL + FIGURE), TOP + len(names) * ROW + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="10" y="22" font-weight="bold">{title} (median; shorter is better)</text>',
    ]
    for row, name in enumerate(names):
        y = TOP + row * ROW + 13
        parts.append(f'<text x="{LABELS - 8}" y="{y}" text-anchor="end">{name}</text>')
    for column, (state, panel) in enumerate(panels.items()):
        x = LABELS + column * (PANEL + FIGURE)
        parts.append(f'<text x="{x}" y="{TOP - 10}" font-weight="bold">{state}</text>')
        for row, name in enumerate(names):
            if name not in panel:
                continue
            y, length = TOP + row * ROW, round(PANEL * panel[name] / longest)
            parts.append(
                f'<rect x="{x}" y="{y}" width="{length}" height="17" fill="{colour(name)}"/>'
            )
            parts.append(f'<text x="{x + length + 5}" y="{y + 13}">{panel[name]:.2f}</text>')
    path.write_text("\n".join([*parts, "</svg>\n"]))
