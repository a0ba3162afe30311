"""`draft=`: speculative decoding inside the budget."""

import copy
import gc
import inspect
import pickle
import random
import weakref
from unittest import mock

import peft
import pytest
import torch
import transformers
from helpers import budgets, same, size_of
from safetensors.torch import load_file, save_file
from server.serving import LINEAR, tiny

import headrace
from headrace.integrations.transformers.drafting import guessing
from headrace.integrations.transformers.drafting.generate import REPEATABLE
from headrace.integrations.transformers.drafting.guessing import Guess
from headrace.integrations.transformers.drafting.lookup import longest_match
from headrace.integrations.transformers.drafting.pacing import GRADES, REMEMBERED, Pace, Round

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
IDS = torch.tensor([[1, 5, 9, 3]])
FIXED = {"num_assistant_tokens": 4}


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


@pytest.mark.parametrize("kind", ["folder", "loaded", "self", "lookup"])
def test_generate_drafts_inside_the_budget(device, load, plain, folder, kind):
    small = transformers.LlamaForCausalLM.from_pretrained(folder / "small")
    model = load({"folder": folder / "small", "loaded": small}.get(kind, kind))
    prompt = plain.generate(IDS, max_new_tokens=20) if kind == "lookup" else IDS  # By then it repeats itself.
    tokens, count = passes(model, prompt.to(device), max_new_tokens=8, **REPEATABLE)
    same(tokens.cpu(), plain.generate(prompt, max_new_tokens=8))
    assert count < 8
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
        {"input_ids": IDS, "attention_mask": torch.tensor([[0, 1, 1, 1]])},
        {"inputs_embeds": torch.ones(1, 3, 128)},
    ],
)
def test_a_call_that_cannot_be_assisted_runs_without_the_draft(load, plain, arguments):
    tokens, count = passes(load(), **arguments, max_new_tokens=6)
    same(tokens, plain.generate(**arguments, max_new_tokens=6))
    assert count == 6


@pytest.mark.parametrize("count", ["4", -1, 2.5])
def test_a_number_of_guesses_that_is_no_count_is_refused(load, count):
    with pytest.raises(headrace.OptionError, match="num_assistant_tokens must be a whole number"):
        load().generate(IDS, max_new_tokens=4, num_assistant_tokens=count)


class Witness:
    """A logits processor, a stopping criterion and a streamer, which note all that they are shown."""

    def __init__(self):
        self.seen = []

    def process(self, input_ids, scores):
        self.seen.append(("process", input_ids.tolist()))
        return scores.index_fill(1, torch.tensor([len(self.seen) % 64]), -torch.inf)

    def stop(self, input_ids, scores, **_):
        self.seen.append(("stop", input_ids.tolist(), len(scores)))
        return torch.tensor([input_ids.shape[1] == 21])

    def put(self, tokens):
        self.seen.append(("put", tokens.tolist()))

    def end(self):
        self.seen.append("end")


def test_a_sampled_call_goes_just_as_without_a_draft_and_its_cache_is_continued(load, plain):
    def run(model):
        torch.manual_seed(1)
        witness, settings = Witness(), {"do_sample": True, "temperature": 9.0, "top_p": 0.9, "repetition_penalty": 1.1}
        hooks = {"logits_processor": [witness.process], "stopping_criteria": [witness.stop], "streamer": witness}
        output, count = passes(
            model, IDS, **settings, **hooks, **FIXED, output_scores=True, return_dict_in_generate=True
        )
        cache = {name: value for name, value in output.items() if name not in ("sequences", "scores")}
        more, later = passes(model, output.sequences, **settings, **cache, **FIXED, max_new_tokens=8)
        return (witness.seen, more.tolist()), torch.cat(output.scores), count + later

    (got, scores, count), (expected, plain_scores, plain_count) = run(load("self")), run(plain)
    assert got == expected and count < plain_count / 2
    torch.testing.assert_close(scores, plain_scores, atol=1e-3, rtol=1e-3)


def copied_bytes(model):
    return headrace.handle(model).plan.bytes_by_tier("draft")["ram"]


