"""Seeded faults in real workloads, and verdicts on what came of them."""
