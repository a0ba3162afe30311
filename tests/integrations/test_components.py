"""Pipelines put together from parts, as people have them: in several dtypes, in lone files, under other names."""

import shutil

import pytest
import torch
from helpers import same, save

import headrace

diffusers = pytest.importorskip("diffusers")
tiny = pytest.importorskip("tiny_pipelines")

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def saved(pipeline, folder, **dtypes):
    for name, dtype in dtypes.items():
        torch.nn.Module.to(getattr(pipeline, name), dtype)
    pipeline.save_pretrained(folder)
    return folder


def load(source, **options):
    return headrace.from_pretrained(source, device="cpu", **options)


def draw(pipeline, **options):
    pipeline.set_progress_bar_config(disable=True)
    options = {"height": 16, "width": 16, "output_type": "np", "num_inference_steps": 3, **options}
    result = pipeline(prompt="a mill", generator=torch.Generator().manual_seed(0), **options)
    return result if "output" in options else result[0]


WAN = {"num_frames": 1, "max_sequence_length": 8}


def test_encoders_take_the_dtype_of_the_denoiser(tmp_path):
    folder = saved(tiny.flux(), tmp_path, text_encoder=FP16, text_encoder_2=FP16, transformer=BF16, vae=BF16)
    plain = diffusers.FluxPipeline.from_pretrained(folder, dtype=BF16)
    same(draw(load(folder), max_sequence_length=8), draw(plain, max_sequence_length=8))


def test_a_component_comes_from_another_pipeline(tmp_path):
    base, tuned = (saved(tiny.stable_diffusion(), tmp_path / name) for name in ("base", "tuned"))
    same(
        load(base, unet=tuned).unet.state_dict(),
        diffusers.UNet2DConditionModel.from_pretrained(tuned / "unet").state_dict(),
    )


def test_a_vae_keeps_its_dtype_in_a_pipeline_that_does_not_convert_for_it(tmp_path):
    folder = saved(tiny.stable_diffusion(), tmp_path, text_encoder=BF16, unet=BF16)
    ours = load(folder, model_class=diffusers.StableDiffusionImg2ImgPipeline)
    vae, image = diffusers.AutoencoderKL.from_pretrained(folder / "vae"), torch.rand(1, 3, 16, 16).to(BF16)
    assert (ours.unet.dtype, ours.vae.dtype) == (BF16, FP32)
    same(ours.vae.encode(image).latent_dist.mean, vae.encode(image.float()).latent_dist.mean.to(BF16))
    latents = draw(ours, image=image, output_type="latent") / vae.config.scaling_factor
    same(draw(ours, image=image, output_type="pt"), (vae.decode(latents.float()).sample * 0.5 + 0.5).clamp(0, 1))


@pytest.mark.parametrize("stored", [BF16, FP32])
def test_a_denoiser_in_a_file_does_not_take_the_dtype_of_the_vae(tmp_path, stored):
    built = tiny.wan()
    folder = saved(built, tmp_path / "wan", transformer=BF16, transformer_2=stored, text_encoder=FP16)
    vae = diffusers.AutoencoderKLWan.from_pretrained(folder / "vae")
    ours = load(folder, transformer=save(built.transformer, tmp_path / "high.safetensors"), vae=vae)
    dtypes = {"transformer": BF16, "transformer_2": BF16, "text_encoder": FP16, "vae": FP32}
    assert {name: getattr(ours, name).dtype for name in dtypes} == dtypes
    same(draw(ours, **WAN), draw(diffusers.WanPipeline.from_pretrained(folder, dtype=dtypes), **WAN))


