"""`headrace run`, in this process where that is possible."""

import json
import re
import shutil
import signal
import subprocess
import sys

import diffusers
import imageio
import peft
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load, save_file
from typer.testing import CliRunner

import headrace
from headrace.cli import app, terminal
from headrace.generation.text import Conversation

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DDPM = "google/ddpm-cifar10-32"
COMMAND = [sys.executable, "-m", "headrace"]
TINY = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
PLAIN_TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}|{% endfor %}a:"
FORGETFUL_TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content[:2] }}|{% endfor %}a:"


def run(*arguments, stdin=None):
    return CliRunner().invoke(app, ["run", *map(str, arguments)], input=stdin, catch_exceptions=False)


def answer(*arguments, stdin=None):
    result = run(*arguments, stdin=stdin)
    assert result.exit_code == 0, result.stderr
    return result.stdout


def refusal(*arguments):
    result = run(*arguments)
    assert result.exit_code == 1 and not result.stdout
    assert result.stderr.count("headrace: ") == 1 and "Traceback" not in result.stderr
    return result.stderr


def letter_tokenizer(template=None):
    """One token a character, so that every answer tokenizes as it was generated."""
    vocabulary = {letter: index for index, letter in enumerate("abcdefghijklmnopqrstuvwxyz:|")}
    tokenizer = transformers.GPT2Tokenizer(vocab=vocabulary, merges=[])
    tokenizer.chat_template = template
    return tokenizer


def tiny_model(kind=transformers.LlamaForCausalLM, **config):
    torch.manual_seed(0)
    settings = {"vocab_size": 28, "num_key_value_heads": 2, "initializer_range": 0.5, "eos_token_id": None}
    return kind(kind.config_class(**TINY | settings | config)).eval()


def save(folder, model, template=None):
    model.save_pretrained(folder)
    letter_tokenizer(template).save_pretrained(folder)
    return folder


def continuation(model, prompt, count=12):
    tokenizer = letter_tokenizer()
    tokens = model.generate(**tokenizer(prompt, return_tensors="pt"), max_new_tokens=count)[0]
    return tokenizer.decode(tokens[1 if model.config.is_encoder_decoder else len(prompt) :], skip_special_tokens=True)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save(tmp_path_factory.mktemp("llama"), tiny_model(max_position_embeddings=64))


@pytest.fixture
def loads(monkeypatch):
    """Records what would be loaded, and loads nothing."""
    calls = []

    def from_pretrained(source, **options):
        calls.append((source, options))
        raise headrace.CheckpointError("[bold]\x1b[2Jstop")

    monkeypatch.setitem(vars(headrace), "from_pretrained", from_pretrained)
    return calls


# Arguments and errors


def test_only_the_options_given_are_passed_on(loads):
    assert refusal("m") == "headrace: [bold]\\x1b[2Jstop\n"
    refusal("m", "--ram", "1GB", "--keep", "a", "--keep", "b.*", "--no-pin-memory", "--blocks-to-swap", 0)
    given = {"ram": "1GB", "keep": ["a", "b.*"], "pin_memory": False, "blocks_to_swap": 0}
    refusal(
        "m", "--dtype", "bf16", "--dtype", "vae=fp32", "--component", "unet=a=b.gguf", "--config", "c", "--no-fused"
    )
    more = {"dtype": {"default": "bf16", "vae": "fp32"}, "unet": "a=b.gguf", "config": "c", "fused": False}
    assert loads == [("m", {}), ("m", given), ("m", more)]


@pytest.mark.parametrize(
    ("flag", "value", "cause"),
    [
        ("-o", "absent/out.png", "cannot be written"),
        ("-o", ".", "cannot be written"),
        ("-o", "out.txt", "must end in"),
        ("--report", "absent/run.html", "cannot be written"),
        ("--report", "run.txt", "must end in"),
        ("--prompts", "absent.txt", "cannot be read"),
        ("--prompts", "-", "has no prompts"),
        ("--batch-size", "2", "is for --prompts"),
        ("--image", "absent.png", "cannot be read"),
        ("--lora", "absent.safetensors:0.5", "no such file"),
        ("--lora", "someone/lora:nan", "not a scale"),
    ],
)
def test_a_bad_path_is_refused_before_the_download(loads, tmp_path, monkeypatch, flag, value, cause):
    monkeypatch.chdir(tmp_path)
    assert cause in refusal("m", flag, value)
    assert not loads and not list(tmp_path.iterdir())


