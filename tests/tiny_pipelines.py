"""Random diffusion pipelines that are as small as can be. `width` makes their weights large enough to stream."""

import diffusers
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

FLOW = diffusers.FlowMatchEulerDiscreteScheduler


def saved_once(root, builders):
    """A function from a pipeline's name to its folder, which is written at the first call."""

    def folder_of(name):
        if not (root / name).exists():
            torch.manual_seed(0)
            builders[name]().save_pretrained(root / name)
        return root / name

    return folder_of


def tokenizer():
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(["?", "a", "mill", "river"])}, "?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?", model_max_length=8)


def clip(width=16, layers=1):
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": layers, "num_attention_heads": 2}
    config = transformers.CLIPTextConfig(vocab_size=8, bos_token_id=0, eos_token_id=2, **sizes)
    return transformers.CLIPTextModel(config)


def t5(cls=transformers.T5EncoderModel, width=16, layers=1):
    sizes = {"d_model": width, "d_ff": width, "d_kv": width // 8, "num_layers": layers}
    return cls(cls.config_class(vocab_size=8, **sizes))


def vae(width=8, **options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    sizes = {"block_out_channels": (width, width), "norm_num_groups": width // 2, "sample_size": 8}
    return diffusers.AutoencoderKL(**sizes | blocks | options)


def video_vae(width=3):
    return diffusers.AutoencoderKLWan(base_dim=width, dim_mult=[1, 1, 1, 1], num_res_blocks=1)


def stable_diffusion(width=8, text=16, layers=1, **vae_options):
    unet = diffusers.UNet2DConditionModel(
        block_out_channels=(width, width),
        norm_num_groups=width // 2,
        sample_size=8,
        layers_per_block=1,
        cross_attention_dim=text,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    scheduler = diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)
    parts = vae(width, **vae_options), clip(text, layers), tokenizer(), unet, scheduler
    return diffusers.StableDiffusionPipeline(*parts, None, None, None, False)


def flux(width=16, layers=1, vae_width=8, **options):
    transformer = diffusers.FluxTransformer2DModel(
        in_channels=16,
        num_layers=layers,
        num_single_layers=layers,
        attention_head_dim=width // 2,
        num_attention_heads=2,
        joint_attention_dim=width,
        pooled_projection_dim=width,
        axes_dims_rope=(width // 4, width // 8, width // 8),
        **options,
    )
    encoders = clip(width, layers), tokenizer(), t5(width=width, layers=layers), tokenizer()
    return diffusers.FluxPipeline(FLOW(), vae(vae_width, shift_factor=0.1), *encoders, transformer)


def wan_denoiser(width=24, layers=1):
    sizes = {"num_attention_heads": 2, "attention_head_dim": width // 2, "text_dim": width, "ffn_dim": width}
    return diffusers.WanTransformer3DModel(**sizes, num_layers=layers, rope_max_seq_len=32)


def wan(width=24, layers=1, vae_width=3, two=True):
    """With two denoisers it is a Wan 2.2."""
    second = {"transformer_2": wan_denoiser(width, layers), "boundary_ratio": 0.6} if two else {}
    text = t5(transformers.UMT5EncoderModel, width, layers)
    return diffusers.WanPipeline(tokenizer(), text, video_vae(vae_width), FLOW(), wan_denoiser(width, layers), **second)


def qwen_image():
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    config = transformers.Qwen2_5_VLConfig(
        text_config={**text, "num_key_value_heads": 2, "vocab_size": 8, "rope_parameters": rope},
        vision_config={"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16},
    )
    transformer = diffusers.QwenImageTransformer2DModel(
        num_layers=1, attention_head_dim=16, num_attention_heads=1, joint_attention_dim=16, axes_dims_rope=(8, 4, 4)
    )
    decoder = diffusers.AutoencoderKLQwenImage(base_dim=4, dim_mult=[1, 1, 1, 1], num_res_blocks=1)
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(config)
    return diffusers.QwenImagePipeline(FLOW(), decoder, encoder, tokenizer(), transformer)


def gemma3():
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config={**sizes, "vocab_size": 8, "num_key_value_heads": 2, "head_dim": 8},
        vision_config={**sizes, "image_size": 8, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
    )
    return transformers.Gemma3ForConditionalGeneration(config)


def ltx2():
    from diffusers.pipelines.ltx2 import LTX2TextConnectors, LTX2Vocoder

    transformer = diffusers.LTX2VideoTransformer3DModel(
        **dict.fromkeys(("in_channels", "out_channels", "audio_in_channels", "audio_out_channels"), 4),
        **dict.fromkeys(("num_attention_heads", "audio_num_attention_heads"), 2),
        attention_head_dim=8,
        cross_attention_dim=16,
        audio_attention_head_dim=4,
        audio_cross_attention_dim=8,
        num_layers=1,
        caption_channels=16,
    )
    sizes = {"num_attention_heads": 2, "attention_head_dim": 8, "num_layers": 1, "num_learnable_registers": None}
    sizes = {f"{kind}_connector_{name}": size for kind in ("video", "audio") for name, size in sizes.items()}
    connectors = LTX2TextConnectors(caption_channels=16, text_proj_in_factor=2, **sizes)
    decoder = diffusers.AutoencoderKLLTX2Video(
        latent_channels=4,
        **dict.fromkeys(("block_out_channels", "decoder_block_out_channels"), (8,)),
        **dict.fromkeys(("layers_per_block", "decoder_layers_per_block"), (1, 1)),
        **dict.fromkeys(("spatio_temporal_scaling", "decoder_spatio_temporal_scaling"), (True,)),
        down_block_types=("LTX2VideoDownBlock3D",),
        decoder_inject_noise=(False, False),
        downsample_type=("spatial",),
        upsample_residual=(False,),
        upsample_factor=(1,),
        patch_size=1,
    )
    audio_vae = diffusers.AutoencoderKLLTX2Audio(
        base_channels=4, ch_mult=(1,), num_res_blocks=1, resolution=32, latent_channels=2, mel_bins=8
    )
    vocoder = LTX2Vocoder(
        in_channels=16,
        hidden_channels=32,
        upsample_kernel_sizes=[20, 24],
        upsample_factors=[10, 24],
        resnet_kernel_sizes=[3],
        resnet_dilations=[[1]],
    )
    return diffusers.LTX2Pipeline(FLOW(), decoder, audio_vae, gemma3(), tokenizer(), connectors, transformer, vocoder)
