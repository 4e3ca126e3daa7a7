"""Getting a batch's answers from the server's own routes, in this process and with no port."""

import asyncio
import sys
from collections.abc import Iterable

import httpx2
from tqdm import tqdm

from rankwise.serve._api.app import make_app
from rankwise.serve._api.options import ApiOptions
from rankwise.serve._cli.batch.files import ResultFile
from rankwise.serve._cli.batch.ordering import run_in_order
from rankwise.serve._cli.batch.records import BatchRequest, BatchResult, answered, parse_lines
from rankwise.serve._frontend.service import Service


async def answer_all(
    service: Service, options: ApiOptions, lines: Iterable[str], out: ResultFile, max_inflight: int
) -> None:
    app = make_app(service, options, max_requests=sys.maxsize)
    client = httpx2.AsyncClient(
        transport=httpx2.ASGITransport(app, raise_app_exceptions=False),
        base_url="http://localhost",
        headers={"Content-Type": "application/json"},
    )

    async def send(request: BatchRequest) -> BatchResult:
        # A 429 is about the batch's other requests, such as their schemas, so it passes with them.
        while (response := await client.post(request.url, content=request.body)).status_code == 429:
            await asyncio.sleep(1)
        if response.is_server_error and service.engine_client.failure is not None:
            raise service.engine_client.failure.error()
        return answered(request, response.status_code, response.text)

    def write(result: BatchResult) -> None:
        if result.problem:
            bar.clear()
        out.write(result)
        bar.update()

    with tqdm(unit=" requests", disable=None, leave=False) as bar:
        async with client:
            await run_in_order(parse_lines(lines), send, write, max_inflight)
