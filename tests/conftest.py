import itertools
import os

import pytest
import torch

# Triton reads this as it is imported, and transformers may import it.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def constant_step_costs(monkeypatch):
    """Draft lengths follow measured times. With this clock every step takes one tick, so they repeat."""
    monkeypatch.setattr("sharpserve.engine.speculation.speculator.perf_counter", itertools.count().__next__)
