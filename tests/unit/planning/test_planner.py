import dataclasses
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fastoffload._planning.arrays import GRADIENT, STATE, Array
from fastoffload._planning.hardware import CARDS
from fastoffload._planning.layout import Seat, TensorSpec, Tier
from fastoffload._planning.owners import assign_owners
from fastoffload._planning.planner import Budget, DoesNotFit, make_plan, tuned, with_buckets
from fastoffload._planning.summary import swap_written_per_step
from fastoffload._planning.traffic import Links, Speeds, Traffic, step_seconds
from fastoffload._sizes import GIB, KIB, MIB
from fastoffload._store.move import _in_order


@st.composite
def models(draw):
    specs, block = [], 0
    for _ in range(draw(st.integers(1, 25))):
        block += draw(st.booleans())
        has_grad, has_state = draw(st.sampled_from([(False, False), (True, False), (True, True)]))
        count, itemsize = draw(st.integers(0, 50_000)), draw(st.sampled_from([2, 4]))
        rule = draw(st.sampled_from(["adam", "adam_8bit"])) if has_state else None
        keeps_master, has_carry = (itemsize == 2 and draw(st.booleans()) for _ in range(2))
        specs.append(TensorSpec(count, itemsize, block, has_grad, rule, keeps_master, has_carry))
    return specs


