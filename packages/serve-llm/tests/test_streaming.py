"""What carries a token from the engine's thread to a client's socket."""

import asyncio
import json
import threading

from hypothesis import example, given
from hypothesis import strategies as st

from rankwise.serve._api.json_encoding import to_json
from rankwise.serve._event_loop import threadsafe_callback

texts = st.text(st.characters(), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
)


@given(values)
@example({"text": "a\u2028b\x85"})
@example(["\ud800", {}, [], 2**70])
def test_json_is_as_the_standard_library_writes_it(value):
    assert to_json(value).replace(b"\x7f", b"\\u007f") == json.dumps(value).encode()


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_a_logprob_keeps_its_bits(value):
    assert json.loads(to_json([value]))[0].hex() == value.hex()


def test_each_thread_s_calls_arrive_in_order():
    async def receive(count):
        got = asyncio.Queue()
        listener = threadsafe_callback(got.put_nowait)
        thread = threading.Thread(target=lambda: list(map(listener, range(count))))
        thread.start()
        received = [await got.get() for _ in range(count)]
        thread.join()
        return received

    async def main():
        return await asyncio.wait_for(asyncio.gather(*(receive(20_000) for _ in range(4))), 60)

    assert asyncio.run(main()) == [list(range(20_000))] * 4


def test_a_callback_that_raises_loses_no_other_call():
    async def main():
        got = []
        threadsafe_callback(lambda x: 1 / x)(0)
        threadsafe_callback(got.append)(1)
        await asyncio.sleep(0)
        return got

    assert asyncio.run(main()) == [1]
