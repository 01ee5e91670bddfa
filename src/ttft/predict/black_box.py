"""A server whose prompts hold up no answers, as on a hosted API: only its profile is known."""

import math
from collections import deque
from functools import partial

from ttft.predict.clock import Clock
from ttft.predict.profiled import Profiled
from ttft.predict.visit import Visit
from ttft.schedule.shelf import Shelf, Stored
from ttft.servers.runtime import Setup

_CACHED_TOKENS = 1 << 22


class BlackBox:
    """Prompts take turns in as many lanes as the doctor found, and answers keep their own pace."""

    def __init__(self, clock: Clock, pace: Profiled, setup: Setup, slowness: float) -> None:
        self._clock = clock
        self._pace, self._slowness = pace, slowness
        self._has_cache = setup.has_prefix_cache
        self._lanes = pace.profile.parallel_prefills or math.inf
        self._slots = pace.profile.slots or math.inf
        self._queue: deque[Visit] = deque()
        self._cache: Shelf[None] = Shelf(_CACHED_TOKENS, can_cut=True)
        self._prefilling = self._running = 0

    @property
    def in_flight(self) -> int:
        return self._running + len(self._queue)

    def add(self, visit: Visit) -> None:
        visit.queue_depth = len(self._queue)
        self._queue.append(visit)
        self._start_next()

    def _start_next(self) -> None:
        while self._queue and self._prefilling < self._lanes and self._running < self._slots:
            visit, now_s = self._queue.popleft(), self._clock.now_s
            self._prefilling += 1
            self._running += 1
            cached = (
                self._cache.prefixes.common(0, visit.tokens()[:-1])[0] if self._has_cache else 0
            )
            visit.started_s = now_s
            visit.cached_tokens = cached
            fit = self._pace.profile.prefill_fit
            trip_ms = self._pace.profile.round_trip_ms or 0.0
            assert fit
            took_ms = self._slowness * max(fit.ttft_ms(visit.input_tokens, cached) - trip_ms, 0.0)
            self._clock.call_at(now_s + took_ms / 1000, partial(self._answer, visit))

    def _answer(self, visit: Visit) -> None:
        self._prefilling -= 1
        self._cache.put(Stored(0, visit.tokens(), visit.input_tokens, None))
        self._cache.trim()
        visit.emit(self._clock.now_s)
        gap_ms = self._pace.step_ms([(visit.input_tokens, 1)] * (self._running - self._prefilling))
        visit.gaps_ms = [round(self._slowness * gap_ms, 2)] * (visit.output_tokens - 1)
        visit.last_s += sum(visit.gaps_ms) / 1000
        self._clock.call_at(visit.last_s, partial(self._end, visit))
        self._start_next()

    def _end(self, visit: Visit) -> None:
        self._running -= 1
        visit.on_end(visit)
        self._start_next()
