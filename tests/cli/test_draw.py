"""`headrace run` on diffusion pipelines, against the plain pipeline called from Python."""

import json
import re
import subprocess
import threading
from pathlib import Path

import diffusers
import imageio_ffmpeg
import numpy
import pytest
import tiny_pipelines as tiny
import torch
from helpers import size_of
from PIL import Image
from safetensors.torch import load_file, save_file
from typer.testing import CliRunner

import headrace
from headrace.cli import app
from headrace.generation import images
from headrace.generation.adapters import add_loras
from headrace.generation.images.call import Call

SMALL = ("--steps", 3, "--width", 16, "--height", 16, "--seed", 7, "--device", "cpu")
DENOISERS = ("transformer", "transformer_2")
SHORT = ("--set", "max_sequence_length=8")


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return tiny.saved_once(tmp_path_factory.mktemp("pipelines"), vars(tiny))


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run(*arguments, status=0):
    result = CliRunner().invoke(app, ["run", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == status, result.stderr
    return result


def pixels(*arguments):
    return Image.open(run(*arguments).stdout.strip()).tobytes()


def plain(source, prompt="a mill", seed=7, cls=diffusers.DiffusionPipeline, **options):
    pipeline = cls.from_pretrained(source) if isinstance(source, Path) else source
    options = {"num_inference_steps": 3, "width": 16, "height": 16, "output_type": "pil", **options}
    first = pipeline(prompt=prompt, generator=torch.Generator().manual_seed(seed), **options)[0][0]
    return (first[0] if isinstance(first, list) else first).tobytes()


def noise(name):
    Image.fromarray(torch.randint(256, (16, 16, 3), dtype=torch.uint8).numpy()).save(name)
    return Image.open(name)


def described(video):
    return subprocess.run([imageio_ffmpeg.get_ffmpeg_exe(), "-i", video], capture_output=True, text=True).stderr


def test_settings_reach_the_pipeline_and_are_stored_with_a_seed_that_repeats_it(folders):
    folder = folders("stable_diffusion")
    options = ("--negative-prompt", "river", "--guidance", 2.5, "--set", "eta=0.5", "--steps", 3, "--device", "cpu")
    result = run(folder, "a mill", *options)
    record = json.loads((image := Image.open("output.png")).info["parameters"])
    settings = {"negative_prompt": "river", "guidance_scale": 2.5, "eta": 0.5}
    assert f"Seed {record['seed']}\n" in result.stderr and (settings | {"prompt": "a mill"}).items() <= record.items()
    assert image.tobytes() == plain(folder, seed=record["seed"], **settings)
    assert str(folder.parent) not in image.info["parameters"]


@pytest.mark.parametrize("suffix", [".jpg", ".WEBP", ".tif", ".gif"])
def test_other_formats_hold_the_record(suffix):
    from headrace.generation.images.files import save

    save(images.Picture([Image.new("RGB", (8, 8))], 7, 1, {"prompt": "水車"}), path := Path(f"out{suffix}"))
    image = Image.open(path)
    assert json.loads(image.info.get("comment") or image.getexif()[270]) == {"prompt": "水車"}


def test_qwen_image_is_guided_unless_told_otherwise(folders):
    folder, long = folders("qwen_image"), " ".join(["a mill"] * 4)
    guided, unguided = plain(folder, long, negative_prompt=" "), plain(folder, long, true_cfg_scale=1.0)
    assert pixels(folder, long, *SMALL) == guided != unguided == pixels(folder, long, *SMALL, "--guidance", 1)


def test_guidance_is_the_input_of_a_model_that_has_one():
    pipeline, notes = tiny.flux(guidance_embeds=True), []
    pipeline.text_encoder_2.eval()
    settings = images.Settings(3, 16, 16, guidance=9.0, negative_prompt="river", extra={"max_sequence_length": 8})
    [picture] = images.draw(pipeline, ["a mill"], settings, seed=7, note=notes.append)
    assert picture.frames[0].tobytes() == plain(pipeline, guidance_scale=9.0, max_sequence_length=8)
    assert "negative prompt has no effect" in notes[0]


def test_a_distilled_model_is_not_guided_unless_told_otherwise(folders):
    folder = folders("stable_diffusion")
    Path("sd_turbo.safetensors").write_bytes((folder / "unet/diffusion_pytorch_model.safetensors").read_bytes())
    result = run(folder, "a mill", *SMALL, "--component", "unet=sd_turbo.safetensors")
    assert '"turbo" in its name, so guidance is off' in result.stderr
    assert Image.open("output.png").tobytes() == plain(folder, guidance_scale=1.0) != plain(folder)


def test_a_lone_denoiser_is_told_where_it_goes(folders):
    file = folders("wan") / "transformer/diffusion_pytorch_model.safetensors"
    assert f"--component transformer={file}" in run(file, "a mill", "--steps", 2, status=1).stderr


def arguments_for(pipeline, **settings):
    return Call(pipeline, images.Settings(**settings), True, print)._arguments


def test_what_marks_a_model_as_distilled():
    def scale(**settings):
        return arguments_for(wan, **settings).get("guidance_scale")

    wan = tiny.wan()
    add_loras(wan, [(adapter("lightning_bolts_1008steps.safetensors"), 1.0, name) for name in DENOISERS])
    assert scale() is None
    for source, expected in (("turbo/wan", None), ("me/wan-de-distilled", None), ("me/Wan-Distilled", 1)):
        for name in DENOISERS:
            getattr(wan, name).register_to_config(_name_or_path=source)
        assert scale() == expected
    wan = tiny.wan()
    add_loras(wan, [(adapter("v1.1-4steps-lora_HIGH.safetensors"), 1.0, None)])
    assert scale() is None
    wan.unload_lora_weights()
    add_loras(wan, [("v1.1-4steps-lora_HIGH.safetensors", 1.0, name) for name in DENOISERS])
    assert (scale(), scale(guidance=3), scale(extra={"guidance_scale": 2})) == (1, 3, 2)
    krea = diffusers.Krea2Pipeline(tiny.FLOW(), None, None, None, None, is_distilled=True)
    assert arguments_for(krea) == {"guidance_scale": 0}


def test_no_guidance_is_one_pass_a_step():
    pipeline, passes = tiny.ltx2(), []
    pipeline.transformer.register_forward_hook(lambda _, __, result: passes.append(len(result[0])))
    extra = {"max_sequence_length": 8, "spatio_temporal_guidance_blocks": [0]}
    list(images.draw(pipeline, ["a mill"], images.Settings(2, 32, 32, frames=1, guidance=1, extra=extra)))
    assert passes == [1, 1]


def test_an_image_is_not_stretched():
    def size(pipeline, image, **settings):
        arguments = arguments_for(pipeline, images=[Image.new("RGB", image)], **settings)
        return (arguments["width"], arguments["height"]) if "width" in arguments else arguments["image"].size

    wan, flux, sd = tiny.wan(two=False), tiny.flux(), tiny.stable_diffusion()
    wan.register_to_config(expand_timesteps=True)
    assert (size(wan, (160, 90)), size(wan, (90, 160))) == ((832, 480), (480, 832))
    assert (size(wan, (50, 100), width=320), size(wan, (50, 100), width=64, height=32)) == ((320, 640), (64, 32))
    assert size(flux, (400, 100)) == (512, 128)
    assert (size(sd, (400, 100)), size(sd, (400, 100), height=64)) == ((400, 100), (256, 64))


def test_images_and_masks_as_editors_save_them():
    colours, painted = numpy.array(noise("in.png")), numpy.zeros((16, 16), "uint8")
    painted[:5] = 255

    def saved(values):
        Image.fromarray(values).save("saved.png")
        return Path("saved.png")

    erased, strokes = numpy.dstack([colours, 255 - painted]), numpy.dstack([painted] * 4)
    for values in (painted, painted * numpy.uint16(257), erased, strokes):
        assert images.open_mask(saved(values)).convert("L").tobytes() == painted.tobytes()
    with pytest.raises(headrace.OptionError, match="all black"):
        images.open_mask(saved(painted * 0))
    grey = colours[..., 0]
    assert images.open_image(saved(grey * numpy.uint16(257))).convert("L").tobytes() == grey.tobytes()
    assert images.open_image(saved(erased), masked=True).tobytes() == colours.tobytes()
    assert images.open_image(saved(erased)).tobytes() == (colours | painted[..., None]).tobytes()


def test_a_video_says_how_its_colours_are_coded():
    from headrace.generation.images.files import save

    save(images.Picture([Image.new("RGB", (16, 16), (20, 200, 40))], 7, 1, {}, fps=8), Path("green.mp4"))
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", "green.mp4", "-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    played = subprocess.run(command, capture_output=True)
    assert b"bt709" in played.stderr and list(played.stdout[:3]) == pytest.approx([20, 200, 40], abs=4)


def test_a_modular_pipeline_is_guided_by_its_guider(folders):
    pipeline = headrace.from_pretrained(folders("qwen_image"), model_class=diffusers.ModularPipeline, device="cpu")
    pictures = images.draw(pipeline, ["a mill"], images.Settings(3, 16, 16, guidance=9.0), seed=7, count=2)
    ours = [picture.frames[0].tobytes() for picture in pictures]

    def by_hand(seed):
        options = {"num_inference_steps": 3, "width": 16, "height": 16, "output": "images"}
        return pipeline(prompt="a mill", generator=torch.Generator().manual_seed(seed), **options)[0].tobytes()

    assert ours[0] != by_hand(7)
    pipeline.update_components(guider=pipeline.guider.new(guidance_scale=9.0))
    assert ours == [by_hand(7), by_hand(8)]


def test_an_image_and_a_mask_choose_the_pipeline(folders):
    folder, image, mask = folders("stable_diffusion"), noise("in.png"), noise("mask.png")
    expected = plain(folder, cls=diffusers.StableDiffusionImg2ImgPipeline, image=image, strength=0.7)
    assert pixels(folder, "a mill", *SMALL, "--image", "in.png", "--set", "strength=0.7") == expected
    expected = plain(folder, cls=diffusers.StableDiffusionInpaintPipeline, image=image, mask_image=mask)
    for flag in (("--mask", "mask.png"), ("--set", "mask_image=mask.png")):
        assert pixels(folder, "a mill", *SMALL, "--image", "in.png", *flag) == expected
        assert "would overwrite" in run(folder, "a", "--image", "in.png", *flag, "-o", "mask.png", status=1).stderr


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("stable_diffusion", {"extra": {"guidance_rescal": 1}}, "Did you mean guidance_rescale"),
        ("stable_diffusion", {"extra": {"output_type": "np"}}, "sets that itself"),
        ("stable_diffusion", {"steps": 2, "extra": {"num_inference_steps": 3}}, "not both"),
        ("stable_diffusion", {"extra": {"guidance_scale": "high"}}, "Check the values of --set"),
        ("stable_diffusion", {"fps": 8}, "makes no videos"),
        ("stable_diffusion", {"images": [Image.new("RGB", (8, 8))] * 2}, "starts from one --image"),
        ("stable_diffusion", {"images": [Image.new("RGB", (8, 8))], "steps": 1}, "leaves none of 1 steps"),
        ("wan", {"images": [Image.new("RGB", (8, 8))]}, "takes no --image"),
    ],
)
def test_what_a_pipeline_cannot_take_is_refused(name, settings, cause):
    with pytest.raises(headrace.OptionError, match=cause):
        list(images.draw(getattr(tiny, name)(), ["a"], images.Settings(**settings)))


