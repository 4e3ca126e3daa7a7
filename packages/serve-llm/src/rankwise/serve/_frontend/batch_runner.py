"""Running one call of `LLM` to its end, or until it is interrupted."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence

from tqdm.auto import tqdm

from rankwise.comm import ClosedError
from rankwise.comm.runtime.threads import start_call, wait_for_futures
from rankwise.serve._frontend.input_processor import TokenizedRequest
from rankwise.serve._frontend.output_processor import Delta, RequestEvents
from rankwise.serve._frontend.recent_adapters import RecentAdapters
from rankwise.serve._frontend.service import Service
from rankwise.serve._log import best_effort
from rankwise.serve._lora_request import LoRARequest

# How long an interrupt is delayed, so that the call's requests are aborted before it is raised.
_ABORT_SECONDS = 1.0
_ADAPTERS_KEPT_FOR_EACH_SLOT = 4

# Takes a prompt's index, one of its choices, and what is new in that.
Keep = Callable[[int, int, Delta], None]


class BatchRunner:
    def __init__(self, service: Service) -> None:
        self._service, reader = service, service.adapter_reader
        slots = reader.options.max_loras if reader.options.enable_lora else 1
        capacity = _ADAPTERS_KEPT_FOR_EACH_SLOT * slots
        self._recent = RecentAdapters(reader, service.adapters, capacity, service.named_adapters)

    def run(
        self,
        lazy: Iterator[TokenizedRequest],
        adapters: Sequence[LoRARequest | None],
        keep: Keep,
        use_tqdm: bool,
    ) -> None:
        """Works on another thread, where no interrupt can be swallowed or leave a lock held."""
        events, abort, future = RequestEvents(), ClosedError("the call was interrupted"), None
        try:
            future = start_call("rankwise-llm", self._run, lazy, adapters, keep, use_tqdm, events)
            future.result()
        except BaseException:
            events.put(abort)
            if future is not None:
                wait_for_futures([future], _ABORT_SECONDS)
            raise

    def _run(
        self,
        lazy: Iterator[TokenizedRequest],
        adapters: Sequence[LoRARequest | None],
        keep: Keep,
        use_tqdm: bool,
        events: RequestEvents,
    ) -> None:
        requests = []
        for request in lazy:  # which tokenizes each prompt
            if not events.empty():  # aborted already
                return
            requests.append(request)
        rounds = self._recent.rounds(adapters)
        generations = [self._service.prepare(requests[i] for i in each) for each in rounds]
        bar = tqdm(
            total=sum(each.params.n for each in requests),
            desc="Embedding" if requests and requests[0].pooling else "Generating",
            unit="output",
            disable=not use_tqdm,
            file=best_effort(sys.stderr),
            dynamic_ncols=True,  # or tqdm takes the terminal's width only from sys.stderr itself
        )
        with bar:
            for indices in rounds:
                generation = generations.pop(0)  # or it would keep its adapters in memory
                choices = [(i, n) for i in indices for n in range(requests[i].params.n)]
                generation.adapters = self._recent.get([adapters[i] for i, _ in choices])
                with contextlib.closing(self._service.stream(generation, events)) as deltas:
                    for delta in deltas:
                        keep(*choices[delta.index], delta)
                        if delta.finish_reason:
                            bar.update()
