"""The server's passes with the weights streamed to a GPU."""

import pytest
from gpu.conftest import REAL
from server.serving import plain, serving, tiny

import headrace


@pytest.mark.filterwarnings("ignore:deprecated")
def test_a_request_and_one_that_shares_its_prefix(device):
    model = tiny(hidden_size=128, intermediate_size=256)
    prompts = ["a water wheel", "a water mill"]
    expected = [plain(model, prompt, 3) for prompt in prompts]
    headrace.offload(model, device=device, vram="min")
    with serving(model) as served:
        assert served.service.scheduler.batch
        assert [served.text(prompt, 3) for prompt in prompts] == expected
        if REAL:  # The simulator has no generators.
            assert served.text("a", 3, temperature=2, seed=1) == served.text("a", 3, temperature=2, seed=1)
