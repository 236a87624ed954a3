import importlib
import inspect
import re

import jax
import numpy as np
import pytest
from frameworks import nnx_or_skip
from jax.sharding import PartitionSpec as P
from models import grid_of
from replicas import several_devices

pytestmark = [pytest.mark.slow, several_devices]


@pytest.mark.parametrize("name", ["with_nnx", "with_linen", "with_equinox"])
def test_three_lines_turn_a_plain_step_into_a_compressed_one(name):
    nnx_or_skip()  # The example imports all three frameworks.
    example = importlib.import_module("jit_with_a_mesh")
    source = inspect.getsource(getattr(example, name))
    plain, added = re.subn(r".*  # \+\n", "", re.sub(r"# (\w+, grads = )", r"\1", source))
    assert added == 3 and "gr." not in plain
    without = dict(vars(example))
    exec(plain, without)
    training, held_out = example.digits.load()
    with jax.set_mesh(grid_of((4, 2))):
        batches = jax.device_put(list(example.digits.batches(training, 60)), P("data"))
        ours, theirs = (
            np.asarray(train(batches)(held_out.images))
            for train in (getattr(example, name), without[name])
        )
    assert 0 < np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)
    assert example.digits.accuracy(ours, held_out) > 0.85
