"""A picture of a benchmark: time over the floor against tokens, with a panel for each layer."""

import io
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from octomoe._files import write_whole
from octomoe.bench.results import Results


def draw(results: Results) -> Figure:
    layers = list(dict.fromkeys((cell.shape, cell.asked_precision) for cell in results.cells))
    figure = Figure(figsize=(max(6, 2.4 * len(layers)), 3.3), layout="constrained")
    panels = figure.subplots(ncols=len(layers), sharey=True, squeeze=False)[0]
    labels = list(dict.fromkeys(peer.name for cell in results.cells for peer in cell.peers))
    lines = {}
    for panel, (shape, asked) in zip(panels, layers, strict=True):
        own = (
            cell for cell in results.cells if (cell.shape, cell.asked_precision) == (shape, asked)
        )
        cells = sorted(own, key=lambda cell: cell.tokens)
        ours = [(cell.tokens, cell.ours.us / cell.floor_us) for cell in cells]
        (lines["octomoe"],) = panel.plot(*zip(*ours, strict=True), "o-", zorder=3)
        for index, label in enumerate(labels, 1):
            points = [
                (cell.tokens, peer.us / cell.floor_us)
                for cell in cells
                for peer in cell.peers
                if peer.name == label
            ]
            if points:
                (lines[label],) = panel.plot(*zip(*points, strict=True), f".--C{index}")
        panel.axhline(1, color="black", linewidth=0.8)
        panel.set_title(shape.name + f", {asked}" * (asked != "auto"), parse_math=False)
        panel.set_xlabel("tokens")
        panel.set_xscale("log", base=4)
        panel.set_yscale("log", base=2)
        for axis in (panel.xaxis, panel.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
            axis.set_minor_locator(NullLocator())
        panel.grid(alpha=0.3)
    panels[0].set_ylabel("time / floor")
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(str(results.machine["device"]), parse_math=False)
    return figure


def save(results: Results, path: Path) -> None:
    image = io.BytesIO()
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        draw(results).savefig(image, format=path.suffix[1:], dpi=130)
    write_whole(path, image.getvalue())
