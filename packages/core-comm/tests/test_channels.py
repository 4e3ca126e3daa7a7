"""The ring and the network channel, held to one interface."""

import contextlib
import gc
import itertools
import os
import pickle
import random
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import numpy as np
import pytest
import torch
import zmq
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rankwise import comm
from rankwise.comm.runtime.channels.base import Peer
from rankwise.comm.runtime.channels.codec import decode, encode, snapshot
from rankwise.comm.runtime.channels.factory import open_writer
from rankwise.comm.runtime.channels.network import NetworkAddress, NetworkReader
from rankwise.comm.runtime.channels.ring import RingReader
from rankwise.comm.runtime.messages import Message
from testkit.interrupts import interrupt_at
from testkit.signals import alarm
from testkit.values import assert_identical, awkward_values

WRITER, READER = Peer(3, "the writer"), Peer(4, "the reader")


@pytest.fixture(scope="module")
def workers():
    with comm.WorkerGroup(4) as group:
        yield iter(group.workers)


@pytest.fixture(scope="module", params=["ring", "network"])
def new_reader(request):
    if request.param == "ring":
        return lambda: RingReader(WRITER, 8192)
    return lambda: NetworkReader(WRITER, "127.0.0.1")


@contextlib.contextmanager
def channel(reader):
    with (
        contextlib.closing(reader),
        contextlib.closing(open_writer(READER, reader.address)) as writer,
    ):
        yield reader, writer


def test_values_keep_their_exact_types(new_reader):
    with channel(new_reader()) as (reader, writer):
        for value in awkward_values():
            writer.send(value)
            assert_identical(reader.recv(5), value)


@given(
    st.none() | st.booleans() | st.integers() | st.floats() | st.binary() | st.text(st.characters())
)
@example(2**63)
@example(-(2**63))
@example(b"\x80\x05N.")
def test_atoms_come_back_as_pickle_would_bring_them(value):
    assert pickle.dumps(decode(snapshot(encode(value)))) == pickle.dumps(value)


def test_subclasses_of_atoms_keep_their_types():
    for value in (signal.SIGINT, np.float64(1.5), np.str_("a"), np.bytes_(b"a")):
        assert_identical(decode(snapshot(encode(value))), value)


class Order(Message):
    name: str
    rows: torch.Tensor


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: {"a": [t]}, lambda t: Order("a", t)])
def test_tensors_travel_as_raw_bytes_without_a_copy(wrap):
    tensor = torch.arange(1000.0)
    head, memory = frames = encode(wrap(tensor))
    tensor[0] = 7
    assert len(head) < 200
    assert bytes(memory) == tensor.numpy().tobytes()
    assert repr(decode(snapshot(frames))) == repr(wrap(tensor))


@settings(max_examples=25)
@given(st.lists(st.integers(0, 9000) | st.integers(0, 300_000), max_size=40))
def test_messages_of_any_size_arrive_in_order(new_reader, sizes):
    messages = [os.urandom(size) for size in sizes]
    with channel(new_reader()) as (reader, writer), ThreadPoolExecutor(1) as thread:
        thread.map(writer.send, messages, [10] * len(messages))
        assert [reader.recv(10) for _ in messages] == messages


def test_a_large_message_does_not_wait_for_its_reader(new_reader):
    with channel(new_reader()) as (reader, writer):
        writer.send(bytes(20_000_000), timeout=0)
        assert len(reader.recv(10)) == 20_000_000


def test_a_reader_that_never_waits_gets_large_messages_whole(new_reader):
    messages = [[torch.rand(size) for size in (2_000_000, 0, 5, 300_000) * 3] for _ in range(4)]
    with channel(new_reader()) as (reader, writer), ThreadPoolExecutor(1) as thread:
        thread.map(writer.send, messages, [10] * len(messages))
        arrivals = filter(None, map(reader.take, itertools.repeat(0.0)))
        assert_identical([decode(next(arrivals)) for _ in messages], messages)


def test_timeouts_lose_nothing(new_reader):
    with channel(new_reader()) as (reader, writer):
        with pytest.raises(TimeoutError, match="the writer"):
            reader.recv(0.01)
        sent = 0
        with contextlib.suppress(TimeoutError):
            while sent < 10_000:
                writer.send((sent, bytes(100_000)), timeout=0.2)
                sent += 1
        assert 0 < sent < 10_000
        assert [reader.recv(10)[0] for _ in range(sent)] == list(range(sent))


def test_what_was_written_before_closing_arrives(new_reader):
    with channel(new_reader()) as (reader, writer):
        writer.send(1)
        writer.close()
        assert reader.recv(5) == 1
        with pytest.raises(comm.ClosedError, match="the writer closed"):
            reader.recv(5)
        with pytest.raises(comm.ClosedError):
            writer.send(2)


def test_a_message_that_would_look_like_a_marker_or_a_goodbye_is_refused(new_reader):
    with channel(new_reader()) as (reader, writer):
        for frames in ([], [b""], [b"", bytes(32)]):
            with pytest.raises(ValueError, match="not empty"):
                writer.put(frames, 0.0)
        many = [b"a", *[b""] * 20, b"z"]
        assert writer.put(many, 5.0)
        assert next_message(reader) == many