budgets = st.builds(
    Budget,
    device=st.none() | st.integers(0, 8 * MIB),
    host=st.integers(0, 8 * MIB),
    can_swap=st.booleans(),
    staging_buffer_nbytes=st.sampled_from([32 * KIB, 256 * KIB]),
    worker_count=st.integers(1, 16),
    filling=st.sampled_from([(), GRADIENT, (*GRADIENT, *STATE)]),
    state_share=st.sampled_from([0, 0.25]),
    peer_nbytes=st.sampled_from([0, 200 * KIB, 2 * MIB]),
    stream_nbytes=st.sampled_from([0, 256 * KIB]),
    has_half_buckets=st.booleans(),
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(models(), budgets)
def test_every_array_has_one_home_within_budget_and_refusals_name_enough(tensors, budget):
    for _ in range(3):  # The device may be short, and then RAM.
        try:
            plan = make_plan(tensors, budget)
            break
        except DoesNotFit as short:
            field = "device" if short.tier is Tier.DEVICE else "host"
            assert short.needed > getattr(budget, field)
            budget = dataclasses.replace(budget, **{field: short.needed})
    else:
        pytest.fail("the budget that a refusal named was refused too")

    for tensor, tiers in zip(tensors, plan.tiers, strict=True):
        assert set(tiers) == {array for array in Array if tensor.nbytes(array)}
    assert plan.total_nbytes(Tier.HOST) <= budget.host
    assert budget.device is None or plan.total_nbytes(Tier.DEVICE) <= budget.device
    assert budget.can_swap or plan.total_nbytes(Tier.SWAP) == 0
    assert plan.staging_nbytes >= budget.staging_buffer_nbytes
    for block in {tensor.block for tensor in tensors}:
        members = [pair for pair in zip(tensors, plan.tiers, strict=True) if pair[0].block == block]
        resident = {tiers[Array.WEIGHT] is Tier.DEVICE for _, tiers in members}
        assert len(resident) == 1
        assert (
            True in resident
            or sum(t.nbytes(Array.WEIGHT) for t, _ in members) <= plan.prefetch_nbytes
        )


def opt_13b():
    width = 5120
    layer = [width * width] * 4 + [4 * width * width] * 2 + [width] * 9 + [4 * width]
    blocks = [[50272 * width], [2050 * width], [width] * 2, *[layer] * 40]
    return [
        TensorSpec(n, 2, index, True, "adam") for index, block in enumerate(blocks) for n in block
    ]


def test_opt_13b_fills_the_gpu_and_ram_and_swaps_only_the_last_state():
    tensors = opt_13b()
    assert sum(tensor.count for tensor in tensors) == 12_853_473_280
    plan = make_plan(tensors, Budget(30 * GIB, 112 * GIB, True, 8 * MIB, 15))

    least = 14 * 12_853_473_280 - 142 * GIB
    assert least < plan.total_nbytes(Tier.SWAP) < least + 1.4 * GIB  # Buffers and checksums.
    assert plan.stored_nbytes(Tier.SWAP, *STATE) == swap_written_per_step(plan)
    assert plan.stored_nbytes(Tier.SWAP, Array.WEIGHT, Array.GRAD) == 0
    assert {tiers[Array.WEIGHT] for tiers in plan.tiers} == {Tier.DEVICE}
    assert plan.prefetch_nbytes == 0
    swapped = [
        t.block for t, tiers in zip(tensors, plan.tiers, strict=True) if Tier.SWAP in tiers.values()
    ]
    assert min(swapped) > 30


def test_resident_layers_are_spread_over_the_model():
    tensors = opt_13b()
    plan = make_plan(tensors, Budget(15 * GIB, 200 * GIB, False, 8 * MIB, 15))
    pairs = zip(tensors, plan.tiers, strict=True)
    resident = {tensor.block for tensor, tiers in pairs if tiers[Array.WEIGHT] is Tier.DEVICE}
    assert all(resident & {block, block + 1} for block in range(3, 41))


def test_the_gpu_holds_more_state_of_its_layers_the_slower_that_pcie_is():
    def planned(link):
        speeds = Speeds(link=link)
        budget = Budget(27 * GIB, 200 * GIB, False, 8 * MIB, 15, micro_batches=1, speeds=speeds)
        budget = tuned(opt_13b(), budget, [Seat()], 0)
        plain = make_plan(opt_13b(), dataclasses.replace(budget, state_share=0))
        plan = make_plan(opt_13b(), budget)
        assert step_seconds(plan, speeds, 1) <= step_seconds(plain, speeds, 1)
        large = (tiers for t, tiers in zip(opt_13b(), plan.tiers, strict=True) if t.count > MIB)
        for tiers in large:
            assert tiers[Array.STATE_0] is Tier.HOST or tiers[Array.WEIGHT] is Tier.DEVICE
        return plan.stored_nbytes(Tier.DEVICE, *STATE)

    assert planned(24) > planned(45) + GIB > planned(90) + 2 * GIB


def test_an_embedding_stays_on_the_gpu_so_that_the_buffers_need_only_hold_layers():
    embedding, layer = 500 * MIB, 200 * MIB
    counts = [embedding, *[layer] * 32, embedding]
    tensors = [TensorSpec(count, 2, block, True, "adam") for block, count in enumerate(counts)]
    roomy, tight = (
        make_plan(tensors, Budget(room * GIB, 200 * GIB, False, 8 * MIB, 15)) for room in (8, 4)
    )
    assert roomy.tiers[0][Array.WEIGHT] is roomy.tiers[-1][Array.WEIGHT] is Tier.DEVICE
    assert roomy.prefetch_nbytes == 3 * 2 * layer
    assert tight.prefetch_nbytes == 3 * 2 * embedding


@pytest.mark.parametrize(
    ("to_gpu", "from_gpu", "cpu_parameters", "seconds"),
    [
        (16.1, 15.6, 8.03, 1.41),
        (24.1, 15.8, 4.18, 1.0),
        (30.3, 20.5, 3.37, 1.19),
        (57.5, 40.9, 0, 1.88),
    ],
)
def test_the_model_of_an_update_follows_measured_ones(to_gpu, from_gpu, cpu_parameters, seconds):
    """Of Llama-3.1-8B's shape on an H200, in billions, with four shares on the GPU."""
    moved = Traffic(to_gpu, from_gpu, on_cpu=14.1 * cpu_parameters).times(1e9)
    assert moved.seconds(Speeds(link=38, cpu=105)) == pytest.approx(seconds, rel=0.1)


def test_the_third_prefetch_buffer_goes_before_a_job_is_refused():
    tensors, layer = assign_owners(opt_13b(), 2), 601 * MIB
    budget = Budget(27 * GIB, 0, False, 8 * MIB, 7, 8 * KIB, peer_nbytes=13 * GIB)
    seat = Seat(0, 2, 0, 2)
    roomy = make_plan(tensors, dataclasses.replace(budget, host=200 * GIB, filling=GRADIENT), seat)
    assert roomy.prefetch_nbytes > 2 * layer
    least = 2 * (sum(sum(t.sizes) for t in tensors if t.owner == 0) - 27 * GIB + 6 * layer)
    tight = make_plan(tensors, dataclasses.replace(budget, host=least + layer), seat)
    assert tight.prefetch_nbytes < 2.5 * layer


def test_a_frozen_parameter_costs_its_weight_alone():
    plan = make_plan([TensorSpec(MIB, 2, 0)], Budget(None, GIB, False, 32 * KIB, 1))
    assert plan.stored_nbytes(Tier.HOST) == 2 * MIB


def test_with_one_micro_batch_swap_takes_gradients_before_state():
    budget = Budget(30 * GIB, 112 * GIB, True, 8 * MIB, 15)
    usual = make_plan(opt_13b(), budget)
    plan = make_plan(opt_13b(), dataclasses.replace(budget, micro_batches=1))
    assert plan.stored_nbytes(Tier.HOST, Array.GRAD) < GIB
    assert abs(swap_written_per_step(plan) - swap_written_per_step(usual)) < GIB


@settings(max_examples=300, derandomize=True, deadline=None)
@given(models(), budgets, st.integers(1, 4), st.integers(1, 2))
def test_ranks_hold_each_array_once_and_stay_within_the_machine(tensors, budget, local, machines):
    size = local * machines
    if size == 1:
        return
    tensors = assign_owners(tensors, size)
    budget = dataclasses.replace(budget, least_commons_nbytes=8 * KIB)
    for _ in range(2 * size + 1):
        try:
            plans = [
                make_plan(tensors, budget, Seat(r, size, r % local, local)) for r in range(size)
            ]
            break
        except DoesNotFit as short:
            field = "device" if short.tier is Tier.DEVICE else "host"
            assert short.needed > getattr(budget, field)
            budget = dataclasses.replace(budget, **{field: short.needed})
    else:
        pytest.fail("the budgets that the refusals named were refused too")

    for index, tensor in enumerate(tensors):
        by_rank = [plan.tiers[index] for plan in plans]
        for array in tensor.value_arrays:
            assert len({tiers[array] for tiers in by_rank}) == 1
        assert by_rank[0][Array.WEIGHT] is not Tier.DEVICE or budget.peer_nbytes
        for rank, tiers in enumerate(by_rank):
            arrays = {array for array in Array if tensor.nbytes(array)}
            assert set(tiers) == (arrays if rank == tensor.owner else set(tensor.value_arrays))
    for first in range(0, size, local):
        assert (
            sum(plan.total_nbytes(Tier.HOST) for plan in plans[first : first + local])
            <= budget.host
        )
    for plan in plans:
        assert budget.device is None or plan.total_nbytes(Tier.DEVICE) <= budget.device
        assert budget.can_swap or plan.total_nbytes(Tier.SWAP) == 0


def test_ranks_own_equal_shares_of_every_layer():
    tensors = assign_owners(opt_13b(), 2)
    for block in (10, 20, 42):
        loads = [sum(t.count for t in tensors if t.owner == r and t.block == block) for r in (0, 1)]
        assert abs(loads[0] - loads[1]) < 0.01 * sum(loads)


def on_two_v100s(links, host=200 * GIB, swap=False, **speeds):
    """The first rank's plan for OPT-13B with 8-bit moments, and the time of its transfers."""
    tensors = assign_owners([dataclasses.replace(t, rule="adam_8bit") for t in opt_13b()], 2)
    speeds, seat = links.speeds(CARDS["v100"], 12)._replace(**speeds), Seat(0, 2, 0, 2)
    budget = Budget(27 * GIB, host, swap, 8 * MIB, 7, 8 * KIB, micro_batches=1, speeds=speeds)
    budget = tuned(tensors, budget, [seat, Seat(1, 2, 1, 2)], 18 * GIB)
    plan = make_plan(tensors, with_buckets(tensors, budget, seat, 30 * GIB), seat)
    return plan, step_seconds(plan, speeds, 1)


def test_the_plan_follows_the_links_and_the_cpu():
    def on_gpu(plan):
        return sum(plan.tensors[index].count for index in plan.updated_on_gpu)

    joined = Links(2, has_nvlink=True)
    plan, seconds = on_two_v100s(joined)
    assert {tiers[Array.WEIGHT] for tiers in plan.tiers} == {Tier.DEVICE}
    # More RAM is never slower, but for the third prefetch buffer, which the model does not credit.
    assert on_two_v100s(joined, host=56 * GIB)[1] >= seconds
    assert on_two_v100s(joined, host=52 * GIB)[1] >= 0.97 * seconds
    behind_a_switch, slower = on_two_v100s(joined._replace(gpus_per_switch=2))
    assert slower > seconds
    assert on_gpu(behind_a_switch) < on_gpu(plan) < on_gpu(on_two_v100s(joined, cpu=10)[0])
    slow_peers, _ = on_two_v100s(Links(2), peers=2)
    assert {tiers[Array.WEIGHT] for tiers in slow_peers.tiers} == {Tier.HOST}


def test_buckets_are_halved_to_spare_the_disk_but_not_where_the_reduction_takes_longest():
    roomy, short = on_two_v100s(Links(2))[0], on_two_v100s(Links(2), 12 * GIB, swap=True)[0]
    assert short.has_half_buckets
    assert short.exchange_nbytes < 0.6 * roomy.exchange_nbytes
    assert short.exchange_nbytes == pytest.approx(2 * opt_13b()[0].nbytes(Array.GRAD))
    freed = 4 * short.grad_queue_nbytes
    assert short.stored_nbytes(Tier.DEVICE) > roomy.stored_nbytes(Tier.DEVICE) + freed
    # This one swaps only for as long as the activations take all that was guessed.
    barely = on_two_v100s(Links(2), 47 * GIB, swap=True)[0]
    assert barely.uses_swap
    assert not barely.has_half_buckets
    assert not roomy.has_half_buckets


def test_no_tier_overflows_while_arrays_move_both_ways():
    tensors, budget = opt_13b(), Budget(20 * GIB, 200 * GIB, False, 8 * MIB, 15)
    before = make_plan(tensors, budget)
    after = make_plan(tensors, dataclasses.replace(budget, filling=(*GRADIENT, *STATE)))
    records = [
        SimpleNamespace(
            index=index, spec=spec, places={a: SimpleNamespace(tier=t) for a, t in tiers.items()}
        )
        for index, (spec, tiers) in enumerate(zip(tensors, before.tiers, strict=True))
    ]
    moves = [
        (r, a) for r in records for a, t in after.tiers[r.index].items() if r.places[a].tier != t
    ]
    order, held = list(_in_order(moves, after)), {tier: before.stored_nbytes(tier) for tier in Tier}
    assert sorted(order, key=moves.index) == moves
    for record, array in order:
        held[target := after.tiers[record.index][array]] += record.spec.nbytes(array)
        assert held[target] < max(p.stored_nbytes(target) for p in (before, after)) + GIB
        held[record.places[array].tier] -= record.spec.nbytes(array)
