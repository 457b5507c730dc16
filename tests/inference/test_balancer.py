"""The queue alone: what it grants, to whom, and in which order."""

import asyncio
import contextlib

from hypothesis import given
from hypothesis import strategies as st

from megarl.agents.gateway.episodes import Episode, EpisodeStore
from megarl.inference.balancer import LoadBalancer, ServerAffinity, Session
from megarl.inference.stopwatch import Stopwatch
from megarl.records import Endpoint, ServerCapacity


def serving(servers=1, workers=1, keeps_caches=False, **capacity):
    balancer = LoadBalancer(workers, keeps_caches=keeps_caches)
    balancer.set_servers(
        [Endpoint(str(n), "", "", "", 0, ServerCapacity(**capacity)) for n in range(servers)]
    )
    balancer.resume(0)
    return balancer


async def settle():
    for _ in range(5):
        await asyncio.sleep(0)


@given(
    groups=st.lists(
        st.tuples(st.integers(1, 60), st.lists(st.integers(1, 80), min_size=1, max_size=4)), max_size=8
    ),
    page=st.sampled_from([1, 16]),
    shares=st.booleans(),
    workers=st.integers(1, 2),
)
def test_every_response_ends_and_no_cache_is_ever_asked_for_more_than_it_holds(groups, page, shares, workers):
    running = {}  # by ticket: its cache, its group, and the tokens of its prompt and after it

    async def respond(balancer, affinity, prompt, length):
        with balancer.ticket(Session(affinity), prompt, 80) as ticket:
            sampled = 0
            while sampled < length:
                grant = await balancer.admit(ticket, sampled)
                running[ticket] = (
                    grant.cache,
                    affinity if shares else ticket,
                    len(prompt),
                    sampled + grant.tokens,
                )
                here = [each for each in running.values() if each[0] is grant.cache]
                prompts = {owner: size for _, owner, size, _ in here}
                assert sum(prompts.values()) + sum(own for *_, own in here) <= 400 // workers
                assert len(here) <= 8 // workers
                await asyncio.sleep(0)
                del running[ticket]
                sampled += grant.tokens
                assert sampled <= 80

    async def scenario():
        balancer = serving(2, workers, tokens=400, requests=8, page=page, shares_prefixes=shares)
        work = []
        for number, (prompt, lengths) in enumerate(groups):
            affinity = ServerAffinity((number,), len(lengths))
            work += [respond(balancer, affinity, [number] * prompt, length) for length in lengths]
        await asyncio.wait_for(asyncio.gather(*work), 20)

    asyncio.run(scenario())


def test_the_oldest_group_goes_first_and_keeps_its_room_between_stretches():
    async def scenario():
        balancer = serving(tokens=100)
        with contextlib.ExitStack() as stack:
            young, old = (
                stack.enter_context(balancer.ticket(Session(ServerAffinity((n,))), [n] * 60, 30))
                for n in (2, 1)
            )
            waiting = asyncio.create_task(balancer.admit(young, 0))
            sampled = 0
            while sampled < 30:
                sampled += (await balancer.admit(old, sampled)).tokens
                await settle()
                assert not waiting.done()
            balancer.release(old)
            await asyncio.wait_for(waiting, 20)

    asyncio.run(scenario())


def test_a_group_stays_with_one_dp_ranks_cache_unless_a_sync_has_emptied_it():
    async def ranks(keeps_caches):
        balancer, sessions = serving(caches=2, tokens=1000, keeps_caches=keeps_caches), [Session(), Session()]
        found = []
        for version, order in enumerate([(0, 1), (1, 0)]):
            balancer.resume(version)
            with contextlib.ExitStack() as stack:
                tickets = {n: stack.enter_context(balancer.ticket(sessions[n], [n], 5)) for n in order}
                grants = {n: await balancer.admit(ticket, 0) for n, ticket in tickets.items()}
            found.append([grants[n].cache.dp_rank for n in (0, 1)])
        return found

    assert asyncio.run(ranks(True)) == [[0, 1], [0, 1]]
    assert asyncio.run(ranks(False)) == [[0, 1], [1, 0]]


def test_an_episode_is_not_charged_for_the_time_that_it_waits_for_room():
    async def scenario():
        nonlocal now
        balancer = serving(tokens=100)
        balancer.serving = Stopwatch(lambda: now)
        store, episode = EpisodeStore(balancer.serving.seconds), Episode(None, 9, 0, Session(), None)
        with (
            store.holding(episode, 10),
            balancer.ticket(Session(), [1] * 60, 30) as other,
            balancer.ticket(episode.session, [2] * 60, 30) as ticket,
        ):
            await balancer.admit(other, 0)
            waiting = asyncio.create_task(balancer.admit(ticket, 0))
            await settle()
            now += 100
            assert store.find(episode.key) is episode
            balancer.release(other)
            await waiting
            now += 4
            assert store.seconds_left(episode) == 6

    now = 0
    asyncio.run(scenario())
