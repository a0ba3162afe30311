"""Where `from_pretrained` does more than call transformers' loader."""

import pytest
import torch
import transformers
from gguf_files import make
from helpers import same
from torch import nn

import headrace


class MillConfig(transformers.PreTrainedConfig):
    model_type = "mill"


class Mill(transformers.PreTrainedModel):
    config_class = MillConfig

    def __init__(self, config):
        super().__init__(config)
        self.linear = nn.Linear(192, 192)
        self.register_buffer("gain", torch.linspace(1, 2, 192), persistent=False)
        self.linear.register_buffer("order", torch.arange(7), persistent=False)
        self.register_buffer("saved", torch.zeros(3))
        self.post_init()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_custom_models_unsaved_buffers_have_their_constructed_values(tmp_path, dtype):
    plain = Mill._from_config(MillConfig(), dtype=dtype)
    plain.saved += 1
    plain.save_pretrained(tmp_path)
    random = torch.get_rng_state()
    model = headrace.from_pretrained(tmp_path, model_class=Mill, config=plain.config, device="cpu")
    same(dict(model.named_buffers()), dict(plain.named_buffers()))
    assert model.state_dict().keys() == plain.state_dict().keys() and torch.equal(random, torch.get_rng_state())


@pytest.mark.parametrize(
    ("name", "whole", "vision"),
    [
        ("qwen3_5", "qwen3_5", {"depth": 1, "num_heads": 1, "out_hidden_size": 16}),
        (
            "llama4",
            "llama4",
            {
                "num_hidden_layers": 1,
                "num_attention_heads": 1,
                "image_size": 28,
                "projector_input_dim": 8,
                "projector_output_dim": 8,
            },
        ),
    ],
)
def test_a_multimodal_checkpoint_gives_its_text_model(tmp_path, name, whole, vision):
    sizes = {"hidden_size": 8, "intermediate_size": 8, **vision}
    config = transformers.AutoConfig.for_model(
        whole, text_config=make.original(name).config.to_dict(), vision_config=sizes
    )
    transformers.AutoModelForImageTextToText.from_config(config).bfloat16().save_pretrained(tmp_path)
    plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    model = headrace.from_pretrained(tmp_path, model_class=transformers.AutoModelForCausalLM, device="cpu")
    assert type(model) is type(plain)
    same(make.output_of(model), make.output_of(plain))


def test_a_bitsandbytes_folder_is_not_sent_to_a_gpu_while_it_loads(tmp_path, monkeypatch):
    pytest.importorskip("bitsandbytes")
    from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer

    # On a CPU with bf16 instructions, bitsandbytes takes only rows of whole blocks.
    make.original("mistral", 64).save_pretrained(tmp_path / "wide")
    quantized = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    auto = transformers.AutoModelForCausalLM
    auto.from_pretrained(tmp_path / "wide", quantization_config=quantized, device_map="cpu").save_pretrained(tmp_path)
    plain = auto.from_pretrained(tmp_path, device_map="cpu")
    # This is what the quantizer does where there is a GPU.
    monkeypatch.setattr(Bnb4BitHfQuantizer, "update_device_map", lambda self, given: given or {"": 0})
    same(make.output_of(headrace.from_pretrained(tmp_path, device="cpu")), make.output_of(plain))
