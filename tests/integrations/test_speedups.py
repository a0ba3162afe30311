import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from headrace.integrations.transformers.attention import group_queries


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 2, 4])
def test_grouped_queries_attend_alike_and_leave_other_models_alone(kv_heads, padded, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 50}
    config = LlamaConfig(num_attention_heads=4, num_key_value_heads=kv_heads, initializer_range=0.2, **sizes)
    model, other = (LlamaForCausalLM(config).half().eval() for _ in range(2))
    tokens, mask = torch.randint(50, (2, 9)), torch.ones(2, 9, dtype=torch.long)
    mask[0, : 3 * padded] = 0

    @torch.no_grad()
    def last_logits(model):
        past = model(tokens[:, :-1], mask[:, :-1]).past_key_values
        return model(tokens[:, -1:], mask, None, past).logits

    expected, untouched = last_logits(model), last_logits(other)
    group_queries(model)
    assert torch.equal(last_logits(other), untouched)
    lengths, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, *args, **kwargs):
        lengths.append(query.shape[2])
        return attend(query, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    torch.testing.assert_close(last_logits(model), expected, atol=0.02, rtol=0)
    assert lengths == [8, max(4 // kv_heads, 2)]
