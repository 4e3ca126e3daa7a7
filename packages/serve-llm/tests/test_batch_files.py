"""The parts of `rankwise run-batch` that need no model."""

import asyncio
import json
import os

import pytest

from rankwise.comm import SetupError
from rankwise.serve._cli.batch import ordering
from rankwise.serve._cli.batch.files import ResultFile, input_lines
from rankwise.serve._cli.batch.records import (
    MAX_LINE_CHARACTERS,
    BatchRequest,
    BatchResult,
    parse_lines,
)


def line(custom_id="a", **fields):
    usual = {"method": "POST", "url": "/v1/completions", "body": {"prompt": "é\u2028"}}
    return json.dumps({"custom_id": custom_id} | usual | fields, ensure_ascii=False).encode()


def parsed(folder, data):
    (folder / "in").write_bytes(data)
    with input_lines(str(folder / "in")) as lines:
        return list(parse_lines(lines))


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
def test_boms_line_ends_and_blank_lines_change_nothing(end, tmp_path):
    bom = "\ufeff".encode()
    body = '{"prompt":"é\u2028"}'.encode()
    assert parsed(tmp_path, end.join([bom + line("a"), b" ", bom + line("b")])) == [
        BatchRequest(1, "a", "/v1/completions", body),
        BatchRequest(3, "b", "/v1/completions", body),
    ]


BAD_LINES = {
    "not JSON": b"{oops",
    "not UTF-8": line("b").decode().encode("cp1252", "ignore"),
    "no JSON object": b"[]",
    "nested too deep": b"[" * 100_000,
    "characters; shorten": b" " * (2 * MAX_LINE_CHARACTERS + 5) + line("b"),
    "needs a custom_id": line(None),
    "line 1 has the same": line("a"),
    "must be POST": line("b", method="GET"),
    "must be a path": line("b", url="completions?"),
    "body must be": line("b", body="hi"),
    "can't stream": line("b", body={"stream": True}),
}


@pytest.mark.parametrize("problem", BAD_LINES)
def test_a_bad_line_fails_alone_with_its_number(problem, tmp_path):
    first, bad, last = parsed(tmp_path, b"\n".join([line("a"), BAD_LINES[problem], line("c")]))
    assert (first.custom_id, last.custom_id, last.line) == ("a", "c", 3)
    record = json.loads(bad.record)
    assert (record["response"], record["error"]["line"]) == (None, 2)
    assert record["error"]["message"] == bad.problem
    assert bad.problem.startswith("line 2: ")
    assert problem in bad.problem


def test_paths_are_checked_and_nothing_is_lost_by_checking(tmp_path):
    for data, problem in [(b"\n \n", "no requests"), ("{}".encode("utf-16"), "UTF-16")]:
        with pytest.raises(SetupError, match=problem):
            parsed(tmp_path, data)
    source, out = tmp_path / "in", tmp_path / "out"
    os.link(source, tmp_path / "link")
    for name, problem in [("link", "the input too"), ("no/out", "cannot write"), ("", "directory")]:
        with pytest.raises(SetupError, match=problem):
            ResultFile(str(tmp_path / name), str(source))
    out.write_text("earlier results")
    file = ResultFile(str(out), str(source))
    assert out.read_text() == "earlier results"
    file.write(BatchResult(1, b"new\n", None))
    file.close()
    assert out.read_text() == "new\n"


@pytest.mark.parametrize(("size", "held"), [(1, 4 * 16), (ordering.MAX_HELD_BYTES // 10, 11)])
@pytest.mark.parametrize("fails", [False, True])
def test_a_slow_request_holds_back_a_bounded_number_and_loses_none(size, held, fails):
    begun, running, written, data = [], set(), [], bytes(size)

    async def send(request):
        begun.append(request.line)
        running.add(request.line)
        assert len(running) <= 4
        for _ in range(5000 if request.line == 0 else 3 - request.line % 3):
            await asyncio.sleep(0)
        running.remove(request.line)
        if request.line == 0:
            assert len(begun) == held
            if fails:
                raise SetupError("the engine died")
        return BatchResult(request.line, data, None)

    requests = (BatchRequest(number, "", "", data) for number in range(200))
    work = ordering.run_in_order(requests, send, lambda result: written.append(result.line), 4)
    if fails:
        with pytest.raises(SetupError):
            asyncio.run(work)
    else:
        asyncio.run(work)
    assert written == list(range(1, held) if fails else range(200))
