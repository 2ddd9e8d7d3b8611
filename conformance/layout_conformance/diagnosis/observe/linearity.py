"""Whether what was read back of a kernel is a matrix that it really multiplies by."""

import numpy as np

from contract_fixtures.stream import Stream
from contract_fixtures.suite.activations import NEARLY_ONE
from contract_fixtures.suite.calls import matrix_call

from .margins import HARDLY_ANY, WELL
from .observation import Observation


def is_the_matrix(read: Observation) -> bool:
    """Whether a kernel's read-back also predicts its result for a full x.

    A one-hot row leaves most blocks of x at zero. A kernel that mixes up their scales then seems to lose weights.
    """
    if read.batch is None:
        return True
    signs = Stream("flat").choice(np.array([-1, 1], np.float32), read.batch * len(read.columns))
    x = np.zeros((read.batch, read.weight.shape[1]), np.float32)
    x[:, read.columns] = signs.reshape(read.batch, -1) * NEARLY_ONE / 16
    flat = read.bench.trial(matrix_call(read.weight, "levels", x, (read.batch,)))
    x = flat.call.arrays["x"]
    predicted = x[:, read.columns] @ read.found.T
    finite = np.isfinite(predicted)
    if (finite != np.isfinite(flat.found)).mean() > HARDLY_ANY:
        return False
    missed = np.abs(flat.found - predicted)
    error = np.abs(predicted - flat.answer.expected)
    slack = flat.answer.allowed + read.rounding * np.abs(x[:, read.columns]) @ np.abs(read.found).T
    # Results near zero are near any prediction that is, whatever made them so.
    size = np.minimum(error.max(axis=0), np.abs(predicted).max(axis=0))
    return bool((missed <= slack + WELL * size)[finite & np.isfinite(flat.found)].all())


def ignores_size_of_x(read: Observation) -> bool:
    """Wrong results stay as they are for a smaller x. `is_the_matrix` cannot see that if they are near zero."""
    call = read.trial.first_wrong()[1]
    if call.x is None:
        return False
    first, smaller = (read.bench.trial(call.with_x(x)) for x in (call.x, call.x / 16))
    telling = first.answer.wrong & np.isfinite(first.found) & (first.found != 0)
    return bool(telling.any()) and np.array_equal(first.found[telling], smaller.found[telling])
