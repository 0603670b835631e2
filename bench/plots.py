"""Bar charts of a benchmark's rows."""

from __future__ import annotations

from typing import Any

from bench.timing import Row

OURS = {"kvboost-triton": "#0072b2", "kvboost-triton-approximate": "#56b4e9"}
OTHERS = "#999999", "#e69f00", "#cc79a7", "#009e73", "#d55e00", "#f0e442"


def bars(rows: list[Row], group: str, series: str, measures: dict[str, str]) -> Any:
    """Plot a panel for each measure, on the scale that is given for it."""
    from matplotlib.figure import Figure

    groups, names = (list(dict.fromkeys(row[key] for row in rows)) for key in (group, series))
    members = {key: [row for row in rows if row[group] == key] for key in groups}
    width = 0.82 / max(map(len, members.values()))
    figure = Figure(figsize=(3 + 4 * len(measures), 1.8 + 0.15 * len(rows) + 0.12 * len(groups)), layout="constrained")
    panels = figure.subplots(1, len(measures), sharey=True, squeeze=False)[0]
    for panel, (measure, scale) in zip(panels, measures.items(), strict=True):
        for number, name in enumerate(names):
            series_rows = [row for row in rows if row[series] == name and row[measure] is not None]
            places = [
                groups.index(row[group]) + width * (members[row[group]].index(row) - (len(members[row[group]]) - 1) / 2)
                for row in series_rows
            ]
            colour = OURS.get(name, OTHERS[number % len(OTHERS)])
            drawn = panel.barh(places, [row[measure] for row in series_rows], width * 0.9, label=name, color=colour)
            panel.bar_label(
                drawn, fmt=lambda value: f"{value:,.0f}" if value >= 100 else f"{value:.3g}", fontsize=7, padding=2
            )
        panel.set(xlabel=measure + (" (log scale)" if scale == "log" else ""), xscale=scale)
        panel.margins(x=0.12, y=0.01)
        panel.spines[["top", "right"]].set_visible(False)
    panels[0].set_yticks(range(len(groups)), groups)
    panels[0].invert_yaxis()
    figure.legend(*panels[0].get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False)
    return figure
