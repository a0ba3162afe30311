"""Diffusion pipelines, each against diffusers' own loading."""

import pytest
import torch
from helpers import budgets, same, size_of

import headrace

diffusers = pytest.importorskip("diffusers")
peft = pytest.importorskip("peft")
tiny = pytest.importorskip("tiny_pipelines")


class NoGuardrail(diffusers.ModelMixin):
    """Cosmos insists on a checker, whose real one is a large download."""

    def __init__(self):
        super().__init__()
        self.register_buffer("anything", torch.zeros(1))

    def check_text_safety(self, prompt):
        return True

    def check_video_safety(self, frames):
        return frames


def cosmos():
    transformer = diffusers.CosmosTransformer3DModel(
        num_attention_heads=2,
        attention_head_dim=96,
        num_layers=2,
        text_embed_dim=192,
        max_size=(4, 32, 32),
        concat_padding_mask=False,
    )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(use_karras_sigmas=True)
    pipeline = diffusers.Cosmos2TextToImagePipeline(
        tiny.t5(width=192, layers=2), tiny.tokenizer(), transformer, tiny.video_vae(32), scheduler, NoGuardrail()
    )
    pipeline.register_modules(safety_checker=None)
    return pipeline


PIPELINES = {
    "stable_diffusion": lambda: tiny.stable_diffusion(64, text=192, layers=2),
    "flux": lambda: tiny.flux(192, layers=2, vae_width=64),
    "wan": lambda: tiny.wan(192, layers=2, vae_width=32),
    "cosmos": cosmos,
}
EXTRAS = {"flux": {"max_sequence_length": 8}, "wan": {"max_sequence_length": 8, "num_frames": 5}}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    return tiny.saved_once(tmp_path_factory.mktemp("pipelines"), PIPELINES)


@pytest.fixture
def both(folders, device):
    """A pipeline from headrace in half of its size, and diffusers' own."""

    def load(name, **options):
        given = (lambda: {"safety_checker": NoGuardrail()}) if name == "cosmos" else dict
        plain = diffusers.DiffusionPipeline.from_pretrained(folders(name), **given(), **options).to(device)
        total = sum(size_of(each) for each in plain.components.values() if isinstance(each, torch.nn.Module))
        ours = headrace.from_pretrained(folders(name), **given(), **options, **budgets(device, total // 2))
        return ours, plain

    return load


def draw(pipeline, name="flux", steps=3, **options):
    pipeline.set_progress_bar_config(disable=True)
    options = {"height": 16, "width": 16, "output_type": "np", **EXTRAS.get(name, {}), **options}
    return pipeline("a mill", num_inference_steps=steps, generator=torch.Generator().manual_seed(0), **options)[0]


@pytest.mark.parametrize("name", PIPELINES)
def test_pipelines_equal_the_plain_ones(both, device, name):
    ours, plain = both(name)
    assert (type(ours), ours.device, ours._execution_device) == (type(plain), device, device)
    expected = draw(plain, name)
    for _ in range(2):
        same(draw(ours, name), expected)
    stats, limits = headrace.handle(ours).stats(), headrace.handle(ours).plan.budgets
    assert stats.bytes_read > limits["ram"]
    assert stats.peak_ram_bytes <= limits["ram"]
    assert stats.peak_vram_bytes <= limits.get("vram", 0)
    assert stats.bytes_spilled == 0


def test_dtypes_by_component_spare_what_a_model_keeps_in_fp32(both):
    ours, plain = both("wan", dtype={"default": torch.bfloat16, "vae": torch.float32})
    for name in ("transformer", "text_encoder", "vae"):
        same(*(dict(getattr(each, name).state_dict()) for each in (ours, plain)))
    same(draw(ours, "wan"), draw(plain, "wan"))


def test_lora_tiling_and_a_step_cache_afterwards(both, folders, tmp_path):
    donor = diffusers.FluxTransformer2DModel.from_pretrained(folders("flux") / "transformer")
    donor.add_adapter(peft.LoraConfig(target_modules=["to_q", "to_v"], init_lora_weights=False))
    diffusers.FluxPipeline.save_lora_weights(tmp_path, peft.get_peft_model_state_dict(donor))
    pipelines = both("flux")
    pictures = [draw(pipelines[0])]
    steps = [
        lambda pipe: pipe.load_lora_weights(tmp_path, adapter_name="style"),
        lambda pipe: pipe.set_adapters("style", 3.0),
        lambda pipe: (pipe.fuse_lora(lora_scale=0.5), pipe.unload_lora_weights()),
        lambda pipe: pipe.vae.enable_tiling(),
    ]
    # Without this, diffusers itself cannot start a cache in a pipeline that has run.
    if hasattr(diffusers.HookRegistry, "invalidate_child_registries_cache"):
        steps.append(lambda pipe: pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=100.0)))
    for step in steps:
        for pipeline in pipelines:
            step(pipeline)
        pictures.append(draw(pipelines[0]))
        same(pictures[-1], draw(pipelines[1]))
        assert (pictures[-1] != pictures[-2]).any()


def test_a_built_pipeline_and_components_shared_through_from_pipe(folders, device):
    ours, plain = (diffusers.DiffusionPipeline.from_pretrained(folders("stable_diffusion")) for _ in range(2))
    handle = headrace.offload(ours, **budgets(device, "min"))
    same(draw(ours, ""), draw(plain.to(device), ""))
    others = [diffusers.StableDiffusionImg2ImgPipeline.from_pipe(each) for each in (ours, plain)]
    assert headrace.handle(others[0]) is handle
    headrace.offload(others[0], **budgets(device, "min"))
    picture = torch.rand(1, 3, 16, 16)
    same(*(draw(each, "", image=picture) for each in others))
    same(draw(ours, ""), draw(plain, ""))


def test_a_single_model_and_a_replaced_component(folders, device):
    folder = folders("flux")
    model = headrace.from_pretrained(folder, subfolder="transformer", **budgets(device, "min"))
    assert type(model) is diffusers.FluxTransformer2DModel
    ours = headrace.from_pretrained(folder, transformer=model, **budgets(device, "min"))
    assert headrace.handle(model) is headrace.handle(ours)
    same(draw(ours), draw(diffusers.DiffusionPipeline.from_pretrained(folder).to(device)))


def test_a_pipeline_saves_whole(both, tmp_path):
    ours, plain = both("flux")
    ours.save_pretrained(tmp_path)
    again = diffusers.DiffusionPipeline.from_pretrained(tmp_path).to(plain.device)
    for name in ("transformer", "text_encoder_2", "vae"):
        same(*(dict(getattr(each, name).state_dict()) for each in (again, plain)))


@pytest.mark.parametrize(
    ("options", "message"),
    [({"transfomer": None}, "Did you mean 'transformer'"), ({"dtype": {"vea": "float32"}}, "not a component")],
)
def test_misspelt_components_are_refused(folders, options, message):
    with pytest.raises(headrace.OptionError, match=message):
        headrace.from_pretrained(folders("flux"), **options)


def test_a_real_pipeline_from_the_hub():
    name = "google/ddpm-cifar10-32"
    ours, plain = headrace.from_pretrained(name, ram="50MB", device="cpu"), diffusers.DDPMPipeline.from_pretrained(name)
    options = {"num_inference_steps": 3, "output_type": "np"}
    same(*(each(generator=torch.Generator().manual_seed(0), **options).images for each in (ours, plain)))
    assert headrace.handle(ours).stats().bytes_read > 3 * 90e6