def test_output_stays_text(capsys):
    terminal.out("[red]é\t\x1b]0;title\x07\x9b2J\r\n")
    assert capsys.readouterr().out == "[red]é\t\\x1b]0;title\\x07\\x9b2J\n"


def test_a_missing_extra_names_what_to_install(llama, monkeypatch):
    monkeypatch.delitem(sys.modules, "headrace.generation.images", raising=False)
    monkeypatch.setitem(sys.modules, "PIL", None)
    assert "pip install 'headrace[diffusers]'" in refusal(llama, "--image", "in.png")


def test_an_interrupt_that_comes_out_as_a_failed_import_is_quiet(monkeypatch):
    def from_pretrained(source):
        raise ImportError("Could not import module 'LlamaConfig'") from KeyboardInterrupt()

    monkeypatch.setitem(vars(headrace), "from_pretrained", from_pretrained)
    result = run("m")
    assert (result.exit_code, result.stderr.strip()) == (130, "")


def test_a_budget_that_is_too_small_is_one_message():
    assert "ram" in refusal(SMOL, "Hello", "--device", "cpu", "--ram", "1MB")


def test_what_a_language_model_cannot_take_is_refused(llama, tmp_path):
    assert "needs a prompt" in refusal(llama)
    assert "is empty" in refusal(llama, "")
    assert "context holds 64" in refusal(llama, "a" * 64)
    assert "--steps is for diffusion pipelines" in refusal(llama, "a", "--steps", 2)
    assert "cannot generate" in refusal(save(tmp_path / "encoder", tiny_model(transformers.BertModel)), "a")
    tiny_model().save_pretrained(tmp_path / "bare")
    assert "tokenizer" in refusal(tmp_path / "bare", "a")
    assert "absent" in refusal(tmp_path / "absent", "a")


@pytest.mark.parametrize("how", ["interrupt", "closed pipe"])
def test_an_interrupt_or_a_closed_pipe_is_quiet(tmp_path, how):
    if how == "interrupt" and sys.platform == "win32":
        pytest.skip("Windows sends Ctrl-C only to all the processes of a console")
    tiny_model(max_position_embeddings=10**5).save_pretrained(tmp_path)
    # Words with spaces between them: older versions of transformers hold text back until its word ends.
    words = {"a": 0} | {f"Ġw{index}": index for index in range(1, 28)}
    transformers.GPT2Tokenizer(vocab=words, merges=[]).save_pretrained(tmp_path)
    command = [*COMMAND, "run", tmp_path, "a", "--max-new-tokens=99999"]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job passes on "ignore".
    process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, previous)
    with process:
        assert process.stdout.read(1)
        if how == "interrupt":
            process.send_signal(signal.SIGINT)
        else:
            process.stdout.close()
        errors = process.stderr.read().decode()
    assert process.returncode == (130 if how == "interrupt" else 1)
    assert "Traceback" not in errors and "Error" not in errors


# Language models


def test_a_real_chat_model_answers_within_its_budget():
    result = run(SMOL, "What is the capital of France?", "--device", "cpu", "--ram", "150MB", "--max-new-tokens", 8)
    assert result.exit_code == 0 and result.stdout.startswith("The capital of France is Paris")
    closing = r"8 tokens in \S+ s, the first after \S+ s, \S+ tokens/s, (\S+) GB/s read, "
    closing += r"peak memory (\S+) GB, weights (\S+) GB RAM"
    read, process, peak = map(float, re.fullmatch(closing, result.stderr.splitlines()[-1]).groups())
    assert read > 0 and 0 < peak <= 0.15 < process
    assert "Loading" not in result.stderr and "Fetching" not in result.stderr