def test_many_pictures_are_each_what_they_would_be_alone_and_replace_nothing(folders):
    Path("prompts.txt").write_text("a mill\n\nriver\n")
    Path("out.png").write_text("precious")
    folder = folders("stable_diffusion")
    names = run(folder, *SMALL, "--prompts", "prompts.txt", "--count", 2, "-o", "out.png").stdout.split()
    assert names == [f"out-{number}.png" for number in range(2, 6)] and Path("out.png").read_text() == "precious"
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    expected = [plain(pipeline, prompt, seed) for prompt in ("a mill", "river") for seed in (7, 8)]
    assert [Image.open(name).tobytes() for name in names] == expected


def test_many_prompts_read_each_component_once(tmp_path):
    built = tiny.wan(192, layers=3)
    built.save_pretrained(tmp_path)
    pipeline = headrace.from_pretrained(tmp_path, device="cpu", ram=int(1.3 * size_of(built.transformer)))
    settings = images.Settings(3, 16, 16, frames=1, extra={"max_sequence_length": 8})
    prompts = ["a mill", "river", "a river", "mill", "a", "a a"]
    pictures = list(images.draw(pipeline, prompts, settings, seed=7))
    total = sum(size_of(model) for model in (built.text_encoder, built.transformer, built.transformer_2))
    assert headrace.handle(pipeline).stats().bytes_read < 1.3 * total
    assert pictures[3].frames[0].tobytes() == plain(tmp_path, "mill", num_frames=1, max_sequence_length=8)


