"""The codes that compressed gradients and answers travel in."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import momentumd as md
from momentumd_common import ranges
from momentumd_common.codecs import ANSWER_CODECS, GRADIENT_CODECS, codec_of
from momentumd_common.gradients import first_refused
from momentumd_common.ranges import Range

CODECS = {**GRADIENT_CODECS, "sparse answer": ANSWER_CODECS["sparse"]}
every_codec = pytest.mark.parametrize("codec", CODECS.values(), ids=CODECS)
sizes = st.one_of(st.integers(1, 300), st.integers(4000, 9000), st.just(2**17 + 4097))
seeds = st.integers(0, 2**32)


def drawn(seed, size, scale=1.0):
    return (np.random.default_rng(seed).standard_t(3, size) * scale).astype("float32")


def through(codec, flat):
    payload = codec.encode(flat)
    codec.check(payload, flat.size)
    return codec.decode(payload, flat.size)


@pytest.mark.parametrize(("name", "largest"), [("int8", 127), ("int4", 7)])
@given(seeds, sizes, st.sampled_from([1e-20, 1e-3, 1e4]))
def test_integers_are_within_half_a_step(name, largest, seed, size, scale):
    codec, flat = CODECS[name], drawn(seed, size, scale)
    steps = np.maximum.reduceat(abs(flat), np.arange(0, size, codec.block)).repeat(codec.block)[:size] / largest
    assert (abs(through(codec, flat) - flat) <= 0.505 * steps).all()


@pytest.mark.parametrize(("name", "one_in"), [("sparse", 64), ("sparse answer", 32)])
@given(seeds, sizes)
def test_sparse_codes_keep_each_blocks_largest_and_shrink_the_error(name, one_in, seed, size):
    flat = drawn(seed, size)
    decoded = through(CODECS[name], flat)
    for start in range(0, size, 4096):
        block, kept = flat[start : start + 4096], decoded[start : start + 4096]
        assert 0 < np.count_nonzero(kept) <= -(-block.size // one_in)
        assert abs(block[kept != 0]).min() >= 0.999 * np.sort(abs(block))[-block.size // one_in]
        assert (kept * block >= 0).all()
        assert np.linalg.norm(block - kept) < np.linalg.norm(block)


@every_codec
@given(seeds, sizes)
def test_what_has_not_moved_stays_zero(codec, seed, size):
    flat = drawn(seed, size) * (np.random.default_rng(seed).random(size) < 0.01)
    assert not through(codec, flat)[flat == 0].any()


@every_codec
def test_numbers_too_small_to_be_normal_become_zero(codec):
    assert not through(codec, drawn(0, 5000, 1e-40)).any()


@every_codec
@given(seeds)
def test_any_run_of_blocks_decodes_alone(codec, seed):
    flat = drawn(seed, 3 * codec.block + 17)
    payload, start = codec.encode(flat), 2 * codec.block
    assert np.array_equal(
        codec.decode(payload[codec.size_bytes(start) :], flat.size - start), through(codec, flat)[start:]
    )


@every_codec
@given(seeds, st.integers(1, 5000), st.integers(1, 20))
def test_a_damaged_payload_is_refused_or_is_a_sound_gradient(codec, seed, size, faults):
    random, payload = np.random.default_rng(seed), codec.encode(drawn(seed, size))
    payload[random.integers(payload.size, size=faults)] = random.integers(256, size=faults)
    try:
        codec.check(payload, size)
    except md.InvalidArgument as error:
        assert error.reason == "BAD_PAYLOAD"
    else:
        assert first_refused(codec.decode(payload, size)) is None


@pytest.mark.parametrize(
    ("name", "at", "byte", "cause"),
    [("int8", 1, 0x7F, "scale"), ("int4", 1, 0xBF, "scale"), ("sparse", -1, 0, "mark"), ("sparse", 5, 63, "within")],
)
def test_a_malformed_payload_is_refused_with_its_cause(name, at, byte, cause):
    flat = np.zeros(100, "float32")
    flat[[3, 70]] = 1
    payload = CODECS[name].encode(flat)
    payload[at] = byte
    with pytest.raises(md.InvalidArgument, match=cause):
        CODECS[name].check(payload, 100)
    with pytest.raises(md.InvalidArgument, match="bytes"):
        CODECS[name].check(payload[:-1], 100)


@pytest.mark.parametrize(
    ("coding", "payload", "count", "nonzero"),
    [
        (1, "003f 01 81 00", 3, {0: 0.5, 1: -63.5}),
        (2, "0040 97 01", 3, {0: 14, 1: -14, 2: 2}),
        (3, "803f 0040 03 c6 05", 100, {3: 1, 70: -3}),
        (4, "803f 0040 63 86 05", 64, {3: 7, 38: -1}),
    ],
)
def test_the_formats_are_as_documented(coding, payload, count, nonzero):
    decoded = codec_of(coding).decode(np.frombuffer(bytes.fromhex(payload), "uint8"), count)
    assert {at: decoded[at] for at in np.flatnonzero(decoded)} == nonzero


some_ranges = st.lists(
    st.builds(lambda shard, start, size: Range(shard, start, start + size), *[st.integers(0, 9)] * 3)
)


@given(some_ranges, some_ranges)
def test_ranges_behave_as_sets(first, second):
    def elements(parts):
        return [(each.shard, at) for each in parts for at in range(each.start, each.stop)]

    ours, theirs = ranges.joined(first), ranges.joined(second)
    assert elements(ours) == sorted(set(elements(first)))
    assert elements(ranges.without(ours, theirs)) == sorted(set(elements(first)) - set(elements(second)))
    assert elements(ranges.within(ours, theirs)) == sorted(set(elements(first)) & set(elements(second)))
