import copy
import pickle

import pytest
import torch
import transformers
from gguf_files import make
from quantization.test_packed import write_gguf
from transformers import AttentionInterface, LlamaConfig, LlamaForCausalLM
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3Attention
from transformers.models.gpt_oss import modeling_gpt_oss

import headrace
from headrace.integrations.transformers import speedups
from headrace.integrations.transformers.speedups import upcast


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
    speedups.install(model, engine=model)
    assert torch.equal(last_logits(other), untouched)
    lengths, attend = [], torch.nn.functional.scaled_dot_product_attention

    def spy(query, *args, **kwargs):
        lengths.append(query.shape[2])
        return attend(query, *args, **kwargs)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    torch.testing.assert_close(last_logits(model), expected, atol=0.02, rtol=0)
    assert lengths == [8, max(4 // kv_heads, 2)]


def sparse_model(name):
    torch.manual_seed(0)
    cls = getattr(transformers, name)
    sizes = dict.fromkeys(["hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"], 128)
    counts = {"num_experts" if "Qwen" in name else "num_local_experts": 4, "num_experts_per_tok": 2}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
    return cls(cls.config_class(**sizes, **counts, **heads, num_hidden_layers=1)).bfloat16().eval()


@torch.no_grad()
def test_eager_attention_multiplies_a_prompt_in_float32_some_heads_at_a_time(monkeypatch):
    model, tokens = sparse_model("GptOssForCausalLM"), torch.randint(128, (2, 9))
    expected = model(tokens, output_attentions=True)
    speedups.install(model, engine=model)
    monkeypatch.setattr(upcast, "MOST_VALUES", 2000)
    with torch.profiler.profile(record_shapes=True) as profile:
        found = model(tokens, output_attentions=True)
    torch.testing.assert_close(found.attentions, expected.attentions)
    torch.testing.assert_close(found.logits, expected.logits, atol=0.01, rtol=0)
    products = [event for event in profile.events() if event.name == "aten::bmm" and 32 in event.input_shapes[1]]
    assert {event.input_shapes[0][0] for event in products} == {3, 1}


@pytest.mark.parametrize("name", ["qwen3_5", "lfm2", "nemotron_h"])
@torch.no_grad()
def test_depthwise_convolutions_are_computed_in_float32(name):
    model, tokens = make.original(name).bfloat16(), torch.arange(3, 9)[None]

    def run():
        with torch.profiler.profile(record_shapes=True) as profile:
            out = model.generate(
                tokens, min_new_tokens=2, max_new_tokens=2, output_logits=True, return_dict_in_generate=True
            )
        events = profile.profiler.kineto_results.events()
        return out.logits, {event.dtypes()[0] for event in events if event.name() == "aten::conv1d"}

    expected, dtypes = run()
    assert dtypes == {"c10::BFloat16"}
    speedups.install(model, engine=model)
    found, dtypes = run()
    assert dtypes == {"float"}
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)


@torch.no_grad()
def test_a_weight_that_cannot_be_fused_is_multiplied_in_float32(tmp_path, monkeypatch):
    heads, rank, size = 2, 1024, 32
    stored = {name: torch.randn(heads, *shape) for name, shape in {"k_b": (rank, size), "v_b": (size, rank)}.items()}
    write_gguf(tmp_path / "file", stored, kind="Q8_0")
    file = headrace.open_checkpoint(tmp_path / "file")
    sizes = {"kv_lora_rank": rank, "qk_nope_head_dim": size, "v_head_dim": size, "qk_rope_head_dim": 8}
    config = transformers.DeepseekV3Config(
        hidden_size=32, num_attention_heads=heads, num_key_value_heads=heads, q_lora_rank=None, **sizes
    )
    config._attn_implementation = "sdpa"
    layer, results, upcast_calls = DeepseekV3Attention(config, 0).bfloat16().eval(), [], []
    state = layer.state_dict() | {"kv_b_proj.weight": torch.cat([file["k_b"].mT, file["v_b"]], 1).flatten(0, 1)}
    monkeypatch.setattr(upcast, "_by_tiles", lambda *args, _own=upcast._by_tiles: upcast_calls.append(1) or _own(*args))
    x, rotation = torch.randn(1, 9, 32).bfloat16(), torch.ones(1, 9, 8).bfloat16()
    for fused in (False, True):
        headrace.offload(layer, checkpoint=state, fused=fused, device="cpu")
        results.append(layer(x, (rotation, rotation), None)[0])
        assert len(upcast_calls) == fused
    torch.testing.assert_close(*results, atol=0.05, rtol=0.02)


@pytest.mark.parametrize("ending", ["remove", "unfuse", "delete"])
@pytest.mark.parametrize("name", ["Qwen3MoeForCausalLM", "GptOssForCausalLM"])
def test_nothing_is_left_changed_once_a_model_is_no_longer_fused(name, ending, monkeypatch):
    def functions():
        return AttentionInterface()["sdpa"], modeling_gpt_oss.eager_attention_forward

    monkeypatch.setattr(speedups, "_wrapped", type(speedups._wrapped)())  # Other tests' models may still be alive.
    model, before = sparse_model(name), functions()
    config = model.config
    config._experts_implementation = "grouped_mm"
    handle = headrace.offload(model, storage_dtype="int8", device="cpu")
    assert functions() != before
    assert config._experts_implementation == copy.deepcopy(config)._experts_implementation == "headrace"
    assert pickle.loads(pickle.dumps(config))._experts_implementation == "grouped_mm"
    if ending == "remove":
        handle.remove()
    elif ending == "unfuse":
        headrace.offload(model, fused=False, device="cpu")
    else:
        del model
    assert functions() == before
    assert config._experts_implementation == "grouped_mm"
