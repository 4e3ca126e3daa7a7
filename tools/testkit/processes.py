"""Starting programs as users do, and seeing what they leave behind."""

import contextlib
import resource
import subprocess
import sys
import textwrap
import time

import psutil


def eventually(condition, seconds=30.0):
    """The condition's first true value. Fails the test if there is none in time."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"{condition} did not hold within {seconds} s"
        time.sleep(0.02)
    return value


def is_running(process):
    try:
        process = psutil.Process(process) if isinstance(process, int) else process
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def await_end(processes, seconds=10.0):
    try:
        eventually(lambda: not any(map(is_running, processes)), seconds)
    except AssertionError:
        left = list(filter(is_running, processes))
        raise AssertionError(f"still running after {seconds} s: {left}") from None


def python(source):
    """The command that runs `source`."""
    return [sys.executable, "-c", textwrap.dedent(source)]


def run(command, **options):
    return subprocess.run(command, capture_output=True, text=True, timeout=150, **options)


@contextlib.contextmanager
def started(command, **options):
    """A program with pipes for its streams. It is killed on the way out, with its descendants."""
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with psutil.Popen(command, text=True, start_new_session=True, **streams | options) as program:
        try:
            yield program
        finally:
            for process in [*program.children(True), program] if is_running(program) else []:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()


@contextlib.contextmanager
def suspended(pids):
    """All of these processes stand still during the block, as under `scontrol suspend`."""
    stopped = list(map(psutil.Process, pids))
    try:
        for process in stopped:
            process.suspend()
        yield
    finally:
        for process in stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()


def limit_file_size(size=resource.RLIM_INFINITY):
    """In this process. Shared memory counts as a file, so it runs short as a disk does."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def command_line(process):
    """Empty if it has ended since it was listed."""
    try:
        return process.cmdline()
    except psutil.NoSuchProcess:
        return []


def listening_addresses(pids):
    return {
        connection.laddr.ip.removeprefix("::ffff:")
        for pid in pids
        for connection in psutil.Process(pid).net_connections()
        if connection.status == psutil.CONN_LISTEN
    }


def cpu_share(pids, seconds):
    """The most of a core that any of the processes uses in the next `seconds`."""

    def spent():
        return [time.clock_gettime(_cpu_clock(pid)) for pid in pids]

    before = spent()
    time.sleep(seconds)
    return max(end - start for start, end in zip(before, spent(), strict=True)) / seconds


def _cpu_clock(pid):
    """What clock_getcpuclockid(3) gives. The ticks in /proc are too coarse."""
    return (~pid << 3) | 2
