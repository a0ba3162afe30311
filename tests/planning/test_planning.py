"""The pure parts: sizes, the planner, and the forecast of the order."""

import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from headrace import BudgetError, OptionError
from headrace.planning.order import Order
from headrace.planning.plan import BlockSize, Tier, WeightSize
from headrace.planning.planner import Planner
from headrace.planning.sizes import format_size, parse_size

MB = 1 << 20


@pytest.mark.parametrize(
    ("value", "nbytes"),
    [
        (5, 5),
        (1.5e9, 1_500_000_000),
        ("8GB", 8 * 10**9),
        (" 7.5 GiB ", 15 * 2**29),
        ("8g", 8 * 10**9),
        ("1.1gb", 1_100_000_000),
        ("512Mi", 512 * MB),
        ("1e9", 10**9),
        ("1,000,000", 10**6),
        ("12 bytes", 12),
        ("50%", 500),
    ],
)
def test_sizes(value, nbytes):
    assert parse_size("ram", value).of(1000) == nbytes


@pytest.mark.parametrize("value", ["", "GB", "-1GB", "1,5GB", "1,024MB", "8 gigs", "150%", -1, True, float("nan"), [1]])
def test_bad_sizes(value):
    with pytest.raises(OptionError, match="ram="):
        parse_size("ram", value)


@given(st.integers(0, 10**13))
def test_a_printed_size_is_enough(nbytes):
    assert nbytes <= parse_size("ram", format_size(nbytes)).nbytes <= nbytes * 1.011


def planner_for(sizes, **options):
    blocks = [
        BlockSize(f"b{at}", [WeightSize(f"b{at}.{n}", size, size, size + 4096) for n, size in enumerate(weights)])
        for at, weights in enumerate(sizes)
    ]
    return Planner(blocks, {"": 1000}, **options)


MODELS = st.lists(st.lists(st.integers(MB // 16, 40 * MB), min_size=1, max_size=3), min_size=1, max_size=40)


@given(MODELS, st.floats(0, 1.2), st.floats(0, 1.2), st.booleans())
def test_budgets_are_kept_and_filled(sizes, vram_share, ram_share, one_memory):
    planner, total = planner_for(sizes, one_memory=one_memory), sum(map(sum, sizes))
    budgets = {Tier.VRAM: planner.least_on_device() + int(vram_share * total)}
    if not one_memory:
        budgets[Tier.RAM] = planner.least_in_ram(budgets) + int(ram_share * total)
    plan = planner.plan("gpu", budgets)
    weights = [weight for block in plan.blocks for weight in block.weights]
    for tier, budget in budgets.items():
        used = plan.bytes_in_use(tier) + (sum(plan.rings[Tier.RAM]) if one_memory else 0)
        assert used <= budget
        below = [each for each in weights if plan.tiers[each.name] not in (Tier.VRAM, tier)]
        assert one_memory or all(used + each.nbytes > budget for each in below)
    for block in plan.blocks:
        for tier, rings in plan.rings.items():
            passing = [each for each in block.weights if plan.tiers[each.name] not in (Tier.VRAM, tier)]
            assert sum(each.in_ring for each in passing) <= rings.ordered


@given(MODELS)
def test_the_least_budget_is_exact(sizes):
    planner = planner_for(sizes)
    least = planner.least_on_device()
    assert planner.plan("cpu", {Tier.RAM: least}).bytes_in_use(Tier.RAM) <= least
    with pytest.raises(BudgetError) as caught:
        planner.plan("cpu", {Tier.RAM: least - 1})
    assert caught.value.minimum == least


@pytest.mark.parametrize("share", [0.15, 0.3, 0.5, 0.7, 0.9])
def test_resident_blocks_are_spread_evenly(share):
    plan = planner_for([[32 * MB]] * 100).plan("cpu", {Tier.RAM: int(share * 3200 * MB)})
    held = [tier is Tier.RAM for tier in plan.tiers.values()]
    rarer = min(sum(held), 100 - sum(held))
    assert max(len(list(run)) for _, run in itertools.groupby(held)) <= 2 * 100 / rarer


def test_a_larger_budget_only_adds():
    planner = planner_for([[200 * MB]] + [[32 * MB]] * 60)
    plans = [planner.plan("cpu", {Tier.RAM: budget * MB}) for budget in range(400, 2200, 100)]
    held = [{name for name, tier in plan.tiers.items() if tier is Tier.RAM} for plan in plans]
    assert all(smaller < larger for smaller, larger in itertools.pairwise(held))
    assert "b0.0" in held[0]
    assert plans[0].rings[Tier.RAM].ordered < 200 * MB


def test_more_ram_never_makes_a_gpu_read_more():
    planner = planner_for([[34 * MB, 8 * MB, 8 * MB, 34 * MB]] * 32)
    budgets = ({Tier.VRAM: 1000 * MB, Tier.RAM: ram * MB} for ram in range(600, 2400, 50))
    reads = [planner.plan("cuda", each).disk_bytes_per_pass for each in budgets]
    assert reads == sorted(reads, reverse=True) and reads[0] > reads[-1] == 0


@given(st.lists(st.integers(0, 7), min_size=2, max_size=12))
def test_any_order_that_repeats_is_foreseen(cycle):
    order = Order(range(8))
    for item in cycle * 12:
        order.see(item)
    assert all(order.see(item) for item in cycle * 2)
    assert next(order.upcoming()) == cycle[0]


def test_the_history_stays_bounded():
    order = Order(range(4))
    wrong = sum(not order.see(at % 4) for at in range(50_000))
    assert len(order.seen) < 10_000
    assert wrong < 20
