import jax
import numpy as np
from support import options

import gradreduce as gr


def test_a_lone_device_reports_what_four_would_send(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 1)
    line = options.traffic_line(gr.DistributedGradReducer(), np.zeros(1000, np.float32), "dense")
    # A ring all-reduce sends three quarters of the 4,000 bytes twice.
    assert "Each of 4 devices would send 6,000 bytes a step, against 6,000 dense" in line


def test_the_batch_grows_to_divide_among_the_devices(monkeypatch):
    monkeypatch.setattr(jax, "device_count", lambda: 3)
    assert [options.divisible_batch_size(size) for size in (1, 15, 16)] == [3, 15, 18]