def test_a_controlnet_by_its_path(tmp_path):
    built = tiny.stable_diffusion()
    folder = saved(built, tmp_path / "sd")
    controlnet = diffusers.ControlNetModel.from_unet(built.unet, conditioning_embedding_out_channels=(4, 4))
    for parameter in controlnet.parameters():
        parameter.data.normal_(std=0.1)
    controlnet.save_pretrained(tmp_path / "edges")
    controlnet = diffusers.ControlNetModel.from_pretrained(tmp_path / "edges")
    image = torch.rand(1, 3, 16, 16)
    expected = draw(
        diffusers.StableDiffusionControlNetPipeline.from_pretrained(folder, controlnet=controlnet), image=image
    )
    for path in (str(tmp_path / "edges"), tmp_path / "edges/diffusion_pytorch_model.safetensors"):
        ours = load(folder, controlnet=path)
        assert headrace.handle(ours.controlnet) is headrace.handle(ours.unet)
        same(draw(ours, image=image), expected)
    with pytest.raises(headrace.CheckpointError, match="takes a FluxControlNetModel"):
        load(saved(tiny.flux(), tmp_path / "flux"), controlnet=path)
    with pytest.raises(headrace.OptionError, match="no pipeline that adds a ControlNet"):
        load(saved(tiny.wan(two=False), tmp_path / "wan"), controlnet=path)


def test_a_modular_pipeline_in_a_folder_that_has_moved(tmp_path):
    plain = diffusers.ModularPipeline.from_pretrained(str(saved(tiny.flux(192), tmp_path / "flux")))
    plain.load_components()
    plain.save_pretrained(str(tmp_path / "saved"))
    folder = shutil.move(tmp_path / "saved", tmp_path / "moved")
    ours = load(folder, ram="min")
    assert type(ours) is type(plain)
    same(*(draw(pipeline, output="images", max_sequence_length=8) for pipeline in (ours, plain)))
    assert headrace.handle(ours).stats().bytes_read > 3 * headrace.handle(ours).plan.budgets["ram"]
    assert load(folder, dtype={"transformer": BF16}).transformer.dtype == BF16
    assert headrace.plan(folder, device="cpu", ram="min", disk_speed="1GB/s").tiers
    assert type(load(tmp_path / "flux", model_class=diffusers.ModularPipeline)) is type(plain)
    with pytest.raises(headrace.OptionError, match="Did you mean 'transformer'"):
        load(folder, transfomer=None)


def test_umt5_with_the_names_of_wan(tmp_path):
    built = tiny.wan(layers=2, two=False)
    encoder = built.text_encoder.encoder
    state = {"token_embedding.weight": encoder.embed_tokens.weight, "norm.weight": encoder.final_layer_norm.weight}
    for number, block in enumerate(encoder.block):
        attention, feed = block.layer[0].SelfAttention, block.layer[1].DenseReluDense
        modules = {f"attn.{name}": getattr(attention, name) for name in "qkvo"}
        modules |= {"norm1": block.layer[0].layer_norm, "norm2": block.layer[1].layer_norm}
        modules |= {"ffn.gate.0": feed.wi_0, "ffn.fc1": feed.wi_1, "ffn.fc2": feed.wo}
        modules["pos_embedding.embedding"] = attention.relative_attention_bias
        state |= {f"blocks.{number}.{name}.weight": module.weight.data.normal_() for name, module in modules.items()}
    torch.save({name: tensor.detach() for name, tensor in state.items()}, file := tmp_path / "models_t5_umt5.pth")
    ours = load(saved(built, tmp_path / "wan"), text_encoder=file)
    same(dict(ours.text_encoder.state_dict()), dict(built.text_encoder.state_dict()))


def test_gemma_3_with_the_names_of_comfyui(tmp_path):
    built = tiny.ltx2()
    inner = built.text_encoder.model
    parts = {"model": inner.language_model, "multi_modal_projector": inner.multi_modal_projector}
    parts["vision_model"] = getattr(inner.vision_tower, "vision_model", inner.vision_tower)
    state = {**torch.nn.ModuleDict(parts).state_dict(), "spiece_model": torch.zeros(9, dtype=torch.uint8)}
    ours = load(saved(built, tmp_path / "ltx"), text_encoder=save(state, tmp_path / "gemma_3_12B_it.safetensors"))
    same(dict(ours.text_encoder.state_dict()), dict(built.text_encoder.state_dict()))
