"""Draws bar charts as SVG."""

from html import escape

# For each series, each tool's figure.
Figures = dict[str, dict[str, float]]

LEFT, TOP, PANEL, LONGEST, BAR, GAP = 230, 44, 230, 180, 17, 14
OURS, THEIRS = "#1f6feb", "#9aa4ae"


def draw(panels: dict[str, Figures]) -> str:
    """The panels stand side by side under their titles, and have the same series and tools."""
    shapes, y = [], TOP
    for column, (title, figures) in enumerate(panels.items()):
        x, y = LEFT + column * PANEL, TOP
        scale = LONGEST / max(figure for bars in figures.values() for figure in bars.values())
        shapes.append(text(x, TOP - 14, title, 'font-weight="bold"'))
        for series, bars in figures.items():
            if column == 0:
                shapes.append(text(12, y + 12, series, 'font-weight="bold"'))
            for tool, figure in bars.items():
                colour = OURS if tool.startswith("sealstore") else THEIRS
                width = figure * scale
                place = f'x="{x}" y="{y}" width="{width:.1f}" height="{BAR - 3}"'
                shapes.append(f'<rect {place} fill="{colour}"/>')
                label = f"{figure:.0f}" if scale < 2 else f"{figure:.1f}"
                shapes.append(text(x + round(width) + 5, y + 12, label))
                if column == 0:
                    shapes.append(text(x - 8, y + 12, tool, 'text-anchor="end"'))
                y += BAR
            y += GAP
    size = f'width="{LEFT + len(panels) * PANEL}" height="{y}"'
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" {size}',
            '  font-family="sans-serif" font-size="13" fill="#1f2328">',
            f'<rect {size} fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def text(x: int, y: int, content: str, *attributes: str) -> str:
    opening = " ".join([f'text x="{x}" y="{y}"', *attributes])
    return f"<{opening}>{escape(content)}</text>"
