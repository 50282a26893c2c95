"""Each option against the plain layer and a PyTorch loop.

Only the slow reference can check an option, so the check and the loop run on a few steps. The loop costs the
same for every step, and its time is scaled to all of them.
"""

from typing import Any

from cuprnn.diagnostics.bench.contenders import own, torch_loop
from cuprnn.diagnostics.bench.harness import Entry, Method, checked_on, in_turn, measure, start
from cuprnn.diagnostics.bench.report import Case, Outcomes
from cuprnn.diagnostics.bench.shapes import shipped
from cuprnn.diagnostics.bench.suites.suite import Measured, Settings, Suite
from cuprnn.diagnostics.bench.table import View
from cuprnn.diagnostics.bench.workload import Workload

# What each option sets, and the cells that it is limited to.
OPTIONS: dict[str, tuple[dict[str, object], tuple[str, ...]]] = {
    "mask": ({"mask": True}, ()),
    "reset": ({"reset": True}, ()),
    "recurrent_dropout": ({"recurrent_dropout": 0.25}, ()),
    "zoneout": ({"zoneout": 0.125}, ()),
    "learned_state": ({"learned_state": True}, ()),
    "activation": ({"activation": "softsign"}, ()),
    "gate_activation": ({"gate_activation": "hard_sigmoid_6"}, ("lstm", "gru")),
    "peephole": ({"peephole": True}, ("lstm",)),
    "cell_clip": ({"cell_clip": 0.5}, ("lstm",)),
    "early_reset": ({"reset_after": False}, ("gru",)),
    "layer_norm": ({"layer_norm": True}, ()),
}
_CONTENDERS = {"cuprnn": own.kernels, "loop": torch_loop.loop}
_RANDOM = ("recurrent_dropout", "zoneout")  # their masks are drawn in training only
_LOOP_STEPS = 24
# A normalised LSTM magnifies rounding so quickly that after 24 steps no bfloat16 result can be judged.
_NORM_CHECK_STEPS = 3
_CAPTION = (
    "cuprnn has the option, and is timed in turn with the plain layer. "
    f"The loop runs at most {_LOOP_STEPS} steps, and its time is scaled to the shape's. Results are "
    f"checked on as many, or on {_NORM_CHECK_STEPS} with layer_norm, which magnifies rounding."
)


def _run(settings: Settings) -> Measured:
    for case in settings.cases("options"):
        plain = Workload.entries(case, settings.device, {"plain": own.kernels})
        for option in settings.some_options or OPTIONS:
            variant, cells = OPTIONS[option]
            if (not cells or case.shape.cell in cells) and (case.mode == "train" or option not in _RANDOM):
                yield case._replace(option=option), _measured(case, variant, plain, settings)


def _measured(case: Case, variant: dict[str, Any], plain: dict[str, Entry], settings: Settings) -> Outcomes:
    device, steps, method = settings.device, case.shape.steps, Method(settings.seconds)

    def entries(most_steps: int, checked: int | None) -> dict[str, Entry]:
        shorter = case._replace(shape=case.shape._replace(steps=min(steps, most_steps)))
        return Workload.entries(shorter, device, _CONTENDERS, checked=checked, **variant)

    short = entries(_NORM_CHECK_STEPS if "layer_norm" in variant else _LOOP_STEPS, None)
    ours = checked_on(short["cuprnn"], entries(steps, 0)["cuprnn"])
    loop = checked_on(short["loop"], entries(_LOOP_STEPS, 0)["loop"])
    few = measure({"loop": loop}, device, method._replace(to_beat=0))["loop"]
    scaled = few._replace(seconds=few.seconds and few.seconds * max(steps / _LOOP_STEPS, 1), peak_bytes=None)
    return in_turn(start(plain | {"cuprnn": ours}, device), method) | {"loop": scaled}


_FIGURES = {"cost ×": ("plain", "cuprnn"), "speed-up ×": ("cuprnn", "loop")}
_SHAPES = [shipped()[name] for name in ("rl-policy", "hydrology", "speaker", "bonito")]
SUITE = Suite(_run, [View("options", "Options, {setting}", _FIGURES, _CAPTION, option="option")], _SHAPES)