def test_closing_an_end_stops_the_thread_that_waits_on_it(new_reader):
    with channel(new_reader()) as (reader, _), ThreadPoolExecutor(1) as thread:
        waiting = thread.submit(reader.recv, 30)
        time.sleep(0.05)
        reader.close()
        with pytest.raises(comm.ClosedError, match="is closed"):
            waiting.result(10)


def next_message(reader):
    return next(filter(None, (reader.take(0.1) for _ in range(300))))


@pytest.mark.parametrize("size", [1, 20_000])
def test_an_interrupt_at_any_bytecode_leaves_messages_whole(new_reader, size):
    whole, mark = [b"a", bytes(size), b"c"], [b"mark"]

    def check_what_is_left():
        assert writer.put(mark, 30)
        left = [next_message(reader) for _ in range(writer.count - reader.count)]
        assert left in ([mark], [whole, mark])

    for step in itertools.count():
        with channel(new_reader()) as (reader, writer):  # a new one has no spill ring yet
            was_hit = interrupt_at(step, lambda: writer.put(whole, 30))
            check_what_is_left()
        with channel(new_reader()) as (reader, writer):
            assert writer.put(whole, 30)
            was_hit |= interrupt_at(step, lambda: reader.take(30))
            check_what_is_left()
        if not was_hit:
            break
    assert step > 5


def test_real_signals_never_split_a_message(new_reader):
    def exchange():
        for _ in range(1_000_000):
            while reader.count < writer.count:
                assert reader.take(1.0) in (None, whole)
            writer.put(whole, 1.0)

    whole, moments = [b"%d" % index for index in range(50)], random.Random(0)
    gc.collect()  # other tests' garbage may have finalisers
    with channel(new_reader()) as (reader, writer):
        for _ in range(100):
            with (
                pytest.raises(KeyboardInterrupt),
                alarm(moments.uniform(0.001, 0.003), signal.default_int_handler),
            ):
                exchange()
        writer.send("last")
        assert all(next_message(reader) == whole for _ in range(writer.count - reader.count - 1))
        assert reader.recv(5) == "last"


def test_a_reader_understands_the_first_releases_writer():
    """That one used pyzmq, and marked a message that an interrupt had cut short."""
    with (
        contextlib.closing(NetworkReader(WRITER, "127.0.0.1")) as reader,
        zmq.Context() as context,
        context.socket(zmq.PUSH) as old,
    ):
        old.curve_publickey, old.curve_secretkey = zmq.curve_keypair()
        old.curve_serverkey = reader.address.key
        old.connect(reader.address.endpoint)
        old.send_multipart([b"half", bytes.fromhex("9d3f6c0e5b7a41c2a8e4d1f07b2c6e95")])
        old.send_multipart([b"a", b"", b"whole"])
        old.send(b"")
        assert next_message(reader) == [b"a", b"", b"whole"]
        with pytest.raises(comm.ClosedError, match="the writer closed"):
            next_message(reader)


def test_a_dead_writer_is_noticed(new_reader, workers):
    def write_and_die(address):
        writer = open_writer(READER, address)
        writer.send("last words")
        time.sleep(0.2)
        os.kill(os.getpid(), signal.SIGKILL)

    with contextlib.closing(new_reader()) as reader:
        next(workers).execute_async(write_and_die, reader.address)
        assert reader.recv(10) == "last words"
        with pytest.raises(comm.PeerLostError, match="the writer") as caught:
            reader.recv(10)
        assert caught.value.rank == 3


def test_a_dead_reader_is_noticed(new_reader, workers):
    def write_for_ever():
        while True:
            writer.send(bytes(1000), timeout=10)

    worker = next(workers)
    address = worker.execute(lambda: vars(os).setdefault("kept", new_reader()).address)
    with contextlib.closing(open_writer(READER, address)) as writer:
        os.kill(worker.metadata.pid, signal.SIGKILL)
        with pytest.raises(comm.PeerLostError, match="the reader"):
            write_for_ever()


@pytest.mark.parametrize("ip", ["127.0.0.1", "::1"])
def test_a_network_channel_listens_on_either_family_of_address(ip):
    with channel(NetworkReader(WRITER, ip)) as (reader, writer):
        assert urlsplit(reader.address.endpoint).hostname == ip
        writer.send("hello")
        assert reader.recv(5) == "hello"


def test_a_peer_without_the_key_reaches_no_deserialiser():
    with channel(NetworkReader(WRITER, "127.0.0.1")) as (reader, writer):
        endpoint = reader.address.endpoint
        with pytest.raises(comm.PeerLostError):
            open_writer(READER, NetworkAddress(endpoint, zmq.curve_keypair()[0]))
        with zmq.Context() as context, context.socket(zmq.PUSH) as keyless:
            keyless.linger = 0
            keyless.connect(endpoint)
            keyless.send(pickle.dumps("from a stranger"))
            with socket.create_connection(("127.0.0.1", urlsplit(endpoint).port)) as raw:
                raw.sendall(pickle.dumps("from a stranger"))
            assert [reader.take(0.1) for _ in range(10)] == [None] * 10
        writer.send("from the writer")
        assert reader.recv(5) == "from the writer"