def test_the_copy_follows_the_budget(load, plain, folder, caplog):
    model, expected = load("self", ram=2 * size_of(plain)), plain.generate(IDS, max_new_tokens=6)
    with pytest.raises(headrace.BudgetError, match="includes the draft") as refusal:
        load("self", ram=size_of(plain) // 8)
    least, sizes, counts = refusal.value.minimum, [], []
    for budget in (2 * size_of(plain), least * 7 // 8, least, size_of(plain) * 3 // 4, 2 * size_of(plain)):
        headrace.handle(model).resize(ram=budget)
        tokens, count = passes(model, IDS, max_new_tokens=6, **FIXED)
        same(tokens, expected)
        sizes.append(copied_bytes(model))
        counts.append(count)
    assert sizes[2] > sizes[3] > 0 == sizes[0] == sizes[1] == sizes[4] and "The draft rests" in caplog.text
    assert [count < 6 for count in counts] == [False, False, True, True, False]


def test_a_plan_counts_the_draft(load, plain, folder):
    for draft in ("self", folder / "small"):
        forecast = headrace.plan(folder / "big", draft=draft, ram=size_of(plain) // 2, device="cpu", disk_speed="1GB/s")
        assert forecast.bytes_by_tier("draft")["ram"] == copied_bytes(load(draft)) > 0
        assert forecast.components["draft"].disk_bytes_per_pass == 0 and "take turns" not in str(forecast)


def test_guessing_reads_nothing(load):
    model = load("self")
    model.generate(IDS, max_new_tokens=3, **FIXED)
    handle = headrace.handle(model)
    before, (_, count) = handle.stats().bytes_read, passes(model, IDS, max_new_tokens=16, **FIXED)
    assert handle.stats().bytes_read - before < (count + 1) * 1.05 * handle.plan.disk_bytes_per_pass


def test_the_copy_follows_edits_and_adapters(load, plain):
    def changed(model):
        with torch.no_grad():
            for layer in model.model.layers:
                layer.mlp.down_proj.weight.mul_(-3)
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["up_proj"], init_lora_weights=False))

    model = load("self")
    model.generate(IDS, max_new_tokens=3)
    wrapped = changed(model)
    with model.register_forward_hook(lambda *_: calls.append(1)), torch.no_grad():
        calls = []
        tokens = wrapped.generate(IDS, max_new_tokens=16, **FIXED)
    same(tokens, changed(copy.deepcopy(plain)).generate(IDS, max_new_tokens=16))
    assert len(calls) <= 8


def test_a_copy_is_made_of_eight_bits_but_not_of_four(load, plain):
    options = {"ram": size_of(plain) // 4, "storage_dtype": "int8"}
    tokens, count = passes(load("self", **options), IDS, max_new_tokens=8, **FIXED)
    same(tokens, load(None, **options).generate(IDS, max_new_tokens=8))
    assert count < 8
    with pytest.raises(headrace.OptionError, match="so few bits"):
        load("self", ram=size_of(plain) // 8, storage_dtype="int4")


def test_a_sparse_model_shares_its_experts(tmp_path):
    sizes = {"hidden_size": 128, "moe_intermediate_size": 128, "initializer_range": 0.1}
    (plain := tiny("Qwen3Moe", **sizes, num_experts=4, num_experts_per_tok=2)).save_pretrained(tmp_path)
    model = headrace.from_pretrained(tmp_path, draft="self", ram="min", device="cpu")
    tokens, count = passes(model, IDS, max_new_tokens=8, **FIXED)
    same(tokens, plain.generate(IDS, max_new_tokens=8))
    assert count < 8 and 0 < copied_bytes(model) < size_of(plain.model.layers[0].mlp) // 8


RECURRENT = LINEAR | {"num_hidden_layers": 2, "hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.1}
rolls_back = pytest.mark.skipif(
    not hasattr(transformers.Cache, "get_recurrent_states_to_keep"), reason="This transformers cannot."
)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        pytest.param("Qwen3_5", RECURRENT, marks=rolls_back),
        pytest.param("Mamba", {"hidden_size": 128, "initializer_range": 0.1}, marks=rolls_back),
        ("Mistral", {"sliding_window": 3, "hidden_size": 128, "intermediate_size": 256, "initializer_range": 0.1}),
    ],
)
def test_rejected_tokens_leave_no_trace_in_a_state(tmp_path, kind, config):
    (plain := tiny(kind, **config)).save_pretrained(tmp_path)
    model = headrace.from_pretrained(tmp_path, draft="self", ram="min", device="cpu")
    luck = random.Random(0)
    settings = {"max_new_tokens": 14, "output_logits": True, "return_dict_in_generate": True}
    with mock.patch.object(guessing, "Guess", lambda token, grade: Guess(token if luck.random() < 0.7 else 7, grade)):
        output, count = passes(model, IDS, **settings, **FIXED)
    torch.testing.assert_close(output.logits, plain.generate(IDS, **settings).logits, atol=1e-3, rtol=1e-3)
    assert 4 < count < 14


@rolls_back
def test_a_prediction_head_guesses_as_transformers_own_does(tmp_path):
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "head_dim": 16}
    longer = tiny("Glm4Moe", **experts, hidden_size=128, num_hidden_layers=3)
    longer.save_pretrained(tmp_path)
    longer.config.num_hidden_layers = 2
    longer.config.save_pretrained(tmp_path)
    layer, tensors = "model.layers.2.", load_file(tmp_path / "model.safetensors")
    tensors |= {f"{layer}{name}.weight": torch.rand(128) for name in ("enorm", "hnorm", "shared_head.norm")}
    save_file(tensors | {f"{layer}eh_proj.weight": torch.randn(128, 256)}, tmp_path / "model.safetensors")

    def checked(model, **settings):
        seen = []
        with model.model.register_forward_pre_hook(lambda *call: seen.append(call[2]["input_ids"]), with_kwargs=True):
            return model.generate(IDS, max_new_tokens=8, **settings), seen[:5]

    with mock.patch.object(type(longer), "_keys_to_ignore_on_load_unexpected", [r"model\.layers\.2.*"]):
        model = headrace.from_pretrained(tmp_path, draft="mtp", ram="min", device="cpu")
        same(checked(model, num_assistant_tokens=1), checked(type(longer).from_pretrained(tmp_path), use_mtp=True))


@rolls_back
def test_the_head_of_qwen_3_5_is_found(tmp_path, load):
    with pytest.raises(headrace.OptionError, match="no prediction head"):
        load("mtp")
    (plain := tiny("Qwen3_5", **RECURRENT)).save_pretrained(tmp_path)
    with pytest.raises(headrace.OptionError, match="no prediction head"):
        load("mtp", tmp_path)
    head = {f"layers.0.{name}": value for name, value in plain.model.layers[1].state_dict().items()}
    head |= {f"{name}.weight": torch.zeros(128) for name in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    head["fc.weight"] = torch.eye(128, 256)
    tensors = load_file(tmp_path / "model.safetensors") | {f"mtp.{name}": value for name, value in head.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    model = load("mtp", tmp_path, ram="min")
    same(model.generate(IDS, max_new_tokens=6, **FIXED), plain.generate(IDS, max_new_tokens=6))
    assert copied_bytes(model) >= sum(value.nbytes for value in head.values())


def test_lookup_finds_the_latest_of_the_longest_matches():
    chance = random.Random(0)
    for _ in range(200):
        tokens = [chance.randrange(3) for _ in range(chance.randrange(1, 20))]
        runs = [(size, end) for end in range(len(tokens)) for size in range(1, end + 1)]
        matches = [(size, end) for size, end in runs if tokens[end - size : end] == tokens[-size:]]
        assert longest_match(tokens) == max(matches, default=(0, 0))[::-1]


def test_stream_leaves_the_draft_alone(load, plain):
    same(load(stream="*.mlp").generate(IDS, max_new_tokens=4), plain.generate(IDS, max_new_tokens=4))


def test_the_model_stays_an_ordinary_one(load, plain, tmp_path):
    model, expected = load("self"), plain.generate(IDS, max_new_tokens=4)
    assert inspect.signature(model.generate) == inspect.signature(plain.generate)
    assert model.state_dict().keys() == plain.state_dict().keys()
    model.save_pretrained(tmp_path)
    others = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), headrace.from_pretrained(tmp_path)]
    headrace.handle(model).remove()
    for ordinary in (model, *others):
        assert type(ordinary) is type(plain)
        same(ordinary.generate(IDS, max_new_tokens=4), expected)


@pytest.mark.parametrize("options", [{}, {"draft": "self"}])
def test_deleting_the_model_frees_the_draft_too(load, options):
    gc.disable()
    try:
        model = load(**options)
        handle, reference = headrace.handle(model), weakref.ref(model)
        model.generate(IDS, max_new_tokens=4)
        del model
        assert reference() is None and handle.stats().ram_bytes == 0
    finally:
        gc.enable()


def test_what_cannot_draft_is_refused_before_the_weights_are_needed(load, plain, tmp_path):
    plain.config.save_pretrained(tmp_path)
    small = {"vocab_size": 64, "hidden_size": 16, "num_hidden_layers": 2}
    for draft, reason in [
        (llama(1, vocab_size=65), "vocabulary has 65"),
        (llama(1).model, "not a causal language model"),
        (transformers.RwkvForCausalLM(transformers.RwkvConfig(**small)), "keeps a state"),
        (True, "not a bool"),
        ("./slef", "takes 'lookup', 'self', 'mtp' or a model"),
    ]:
        with pytest.raises(headrace.HeadraceError, match=reason):
            load(draft, tmp_path)
    (tmp_path / "model_index.json").write_text("{}")
    with pytest.raises(headrace.HeadraceError, match="diffusion pipeline"):
        load(source=tmp_path)


@pytest.mark.parametrize(("size", "draft_size"), [(401, 400), (400, 401)])
def test_vocabularies_may_differ_in_their_padding(tmp_path, size, draft_size):
    (plain := llama(1, vocab_size=size)).save_pretrained(tmp_path)
    draft = copy.deepcopy(plain)
    draft.resize_token_embeddings(draft_size, mean_resizing=False)
    model = headrace.from_pretrained(tmp_path, draft=draft, device="cpu")
    prompt, settings = torch.tensor([[size - 1, 5, 9, 3]]), {"do_sample": True, "repetition_penalty": 1.1}
    torch.manual_seed(0)
    tokens, count = passes(model, prompt, max_new_tokens=8, **settings, **FIXED)
    torch.manual_seed(0)
    same(tokens, plain.generate(prompt, max_new_tokens=8, **settings))
    assert count < 8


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
    assert passes(load(folder / "big", ram=refusal.value.minimum), IDS, max_new_tokens=7, **FIXED)[1] == 3


def paced(acceptance, guess_seconds, check_seconds, per_token=0.0, rounds=3 * REMEMBERED):
    """The number of guesses in each round, for a draft that is always sure, and right so often."""
    pace, luck, lengths, grade = Pace(), random.Random(0), [], GRADES - 1
    for _ in range(rounds):
        length = 0
        while length < 31 and not pace.needs_plain_pass and pace.worth_guessing(pace.chance(grade) ** length):
            length += 1
        accepted = next((at for at in range(length) if luck.random() > acceptance), length)
        pace.record(Round([grade] * length, accepted, length and guess_seconds, check_seconds + per_token * length))
        lengths.append(length)
    return lengths[REMEMBERED:]


def test_the_length_follows_cost_and_acceptance():
    assert sum(paced(0.9, 0.01, 3.0)) > sum(paced(0.9, 0.01, 0.1)) > sum(paced(0.9, 0.01, 0.02)) > 0
    assert sum(paced(0.9, 0.01, 0.3)) > sum(paced(0.5, 0.01, 0.3)) > sum(paced(0.1, 0.01, 0.3))


def test_a_draft_that_does_not_pay_stops_and_tries_again():
    lengths = paced(0.7, 0.03, 0.1, per_token=0.08)  # As with experts, each token calls for more of the model.
    assert 0 < sum(map(bool, lengths)) < len(lengths) / 10