def test_pictures_do_not_see_what_another_call_has_changed_in_the_models():
    """The scale is multiplied into the text encoder's adapters before it runs, and divided out afterwards."""
    import peft

    pipeline = tiny.stable_diffusion()
    pipeline.text_encoder.add_adapter(peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    scale = {"cross_attention_kwargs": {"scale": 4.0}}
    pictures = images.draw(pipeline, ["a mill", "river"], images.Settings(3, 16, 16, extra=scale), seed=7)
    ours = [picture.frames[0].tobytes() for picture in pictures]
    assert ours == [plain(pipeline, prompt, **scale) for prompt in ("a mill", "river")]


def test_a_failure_or_a_stop_leaves_no_thread_and_loses_no_other_picture():
    pipeline, steps, finished = tiny.stable_diffusion(), [], []

    def threads():
        return sum(thread.name == "headrace-draw" for thread in threading.enumerate())

    def fail_once():
        steps.append(None)
        if len(steps) == 2:
            raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        finished += images.draw(pipeline, ["a"], images.Settings(2), seed=0, count=3, on_step=fail_once)
    assert [picture.seed for picture in finished] == [1, 2]
    pictures = images.draw(pipeline, ["a"], images.Settings(2), count=3)
    next(pictures)
    assert threads() == 2
    pictures.close()
    assert threads() == 0


@pytest.mark.parametrize("largest", [8, 0])
def test_decoding_that_runs_out_of_memory_loses_no_denoising(tmp_path, monkeypatch, largest):
    from diffusers.models.autoencoders.vae import Decoder

    def forward(self, latents):
        if latents.shape[-1] > largest:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 MiB.")
        return whole(self, latents)

    pipeline, whole, size = tiny.stable_diffusion(sample_size=32), Decoder.forward, {"width": 32, "height": 32}
    pipeline.save_pretrained(tmp_path / "sd")
    pipeline = diffusers.DiffusionPipeline.from_pretrained(tmp_path / "sd")
    with monkeypatch.context() as patch:
        patch.setattr(Decoder, "forward", forward)
        options = (*SMALL, "--width", 32, "--height", 32, "--count", 2)
        result = run(tmp_path / "sd", "a mill", *options, status=0 if largest else 1)
    assert result.stderr.count("works in tiles") == 1
    if largest:
        vars(pipeline.vae).update(use_tiling=True, tile_sample_min_size=16, tile_latent_min_size=8)
        assert Image.open("output.png").tobytes() == plain(pipeline, **size)
    else:
        for name, seed in (("latents", 7), ("latents-2", 8)):
            with torch.no_grad():
                decoded = pipeline.vae.decode(load_file("output.safetensors")[name]).sample
            assert pipeline.image_processor.postprocess(decoded)[0].tobytes() == plain(pipeline, seed=seed, **size)


def test_a_video_has_its_sound_and_its_rate(folders):
    size = ("--width", 32, "--height", 32, "--frames", 9, "--steps", 2)
    options = (*SMALL, *SHORT, *size, "--set", "spatio_temporal_guidance_blocks=[0]")
    run(folders("ltx2"), "a mill", *options, "--fps", 12)
    description = described("output.mp4")
    assert "12 fps" in description and re.search("Audio: aac.* 24000 Hz, stereo", description)
    assert '"frame_rate": 12' in description
    command = [imageio_ffmpeg.get_ffmpeg_exe(), "-i", "output.mp4", "-f", "f32le", "-"]
    samples = numpy.frombuffer(subprocess.run(command, capture_output=True).stdout, "<f4")
    assert samples.any() and len(samples) / 2 / 24000 == pytest.approx(9 / 12, abs=0.15)


def test_a_video_is_written_at_the_rate_of_its_model():
    def rate(pipeline, **settings):
        return Call(pipeline, images.Settings(**settings), True, print)._fps

    wan = tiny.wan(two=False)
    assert (rate(tiny.ltx2()), rate(wan), rate(wan, fps=30)) == (24, 16, 30)
    wan.register_to_config(expand_timesteps=True)
    assert rate(wan) == 24


def adapter(name, first="lora_A.weight", second="lora_B.weight"):
    module = "transformer.blocks.0.attn1.to_v"
    save_file({f"{module}.{first}": torch.randn(2, 24), f"{module}.{second}": torch.randn(24, 2)}, name)
    return name


def test_an_adapter_goes_on_the_denoiser_that_is_named_or_evident(folders):
    high, low, vague = (adapter(f"{name}.safetensors") for name in ("mill_HIGH_v2", "low_noise", "low_angle"))
    pipeline = diffusers.WanPipeline.from_pretrained(folders("wan"))
    for name, second in ((high, False), (low, True), (vague, True)):
        pipeline.load_lora_weights(load_file(name), adapter_name=name[:-12], load_into_transformer_2=second)
    pipeline.set_adapters(["mill_HIGH_v2", "low_noise", "low_angle"], [1.0, 0.5, 1.0])
    common = (folders("wan"), "a mill", *SMALL, *SHORT, "--frames", 1, "-o", "out.png")
    ours = pixels(*common, "--lora", high, "--lora", f"{low}:0.5", "--lora", f"transformer_2={vague}")
    assert ours == plain(pipeline, num_frames=1, max_sequence_length=8)
    assert f"--lora transformer_2={vague}" in run(*common, "--lora", vague, status=1).stderr
    assert "name a denoiser" in run(*common, "--lora", f"vae={vague}", status=1).stderr
    lokr = adapter("other.safetensors", "lokr_w1", "lokr_w2")
    assert "is a LoKr adapter" in run(*common, "--lora", f"transformer={lokr}", status=1).stderr
