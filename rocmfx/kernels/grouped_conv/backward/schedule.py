"""Sharing out the patches of the weight's gradient among slots."""

from typing import NamedTuple

from rocmfx.kernels.grouped_conv.layer import Layer
from rocmfx.kernels.grouped_conv.tiles import Shape, ceil

_STEPS_TO_START = 2  # what beginning a patch costs, in steps down it
_FEWEST_ROWS = 4  # a slot with less to do spends more on storing its sums than on making them
_TRIES = 4


class Schedule(NamedTuple):
    first: int  # the steps before it would read only padding
    steps: int
    rows: int  # the steps of one patch
    slots: int
    repeats: int  # the turns of a slot, with new patches each time


def schedule(
    layer: Layer, height: int, shape: Shape, taps: int, columns: int, together: int, room: int
) -> Schedule:
    """The shortest that has at most `room` slots, each walking `together` patches at a time.

    `height` is the input's, `shape` the result's, and `taps` the height of a part of the filter.
    """
    first, steps = _steps(layer, height, shape[2], taps)
    across = shape[0] * layer.dilation_h * ceil(shape[3], columns * layer.dilation_w)
    across *= layer.dilation_w
    if across == 0:
        return Schedule(first, steps, 1, 0, 0)

    def within(turns: int) -> Schedule:
        strips = min(turns * room * together // across, ceil(steps, _FEWEST_ROWS))
        rows = ceil(steps, strips)
        batches = ceil(across * ceil(steps, rows), together)
        repeats = ceil(batches, room)
        return Schedule(first, steps, rows, ceil(batches, repeats), repeats)

    fewest = ceil(across, room * together)
    candidates = map(within, range(fewest, fewest + _TRIES))
    return min(candidates, key=lambda each: each.repeats * (each.rows + _STEPS_TO_START))


def _steps(layer: Layer, height: int, out_height: int, taps: int) -> tuple[int, int]:
    """The first step, and how many there are. With them come all the rows of `upstream`."""
    stride, dilation = layer.stride_h, layer.dilation_h
    rows, lag = ceil(out_height, dilation), (taps - 1) // stride
    if taps < layer.taps_h:  # each part meets the padding at steps of its own
        return 0, rows + lag
    first = min(max(layer.pad_h - (dilation - 1) * (stride - 1), 0) // (stride * dilation), lag)
    last = min(max(ceil(height + layer.pad_h, stride * dilation), rows), rows + lag)
    return first, max(last - first, 1)
