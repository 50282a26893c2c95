"""A report as a picture: each shape's speed-up, losses included."""

import importlib.util
from pathlib import Path

import numpy as np

from cuprnn._errors import Error, Unsupported
from cuprnn._writing import replacing
from cuprnn.diagnostics.bench.report import Report
from cuprnn.diagnostics.bench.suites.layers import CUDNN_PEERS
from cuprnn.diagnostics.bench.table import rows_of

_TITLES = {"train": "Training", "infer": "Inference"}


def format_for(path: Path) -> str:
    """The kind of picture that the name asks for, if it can be drawn here."""
    if importlib.util.find_spec("matplotlib") is None:
        raise Unsupported("a plot needs matplotlib: run `pip install matplotlib`")
    from matplotlib.backend_bases import FigureCanvasBase

    format = path.suffix[1:].lower() or "png"
    if format not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path}: a plot cannot be {path.suffix}; end the name in .png, .svg or .pdf")
    return format


def save(report: Report, path: Path, overwrite: bool) -> None:
    """One panel for each mode, and one colour for each precision. The file's suffix gives its format."""
    format = format_for(path)
    from matplotlib.figure import Figure

    timed = rows_of(report, "shapes") + rows_of(report, "extremes")
    with_cudnn = any(row.seconds(*CUDNN_PEERS) for row in timed)
    peers, peer_name = (CUDNN_PEERS, "cuDNN at its best") if with_cudnn else (("torch.nn",), "torch.nn")
    panels: dict[str, dict[str, dict[str, float]]] = {}
    for row in timed:
        if gain := row.speed_up("auto", *peers):
            case = row.case
            label = case.precision + ("" if case.factor == 1 else f", steps × {case.factor:g}")
            panels.setdefault(case.mode, {}).setdefault(label, {})[case.shape.name] = gain
    if not panels:
        raise Error("there is nothing to plot: it takes times of auto, and of cuDNN or torch.nn")

    labels = list(dict.fromkeys(label for series in panels.values() for label in series))
    names = list(
        dict.fromkeys(name for series in panels.values() for gains in series.values() for name in gains)
    )
    figure = Figure(
        figsize=(1.5 + 4.5 * len(panels), 1.8 + 0.12 * len(names) * (len(labels) + 1)), layout="constrained"
    )
    all_axes = figure.subplots(1, len(panels), sharex=True, sharey=True, squeeze=False)[0]
    height, legend = 0.8 / len(labels), {}
    for axes, (mode, series) in zip(all_axes, panels.items(), strict=True):
        for label, gains in series.items():
            place = labels.index(label)
            rows = np.array([names.index(name) for name in gains]) - 0.4 + height * (place + 0.5)
            widths = np.array(list(gains.values())) - 1
            legend[label] = axes.barh(rows, widths, height, left=1, color=f"C{place}")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}×")
        axes.axvline(1, color="black", linewidth=0.8)
        axes.grid(axis="x", alpha=0.3)
        axes.set(title=_TITLES[mode], xlabel=f"speed-up over {peer_name}")
    all_axes[0].set_yticks(range(len(names)), names)
    all_axes[0].invert_yaxis()
    left, right = all_axes[0].get_xlim()
    all_axes[0].set_xlim(min(left, 0.5), max(right, 2))
    figure.legend(list(legend.values()), list(legend), loc="outside lower center", ncols=min(len(legend), 4))
    figure.suptitle(f"cuprnn on {report.machine.get('device', 'an unnamed device')}")
    with replacing(path, overwrite) as draft:
        figure.savefig(draft, format=format, dpi=130)
