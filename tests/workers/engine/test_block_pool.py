from hypothesis import given, settings
from hypothesis import strategies as st

from workers.engine.block_pool import BlockPool


def cache(pool, hashes):
    blocks = pool.take(len(hashes))
    for block, block_hash in zip(blocks, hashes, strict=True):
        pool.publish(block, block_hash)
    pool.release(blocks)
    return blocks


def test_used_pages_are_used_again_before_new_ones_are_touched():
    pool = BlockPool(100)
    for _ in range(50):
        blocks = pool.take(3)
        assert sorted(blocks) == [0, 1, 2]
        pool.release(blocks)


def test_eviction_comes_last_and_starts_at_the_end_of_the_least_recent_prefix():
    pool = BlockPool(5)
    first, second = cache(pool, [b"a", b"ab"]), cache(pool, [b"x", b"xy"])
    pool.release(pool.take(0, pool.find([b"a", b"ab"])))
    assert pool.take(3) == [4, second[1], second[0]]
    assert pool.find([b"a", b"ab"]) == first
    assert pool.find([b"x", b"xy"]) == []


def test_found_blocks_do_not_count_as_free_too():
    pool = BlockPool(3)
    found = cache(pool, [b"a", b"ab"])
    assert pool.take(2, found) is None
    assert pool.take(1, found, spare=1) is None
    assert pool.take(1, found) == [*found, 2]


@settings(derandomize=True, deadline=None, max_examples=150)
@given(st.lists(st.text("ab", min_size=1, max_size=5) | st.tuples(st.integers(0), st.booleans())))
def test_blocks_hold_what_their_hash_says_and_events_mirror_the_cache(actions):
    mirror, contents, held = set(), {}, []

    def listen(event):
        block_hash, came = event
        assert (block_hash in mirror) != came
        mirror.symmetric_difference_update({block_hash})

    pool = BlockPool(8, listen)
    for action in actions:
        if isinstance(action, str):
            hashes = [action[: i + 1].encode() for i in range(len(action))]
            found = pool.find(hashes)
            if blocks := pool.take(len(hashes) - len(found), found):
                for block, block_hash in list(zip(blocks, hashes, strict=True))[len(found) :]:
                    contents[block] = block_hash
                    pool.publish(block, block_hash)
                held.append((blocks, hashes))
        elif held:
            pool.release(held.pop(action[0] % len(held))[0], keep_cached=action[1])

        assert all([contents[block] for block in blocks] == hashes for blocks, hashes in held)
        assert pool.holders == [sum(b in blocks for blocks, _ in held) for b in range(8)]
        assert pool.num_free == pool.holders.count(0)
        assert all(contents[pool.find([each])[0]] == each for each in mirror)
        assert not any(pool.find([each]) for each in set(contents.values()) - mirror)
