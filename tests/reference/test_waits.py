"""A wait that is too weak is named, even where the first run happens to wait long enough."""

import random
from functools import cache

import pytest
from reference.running import fault, run, zeros

from benchmarks import race_mutants
from vyre_py.errors import KernelFault


def ring(producer, consumer, *, memory="slot", slots=4, items=20, credit=None, step=1, threads=128):
    """`credit` is how far the producer may run ahead; without one it never waits."""
    wait = f"while k - atomic_load(flag, 1, acquire) >= {credit} {{ }}" if credit else ""
    roles = [
        f"""if global_id.x == {producer} {{ for k in 0..{items}u32 {{
            {wait}
            {memory}[k % {slots}] = k + 1;
            atomic_store(flag, 0, k + 1, release);
        }} }}""",
        f"""if global_id.x == {consumer} {{ for k in 0..{items}u32 {{
            while atomic_load(flag, 0, acquire) <= k {{ }}
            y[k] = {memory}[k % {slots}];
            atomic_store(flag, 1, k + 1, release);
        }} }}""",
    ]
    text = f"""kernel k(flag: inout u32[], b: inout u32[], y: out u32[]) workgroup({threads}) {{
        shared slot: u32[{slots}];
        {" ".join(roles[::step])}
    }}"""
    return text, zeros(2), zeros(slots), zeros(items)


@pytest.mark.parametrize("step", [1, -1], ids=["producer first", "consumer first"])
@pytest.mark.parametrize("memory", ["slot", "b"])
@pytest.mark.parametrize("threads", [(0, 32), (0, 1), (31, 30), (127, 0)])
def test_a_ring_whose_producer_never_waits(threads, memory, step):
    error = fault("race", *ring(*threads, memory=memory, step=step))
    assert f"race on `{memory}[" in error.message


@pytest.mark.parametrize(("threads", "grid"), [(32, 2), (256, 2), (1024, 9)])
def test_a_ring_between_workgroups(threads, grid):
    fault("race", *ring(0, threads * grid - 1, memory="b", threads=threads), grid=grid)


@pytest.mark.parametrize(("slots", "items"), [(1, 2), (3, 4), (300, 301), (2, 500)])
def test_a_ring_of_any_size(slots, items):
    fault("race", *ring(5, 70, slots=slots, items=items))
    fault("race", *ring(5, 70, slots=slots, items=items, credit=slots + 1))


@pytest.mark.parametrize("options", [{"credit": 4}, {"credit": 1, "step": -1}, {"slots": 20}])
def test_a_correct_ring(options):
    *_, y = launch = ring(40, 41, **options)
    run(*launch)
    assert y.tolist() == list(range(1, 21))


def barrier(threads, awaited, writer, spin=""):
    text = f"""kernel k(count: inout u32[], y: inout u32[]) workgroup({threads}) {{
        if local_id.x == {writer} {{ y[0] = 7; }}
        atomic_add(count, 0, 1, release);
        var tries = 0;
        while atomic_load(count, 0, acquire) < {awaited} {{ {spin} }}
        y[1 + local_id.x] = y[0];
    }}"""
    return text, zeros(1), zeros(threads + 1)


