"""What `speculation.py` asks the model."""

import subprocess
from pathlib import Path

# Nothing in these is worth copying.
OPEN = [
    "Why is the sky blue by day and red at sunset?",
    "Write a short story about a baker who loses her sense of smell.",
    "How should I prepare for my first job interview?",
    "Write a Python function that merges two sorted lists, and explain it.",
    "What caused the fall of the Western Roman Empire?",
    "Write an email asking my landlord to repair the heating.",
    "Explain how vaccines work, for a ten-year-old.",
    "Plan a weekend in Lisbon on a small budget.",
    "What are the arguments for and against nuclear power?",
    "How do I make a good vegetable soup?",
    "Explain the difference between a process and a thread.",
    "Write a poem about the first snow of winter.",
    "How does compound interest work? Give an example.",
    "I keep waking at night. What could I try?",
    "Describe how bees make honey.",
    "What should a beginner know before learning the guitar?",
]

_TYPOS = {"error": "eror", "undefined": "undefind", "others": "othres", "frozen": "frosen"}


def _excerpt(path: str, first: str, after: str) -> str:
    """Of the first release, which never changes."""
    command = ["git", "show", f"9f9c911:{path}"]
    text = subprocess.check_output(command, cwd=Path(__file__).parent, text=True)
    start = text.index(first)
    return text[start : text.index(after, start)].strip()


def _prose(path: str, first: str, after: str) -> str:
    return " ".join(_excerpt(path, first, after).split())


def editing() -> list[str]:
    """The answer to each is mostly its text: prose or code, changed or quoted."""
    misspelt = _prose("docs/failures.md", "Any other error breaks", "## Workers")
    for right, wrong in _TYPOS.items():
        misspelt = misspelt.replace(right, wrong)
    code = _excerpt("tools/bench/benchkit.py", "def seconds_per_call", "def micro")
    terms = _prose("LICENSE", "2. Grant of Copyright License", "3. Grant of Patent License")
    limits = _prose("LICENSE", "7. Disclaimer of Warranty", "8. Limitation of Liability")
    return [
        f"Correct the spelling in this text, and change nothing else:\n\n{misspelt}",
        f"Rename `repeats` to `count` in this code. Reply with the code.\n\n```python\n{code}\n```",
        f"{terms}\n\n{limits}\n\nQuote the section on warranty, word for word.",
        f'Repeat this text, with "Author" in place of "Contributor":\n\n{terms}',
    ]
