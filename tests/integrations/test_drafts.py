"""`draft=`: speculative decoding inside the budget."""

import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import transformers
from helpers import budgets, same, size_of

import headrace
from headrace.integrations.transformers.pacing import Pace, Round

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
IDS = torch.tensor([[1, 5, 9, 3]])


def llama(layers, **config):
    """The first layer decides most, so that a model's first layer is a fair draft for it."""
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**SIZES | config, num_hidden_layers=layers, eos_token_id=None)
    model = transformers.LlamaForCausalLM(config).eval()
    with torch.no_grad():
        model.lm_head.weight *= 40
        for layer in model.model.layers[1:]:
            layer.self_attn.o_proj.weight *= 0.1
    return model


@pytest.fixture(scope="module")
def plain():
    return llama(8)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, plain):
    folder, draft = tmp_path_factory.mktemp("drafts"), llama(1)
    draft.load_state_dict(plain.state_dict(), strict=False)
    plain.save_pretrained(folder / "big")
    draft.save_pretrained(folder / "small")
    return folder


@pytest.fixture
def load(device, folder, plain):
    def load(draft=folder / "small", source=folder / "big", **options):
        options = budgets(device, size_of(plain) // 2) | options
        return headrace.from_pretrained(source, draft=draft, **options)

    return load


def passes(model, *args, **kwargs):
    """What `generate` returns, and how many passes of the big model that took."""
    calls = []
    with model.register_forward_hook(lambda *_: calls.append(1)):
        return model.generate(*args, **{"max_new_tokens": 24} | kwargs), len(calls)


@pytest.mark.parametrize("loaded", [False, True])
def test_generate_drafts_inside_the_budget(device, load, plain, folder, loaded):
    small = transformers.LlamaForCausalLM.from_pretrained(folder / "small")
    expected = plain.generate(IDS, max_new_tokens=24, assistant_model=small)
    model = load(small) if loaded else load()
    tokens, count = passes(model, IDS.to(device))
    same(tokens.cpu(), expected)
    assert count < 24
    stats = headrace.handle(model).stats()
    assert max(stats.peak_ram_bytes, stats.peak_vram_bytes) <= size_of(plain) // 2
    on_disk = {name.startswith("draft") for name, tiers in stats.bytes_by_module.items() if tiers["disk"]}
    assert on_disk == {False}


@pytest.mark.parametrize(
    "arguments",
    [
        {"input_ids": IDS.repeat(2, 1)},
        {"input_ids": IDS, "num_beams": 2},
        {"input_ids": IDS, "use_cache": False},
        {"input_ids": IDS, "cache_implementation": "static"},
        {"input_ids": IDS, "assistant_model": None},
        {"input_ids": IDS, "generation_config": transformers.GenerationConfig(num_beams=2)},
        {"inputs_embeds": torch.ones(1, 3, 128)},
    ],
)
def test_a_call_that_cannot_be_assisted_runs_without_the_draft(load, plain, arguments):
    tokens, count = passes(load(), **arguments, max_new_tokens=6)
    same(tokens, plain.generate(**arguments, max_new_tokens=6))
    assert count == 6


def test_a_cache_is_continued(load, plain):
    model = load()
    first = model.generate(IDS, max_new_tokens=5, return_dict_in_generate=True)
    cache = {name: value for name, value in first.items() if name != "sequences"}
    same(model.generate(first.sequences, max_new_tokens=5, **cache), plain.generate(IDS, max_new_tokens=10))


def test_a_fixed_length_makes_sampling_repeatable(load):
    model, samples = load(), []
    for _ in range(2):
        torch.manual_seed(1)
        samples.append(passes(model, IDS, do_sample=True, temperature=3.0, num_assistant_tokens=3))
    same(*samples)
    assert 6 <= samples[0][1] < 24


def test_stream_leaves_the_draft_alone(load, plain):
    same(load(stream="*.mlp").generate(IDS, max_new_tokens=4), plain.generate(IDS, max_new_tokens=4))


def test_the_model_stays_an_ordinary_one(load, plain, tmp_path):
    model, expected = load(), plain.generate(IDS, max_new_tokens=4)
    assert inspect.signature(model.generate) == inspect.signature(plain.generate)
    assert model.state_dict().keys() == plain.state_dict().keys()
    model.save_pretrained(tmp_path)
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), headrace.from_pretrained(tmp_path)]
    headrace.handle(model).remove()
    for each in (model, *others):
        assert type(each) is type(plain)
        same(each.generate(IDS, max_new_tokens=4), expected)


def test_deleting_the_model_frees_the_draft_too(load):
    model = load()
    handle, reference = headrace.handle(model), weakref.ref(model)
    gc.disable()
    try:
        model.generate(IDS, max_new_tokens=8)
        del model
        assert reference() is None and handle.stats().ram_bytes == 0
    finally:
        gc.enable()


def test_what_cannot_draft_is_refused_before_the_weights_are_needed(load, plain, tmp_path):
    plain.config.save_pretrained(tmp_path)
    small = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 1}
    for draft, reason in [
        (llama(1, vocab_size=65), "vocabulary has 65"),
        (llama(1).model, "not a causal language model"),
        (transformers.MambaForCausalLM(transformers.MambaConfig(**small)), "keeps a state"),
        (True, "not a bool"),
    ]:
        with pytest.raises(headrace.HeadraceError, match=reason):
            load(draft, tmp_path)
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(headrace.HeadraceError, match="diffusion pipeline"):
        load(source=tmp_path)


def test_another_tokenizer_of_the_same_size_is_refused(load, tmp_path):
    for name in ("abc", "xyz"):
        transformers.GPT2Tokenizer(vocab={c: at for at, c in enumerate(name)}, merges=[]).save_pretrained(
            tmp_path / name
        )
    with pytest.raises(headrace.HeadraceError, match="another vocabulary"):
        load(tmp_path / "abc", tmp_path / "xyz")


def test_a_draft_that_is_too_big_names_the_budget_that_works(load, folder):
    with pytest.raises(headrace.BudgetError, match="includes the draft") as refusal:
        load(folder / "big")
    assert passes(load(folder / "big", ram=refusal.value.minimum), IDS, num_assistant_tokens=5)[1] == 4


def test_the_length_follows_cost_and_acceptance():
    def length(check_seconds, accepted, per_token=0.0):
        pace = Pace()
        for drafted in [4, 6] * 10:
            pace.record(Round([0.9] * drafted, accepted, 0.01 * drafted, check_seconds + per_token * drafted))
        return next(count for count in range(1, 99) if not pace.worth_another([0.9] * count))

    assert length(3.0, 3) > length(0.3, 3) > length(0.03, 3)
    assert length(0.3, 3) > length(0.3, 1) > length(0.3, 0) == 1
    assert length(0.3, 3) > length(0.05, 3, per_token=0.05)
