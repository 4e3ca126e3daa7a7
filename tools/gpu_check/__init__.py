"""`tools/gpu-check`. It imports only the standard library, so that it can say what is missing."""

from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
