"""The hand-over under lost, doubled and late messages, with actors played by the test."""

import asyncio
import random

import pytest

from protocol.messages import (
    Abort,
    Delta,
    Head,
    Heartbeat,
    Network,
    Open,
    Prepared,
    Submit,
    TextInfo,
    WorkerInfo,
)
from protocol.request import Params
from protocol.settings import ModelSettings, ServerSettings
from router.errors import ApiError
from router.metrics import Metrics
from router.pool.member import Member
from router.pool.pool import Pool
from router.pool.watchdog import find_hang, reconcile

LENGTH = 12


class Mail(list):
    send, close = list.append, list.clear


@pytest.fixture
async def pool(tmp_path):
    server = ServerSettings(failover_timeout=0.01)
    pool = Pool(ModelSettings(model="m"), server, Network(str(tmp_path)), Metrics(), {})
    pool.closed = None
    yield pool
    pool.close()


def bring_up(pool, member, fingerprint="a"):
    address = pool.inbox.address + "-unused"
    shape = {"logits_width": 9, "max_model_len": 99, "block_size": 4, "num_blocks": 9}
    info = WorkerInfo(
        address=address, backend="", fingerprint=fingerprint, end_token_ids=(), **shape
    )
    pool.up(
        member, info if member.role == "decode" else TextInfo(address=address, has_plugins=False)
    )
    member.outbox.close()
    member.outbox = Mail()


def fill(pool, *fingerprints):
    pool.members += [
        Member("postprocess", 0),
        *(Member("decode", i) for i in range(len(fingerprints))),
    ]
    for member, fingerprint in zip(pool.members, ["", *fingerprints], strict=True):
        bring_up(pool, member, fingerprint)
    return pool.members


def deltas(attempt):
    """Token i of choice c is 100 * c + i, so a wrong resume shows."""
    for choice, tokens in attempt.choices.items():
        assert tokens == [100 * choice + i for i in range(len(tokens))]
        for i in range(len(tokens), LENGTH):
            finish, head = "length" if i == LENGTH - 1 else None, None if i else Head(0, 0)
            yield Delta(attempt.number, choice, i, 100 * choice + i, "", finish, head=head)


@pytest.mark.parametrize("seed", range(30))
async def test_every_token_arrives_once_and_in_order(pool, seed):
    rng, (postprocess, *workers) = random.Random(seed), fill(pool, "a", "a")
    flying, opened = [], set()
    with pool.run(Params(n=2), Prepared(0, prompts=[[1], [2]]), 0) as run:
        for tick in range(5000):
            for member in pool.members:
                mail, member.outbox = member.outbox, Mail()
                for message in [m for m in mail if rng.random() > 0.1]:
                    if isinstance(message, Open):
                        opened.add(message.attempt.number)
                        if rng.random() > 0.1:
                            pool.relay.on_opened(message.attempt.number)
                    elif isinstance(message, Submit):
                        flying += deltas(message.attempt)  # they keep coming after an abort
            for delta in [flying.pop(0) for _ in flying[:3]]:
                for _ in range(rng.choices([0, 1, 2], [1, 8, 1])[0]):
                    pool.relay.on_delta(delta, 0)
            for member in pool.members:
                held = opened if member is postprocess else {delta.attempt for delta in flying}
                member.hear(Heartbeat(actor=0, progress=tick, attempts=list(held)))
                reconcile(member, pool.relay)
            pool.relay.dispatch()
            if not run.unfinished:
                break
        got = [[d.token_id for i, d in run.unread if i == index] for index in range(4)]
    assert got == [[100 * (index % 2) + i for i in range(LENGTH)] for index in range(4)]
    assert not pool.relay.attempts and not any(
        m.jobs or m.sequences for m in (postprocess, *workers)
    )


async def test_a_hand_over_is_immediate_and_prefers_an_equal_fingerprint(pool):
    postprocess, first, other, like = fill(pool, "a", "b", "a")
    with pool.run(Params(), Prepared(0, prompts=[[1]]), 0) as run:
        assert first.jobs
        pool.down(first)
        assert like.jobs and isinstance(postprocess.outbox[-1], Open)
        pool.down(like)
        assert other.jobs and run.error is None
    assert isinstance(other.outbox[-1], Abort)


async def test_waiting_for_a_restart_has_a_deadline(pool):
    _, worker = fill(pool, "a")
    with pool.run(Params(), Prepared(0, prompts=[[1]]), 0) as run:
        pool.down(worker)
        while run.error is None:
            await asyncio.sleep(0.05)
    assert run.error.status == 503 and "No worker is up" in run.error.message
    with pytest.raises(ApiError, match="No worker is up"):
        await pool.wait_for("decode")


def test_an_actor_that_beats_but_makes_no_progress_is_hung_in_the_end():
    member, verdicts = Member("decode", 0), []
    for second in range(40):
        member.hear(Heartbeat(actor=0, progress=min(second, 20), attempts=[]))
        verdicts.append(find_hang(member, timeout=2))
    assert not any(verdicts[:33]) and "finished no step in 12 s" in verdicts[33]
