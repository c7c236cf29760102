"""The episodes of one batch, which run on an event loop of rank 0."""

import asyncio
from collections.abc import Awaitable, Iterable, Sequence
from dataclasses import replace
from itertools import chain, groupby

from harness.core.sampler import Sample, SampleRequest, ServerSampler
from harness.stages.rl.environments.episode import Episode


class EpisodeBatch:
    """Runs episodes either turn by turn, through `start` and `advance`, or each at its own pace, through `play`."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self.episodes = episodes
        # All calls share one event loop, so an async environment can keep a connection open between them.
        self._event_loop = asyncio.Runner()

    def start(self) -> list[SampleRequest]:
        """Resets the environments, and returns the requests for the first turn."""
        self._run_all(episode.start() for episode in self.episodes)
        return self._build_requests()

    def advance(self, samples: Sequence[Sequence[Sample]]) -> list[SampleRequest]:
        """Takes the completions of the last requests, and returns those for the next turn, if any episode has one."""
        pairs = zip(self._list_active(), chain.from_iterable(samples), strict=True)
        self._run_all(episode.respond(sample) for episode, sample in pairs)
        return self._build_requests()

    def play(self, sampler: ServerSampler) -> None:
        """Runs all episodes to their end. One that waits for a slow tool does not keep the others from sampling."""

        async def play_one(episode: Episode) -> None:
            await episode.start()
            while episode.is_active:
                await episode.respond(await asyncio.wrap_future(sampler.submit(episode.get_request())))

        self._run_all(map(play_one, self.episodes))

    def close(self) -> None:
        try:
            self._run_all(episode.close() for episode in self.episodes)
        finally:
            self._event_loop.close()

    def _list_active(self) -> list[Episode]:
        return [episode for episode in self.episodes if episode.is_active]

    def _build_requests(self) -> list[SampleRequest]:
        """Neighbours in a group that have the same prompt share a request, so that the prompt is read only once."""
        active = [(episode.group, episode.get_request()) for episode in self._list_active()]
        alike = groupby(active, key=lambda pair: (pair[0], pair[1].prompt_ids.tobytes()))
        shared = [[request for _, request in pairs] for _, pairs in alike]
        return [replace(requests[0], n=len(requests)) for requests in shared]

    def _run_all(self, calls: Iterable[Awaitable[None]]) -> None:
        """Runs the calls concurrently. The first error cancels the others."""

        async def run() -> None:
            tasks = [asyncio.ensure_future(call) for call in calls]
            try:
                await asyncio.gather(*tasks)
            finally:
                for task in tasks:
                    task.cancel()
                await asyncio.gather(*tasks, return_exceptions=True)

        self._event_loop.run(run())
