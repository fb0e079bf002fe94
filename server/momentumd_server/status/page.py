"""Draws the status page. Every piece of text is escaped here, as it goes in."""

from html import escape

from momentumd_server.status.cells import Cell, Section
from momentumd_server.status.report import Report
from momentumd_server.status.sections import headline, sections


def render_page(task: str, report: Report, names_hidden: bool, may_sign_in: bool) -> str:
    summary = headline(report)
    notice = ""
    if names_hidden:
        link = ' <a href="names">Show them</a> with a token, or run' if may_sign_in else " To see them, run"
        notice = (
            '<p class="note" id="hidden">The names of objects and trainers are hidden from you here.'
            f"{link} <code>momentumd status --watch</code>.</p>"
        )
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>momentumd: {escape(summary.text)}</title>
<link rel="icon" href="data:,">
<link rel="stylesheet" href="status.css">
<script src="status.js" defer></script>
</head>
<body>
<p id="stale" role="alert" hidden></p>
<main>
<header>
<h1>momentumd</h1>
<strong class="{summary.tone}">{escape(summary.text)}</strong>
<span class="note">as seen by {escape(task)}</span>
</header>
{notice}
{"".join(map(_section, sections(report)))}
</main>
</body>
</html>
"""


def _section(section: Section) -> str:
    headings = "".join(f'<th scope="col">{escape(heading)}</th>' for heading in section.headings)
    rows = "".join(f"<tr>{''.join(map(_cell, row))}</tr>\n" for row in section.rows)
    table = f"<table><thead><tr>{headings}</tr></thead><tbody>\n{rows}</tbody></table>" if rows else ""
    note = f'<p class="note">{escape(section.note)}</p>' if section.note else ""
    title = escape(section.title)
    return f'<section id="{title.lower()}"><h2>{title}</h2>{table}{note}</section>\n'


def _cell(cell: Cell) -> str:
    bar = "" if cell.fraction is None else f'<progress value="{cell.fraction:.4f}" max="1"></progress>'
    return f'<td class="{cell.tone}">{bar}{_plot(cell.series)}{escape(cell.text)}</td>'


def _plot(series: tuple[float, ...]) -> str:
    if not series:
        return ""
    heights = series * 2 if len(series) == 1 else series
    points = " ".join(f"{100 * at / (len(heights) - 1):.1f},{100 * (1 - each):.1f}" for at, each in enumerate(heights))
    return (
        '<svg viewBox="0 -5 100 105" preserveAspectRatio="none" role="img" aria-label="the latest norms, from zero">'
        f'<polygon points="0,100 {points} 100,100"/><polyline points="{points}"/></svg>'
    )
