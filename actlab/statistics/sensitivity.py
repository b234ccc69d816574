"""How much more a small change of the input moves the output than the input's own spread does.

This is the square of Philipp and Carbonell's nonlinearity coefficient. It is 1 for a linear map.
"""

import numpy as np

from actlab.records.measurement import Columns, Layout, Profile
from actlab.scaled import Scaled


@np.errstate(invalid="ignore")
def profile_of(columns: Columns, input_units: int, layout: Layout, through: Scaled | None = None) -> Profile:
    """From columns (networks, 1 + depth) that open with the input's own statistics.

    Each layer's sensitivity is to that layer's input, so layer 0 has the whole network's. `through` is the variance of
    the gradient that comes from the last layer, if `grad_var` holds others too.
    """
    if layout.has_noise:  # passes of identical inputs correlate only by chance
        measured = columns["signal_var"]
        has_signal = measured.values[:, :1] > 0
        columns = {**columns, "signal_var": Scaled(np.where(has_signal, measured.values, np.nan), measured.exponent)}
    signal, gradient = columns["signal_var"].log10(), (columns["grad_var"] if through is None else through).log10()
    response = signal + gradient + np.log10([input_units, *layout.units])
    logs = response[:, :-1] - response[:, -1:]
    sensitivity = Scaled.from_log10(np.where(logs == np.inf, np.nan, logs))
    layers = {name: column[:, 1:] for name, column in columns.items()}
    entering = {name: column[:, :1] for name, column in columns.items()}
    return Profile(layers | {"sensitivity": sensitivity}, entering, layout)
