"""vLLM's part of `gpu.py`. It imports nothing of Rankwise's, so vLLM can have its own environment.

It reads its task from a file, and leaves the rates there.
"""

import json
import statistics
import sys
import time
from pathlib import Path


def main(model: str, path: Path) -> None:
    from vllm import LLM, SamplingParams

    task = json.loads(path.read_text())
    decoded = task["decoded"]
    llm = LLM(model, load_format="dummy", enable_prefix_caching=False)

    def seconds(prompts: list[list[int]], count: int) -> float:
        params = SamplingParams(temperature=0, max_tokens=count, ignore_eos=True)
        start = time.perf_counter()
        llm.generate([{"prompt_token_ids": each} for each in prompts], params, use_tqdm=False)
        return time.perf_counter() - start

    def rate(method: str, prompts: list[list[int]]) -> float:
        if method == "decode":
            return decoded / (seconds(prompts, decoded + 1) - seconds(prompts, 1))
        if method == "prefill":
            return len(prompts[0]) / seconds(prompts, 1)
        return len(prompts) * decoded / seconds(prompts, decoded)

    rates = {
        title: statistics.median([rate(*work) for _ in range(1 + task["rounds"])][1:])
        for title, work in task["work"].items()
    }
    path.write_text(json.dumps(rates))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