@pytest.mark.parametrize("generation", [{}, {"num_beams": 2}, {"repetition_penalty": 5.0}])
def test_the_generation_config_is_followed(tmp_path, generation):
    model = tiny_model()
    model.generation_config.update(max_new_tokens=12, **generation)
    assert answer(save(tmp_path, model), "abc") == continuation(model, "abc") + "\n"


def test_an_encoder_decoder_answers(tmp_path):
    torch.manual_seed(0)
    sizes = {"vocab_size": 28, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    model = transformers.T5ForConditionalGeneration(config).eval()
    assert answer(save(tmp_path, model), "abc", "--max-new-tokens", 12) == continuation(model, "abc") + "\n"


def test_an_answer_ends_with_the_context(llama):
    result = run(llama, "a" * 60)
    assert len(result.stdout.strip()) == 4 and "cut off" in result.stderr


def test_a_seed_repeats_a_sample(tmp_path):
    model = tiny_model()
    model.generation_config.update(do_sample=True, temperature=5.0, max_new_tokens=12)
    save(tmp_path, model)
    first, again, other = (answer(tmp_path, "a", "--seed", seed) for seed in (0, 0, 1))
    assert first == again != other


def test_a_chat_reads_its_turns_from_a_pipe(tmp_path):
    model = tiny_model()
    first = continuation(model, "u:hi|a:")
    second = continuation(model, f"u:hi|a:{first}|u:more|a:")
    said = answer(save(tmp_path, model, PLAIN_TEMPLATE), "--max-new-tokens", 12, stdin="hi\n\nmore")
    assert said == f"{first}\n{second}\n"


@pytest.mark.parametrize(
    ("template", "window", "computed"),
    [
        (PLAIN_TEMPLATE, None, "?|u:go|a:"),  # The last token of an answer is never fed back.
        (PLAIN_TEMPLATE, 4, "?|u:go|a:"),
        (FORGETFUL_TEMPLATE, None, "|u:go|a:"),
        (FORGETFUL_TEMPLATE, 4, "u:hi|a:??|u:go|a:"),
    ],
)
def test_a_chat_computes_only_what_its_cache_lacks(template, window, computed):
    model = tiny_model(transformers.MistralForCausalLM, sliding_window=window)
    model.generation_config.cache_implementation = "dynamic"
    conversation = Conversation(model, letter_tokenizer(template), max_new_tokens=12)
    first, second, lengths = [], [], []
    conversation.answer("hi", first.append, lambda count: None)
    model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
    conversation.answer("go", second.append, lambda count: None)

    remembered = "".join(first)[: 2 if template is FORGETFUL_TEMPLATE else None]
    assert lengths[0] == len(computed)
    assert "".join(second) == continuation(model, f"u:hi|a:{remembered}|u:go|a:")


# Adapters


def adapted(folder, alpha=4, **config):
    lora = peft.LoraConfig(r=2, lora_alpha=alpha, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = peft.get_peft_model(tiny_model(**config), lora)
    model.save_pretrained(folder)
    return model


def test_loras_are_applied_scaled_and_added_up(llama, tmp_path):
    full, double = continuation(adapted(tmp_path), "abc"), continuation(adapted(tmp_path / "double", 8), "abc")
    assert len({full, double, continuation(tiny_model(), "abc")}) == 3
    file = shutil.copy(tmp_path / "adapter_model.safetensors", tmp_path / "my:style.safetensors")
    common = (llama, "abc", "--max-new-tokens", 12)
    assert answer(*common, "--lora", tmp_path) == full + "\n"
    assert answer(*common, "--lora", f"{file}:2") == double + "\n"
    assert answer(*common, "--lora", file, "--lora", tmp_path) == double + "\n"


@pytest.mark.parametrize("fault", ["names", "targets", "shapes", "depth", "damage", "no config"])
def test_a_lora_that_does_not_fit_is_refused(llama, tmp_path, fault):
    adapted(tmp_path, **{"shapes": {"hidden_size": 16}, "depth": {"num_hidden_layers": 1}}.get(fault, {}))
    weights, config = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    if fault == "names":
        tensors = load(weights.read_bytes())  # Windows does not replace a file that is mapped.
        save_file({name.replace("layers", "blocks"): tensor for name, tensor in tensors.items()}, weights)
    elif fault == "targets":
        config.write_text(json.dumps(json.loads(config.read_text()) | {"target_modules": ["to_q"]}))
    elif fault == "damage":
        weights.write_bytes(weights.read_bytes()[:100])
    elif fault == "no config":
        config.unlink()
    for source in (tmp_path, weights):
        assert f"headrace: {source}: " in refusal(llama, "abc", "--lora", source)


# Pipelines


@pytest.fixture(scope="module")
def wan(tmp_path_factory):
    torch.manual_seed(0)
    text = {"vocab_size": 32, "d_model": 16, "d_ff": 16, "d_kv": 8, "num_layers": 1, "num_heads": 2}
    tokenizer = letter_tokenizer()
    tokenizer.pad_token = tokenizer.eos_token
    pipeline = diffusers.WanPipeline(
        tokenizer=tokenizer,
        text_encoder=transformers.UMT5EncoderModel(transformers.UMT5Config(**text)),
        vae=diffusers.AutoencoderKLWan(base_dim=3, dim_mult=[1, 1, 1, 1], num_res_blocks=1),
        scheduler=diffusers.FlowMatchEulerDiscreteScheduler(),
        transformer=diffusers.WanTransformer3DModel(
            num_attention_heads=2, attention_head_dim=12, text_dim=16, ffn_dim=16, num_layers=2, rope_max_seq_len=32
        ),
    )
    folder = tmp_path_factory.mktemp("wan")
    pipeline.save_pretrained(folder)
    return folder, "abc", "--steps", 2, "--width", 16, "--height", 32, "--seed", 0


def test_pipeline_without_a_prompt_draws_what_the_plain_one_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "output.png").write_text("precious")
    result = run(DDPM, "--steps", 2, "--seed", 1, "--device", "cpu")
    assert result.stdout == "output-2.png\n" and re.match(
        r"2 steps in \S+ s, \S+ s/step", result.stderr.splitlines()[-1]
    )
    plain = diffusers.DDPMPipeline.from_pretrained(DDPM)(num_inference_steps=2, generator=torch.manual_seed(1))
    assert Image.open("output-2.png").tobytes() == plain.images[0].tobytes()


@pytest.mark.parametrize("name", ["out.mp4", "out.gif"])
def test_pipeline_writes_a_video(wan, tmp_path, name):
    answer(*wan, "--frames", 5, "-o", tmp_path / name)
    assert [frame.shape[:2] for frame in imageio.v2.mimread(tmp_path / name)] == [(32, 16)] * 5


def test_pipeline_refuses_what_it_cannot_take(wan, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "needs a prompt" in refusal(wan[0])
    assert "name of the video" in refusal(*wan, "-o", "out.png")
    assert "for language models" in refusal(*wan, "--max-new-tokens", 1)
    assert "takes no prompt" in refusal(DDPM, "a cat")
    assert "takes no --width" in refusal(DDPM, "--width", 64)
    assert "takes no LoRA" in refusal(DDPM, "--lora", tmp_path)
    assert "name of the image" in refusal(DDPM, "-o", "out.mp4")
    assert not list(tmp_path.iterdir())


def test_pipeline_lora_is_scaled_or_refused(wan, tmp_path):
    def lora(module):
        tensors = {f"{module}.lora_A.weight": torch.randn(2, 24), f"{module}.lora_B.weight": torch.randn(24, 2)}
        save_file(tensors, tmp_path / f"{module}.safetensors")
        return tmp_path / f"{module}.safetensors"

    def picture(*arguments):
        answer(*common, *arguments)
        return Image.open(tmp_path / "out.png").tobytes()

    common = (*wan, "--frames", 1, "-o", tmp_path / "out.png")
    fitting = lora("transformer.blocks.0.attn1.to_v")
    assert picture() == picture("--lora", f"{fitting}:0") != picture("--lora", fitting)
    for module in ("unet.mid_block.to_v", "transformer.blocks.0.absent"):
        assert f"headrace: {tmp_path}" in refusal(*common, "--lora", lora(module))