@pytest.mark.parametrize("threads", [2, 64, 1024])
def test_a_barrier_that_waits_for_one_too_few(threads):
    for late in range(0, threads, 1 + threads // 100 * 10):
        error = fault("race", *barrier(threads, threads - 1, late))
        assert f"thread ({late}, 0, 0) fell behind" in error.fix
    *_, y = launch = barrier(threads, threads, 1)
    run(*launch)
    assert (y == 7).all()


@pytest.mark.parametrize("forgotten", [0, 21, 46, 63])
def test_a_barrier_that_forgets_one_bit_of_its_mask(forgotten):
    text = f"""kernel k(mask: inout u64[], y: inout u32[]) workgroup(64) {{
        y[local_id.x] = u32(local_id.x) + 1;
        atomic_or(mask, 0, 1 << local_id.x, release);
        while atomic_load(mask, 0, acquire) | {1 << forgotten} != u64.MAX {{ }}
        y[64 + local_id.x] = y[63 - local_id.x];
    }}"""
    assert f"`y[{forgotten}]`" in fault("race", text, zeros(1, "u8"), zeros(128)).message


@pytest.mark.parametrize("late", [0, 333, 501])
def test_a_last_workgroup_that_counts_one_too_few_in_a_large_grid(late):
    text = """kernel k(count: inout u32[], y: inout u32[]) workgroup(256) {{
        if local_id.x == 0 {{
            y[workgroup_id.x] = 7;
            if atomic_add(count, 0, 1, acq_rel) == {last} {{ y[1000] = y[{late}]; }}
        }}
    }}"""
    error = fault("race", text.format(last=998, late=late), zeros(1), zeros(1001), grid=1000)
    assert f"`y[{late}]`" in error.message
    run(text.format(last=999, late=late), zeros(1), y := zeros(1001), grid=1000)
    assert y[1000] == 7


def test_spins_for_a_thread_that_is_held_back_do_not_count_toward_the_step_limit():
    run(*barrier(64, 64, 9, "tries += 1;"), step_limit=10)
    fault("race", *barrier(64, 63, 9, "tries += 1;"), step_limit=10)


def test_a_lock_that_orders_two_accesses_only_by_luck():
    text = """kernel k(lock: inout u32[], y: inout u32[]) workgroup(64) {
        if local_id.x == 3 { y[0] = 1; }
        if local_id.x == 3 || local_id.x == 50 {
            while atomic_cas(lock, 0, 0, 1, acquire) != 0 { }
            atomic_store(lock, 0, 0, release);
        }
        if local_id.x == 50 { y[1] = y[0]; }
    }"""
    fault("race", text, zeros(1), zeros(2))


def test_a_ring_of_atomics_that_is_overrun_fails_its_assert():
    text = """kernel k(flag: inout u32[], slot: inout u32[]) workgroup(64) {
        if local_id.x == 0 { for k in 0..200u32 {
            while k - atomic_load(flag, 1, acquire) > 100 { }
            atomic_store(slot, k % 100, k);
            atomic_store(flag, 0, k + 1, release);
        } }
        if local_id.x == 32 { for k in 0..200u32 {
            while atomic_load(flag, 0, acquire) <= k { }
            assert(atomic_load(slot, k % 100) == k, "overrun");
            atomic_store(flag, 1, k + 1, release);
        } }
    }"""
    fault("assert", text, zeros(2), zeros(100))


def random_threads(rng):
    """Each thread's steps. The order in which they are drawn is a run that ends, and most waits are tight."""
    threads, counts = [[] for _ in range(rng.randrange(2, 5))], [0, 0]
    for _ in range(rng.randrange(3, 7)):
        steps, counter = rng.choice(threads), rng.randrange(2)
        steps += [("wait", c, counts[c] - (rng.random() < 0.25)) for c in range(2) if counts[c]]
        steps += [(rng.choice(["read", "write"]), rng.randrange(2), 0), ("add", counter, 0)]
        counts[counter] += 1
    return threads


def can_race(threads):
    """Tries every interleaving, for a state in which two conflicting accesses are both next."""

    @cache
    def search(positions):
        done = [step for steps, at in zip(threads, positions, strict=True) for step in steps[:at]]
        upcoming = {t: threads[t][at] for t, at in enumerate(positions) if at < len(threads[t])}
        for t, (kind, place, count) in upcoming.items():
            others = [step[:2] for other, step in upcoming.items() if other != t]
            if kind == "write" and (("read", place) in others or ("write", place) in others):
                return True
            is_blocked = kind == "wait" and done.count(("add", place, 0)) < count
            if not is_blocked and search((*positions[:t], positions[t] + 1, *positions[t + 1 :])):
                return True
        return False

    return search((0,) * len(threads))


def as_kernel(threads):
    texts = {
        "wait": "while atomic_load(count, {place}, acquire) < {count} {{ }}",
        "add": "atomic_add(count, {place}, 1, release);",
        "read": "seen += b[{place}];",
        "write": "b[{place}] = {unique};",
    }
    lines = ["kernel k(count: inout u32[], b: inout u32[]) workgroup(4) {", "var seen = 0u32;"]
    for thread, steps in enumerate(threads):
        lines.append(f"if local_id.x == {thread} {{")
        for kind, place, count in steps:
            lines.append(texts[kind].format(place=place, count=count, unique=len(lines)))
        lines.append("}")
    return "\n".join([*lines, "}"])


def is_named(threads):
    try:
        run(as_kernel(threads), zeros(2), zeros(2))
    except KernelFault as error:
        return error.kind == "race"
    return False


def test_the_checks_agree_with_every_interleaving():
    programs = [random_threads(random.Random(seed)) for seed in range(80)]
    expected = [can_race(threads) for threads in programs]
    assert [is_named(threads) for threads in programs] == expected
    assert 10 < sum(expected) < 70


# Each kernel once. The benchmark also varies the roles and the sizes.
SAMPLE = {launch.name: launch for launch in reversed(list(race_mutants.launches()))}


@pytest.mark.parametrize("launch", SAMPLE.values(), ids=SAMPLE)
def test_every_broken_mutant_is_named(launch):
    outcomes = [outcome for _, outcome, _ in race_mutants.outcomes(launch)]
    assert "named" in outcomes
    assert {"missed", "false alarm"}.isdisjoint(outcomes)
