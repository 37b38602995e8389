"""For processes that save. They load no TensorFlow."""

import numpy as np

from tfrl.storage import checkpoint


def arrays_of(number):
    return {name: np.arange(3000) + number for name in "ab"}


def save_in_step(folder, first, barrier, turns):
    try:
        for number in range(first, first + turns):
            barrier.wait()
            checkpoint.write(folder, {"number": number}, arrays_of(number))
            barrier.wait()
    except BaseException:
        barrier.abort()
        raise
