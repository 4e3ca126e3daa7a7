"""What installing rankwise-comm gives: its imports and its command."""

import os

from rankwise.comm.runtime.platform.shared_memory import Segment
from testkit import processes


def test_local_work_imports_neither_ray_nor_cupy():
    script = """
        import sys
        from rankwise import comm

        def heavy_imports(_):
            return {"ray", "cupy", "transformers"} & set(sys.modules)

        print(heavy_imports(None), comm.spawn(heavy_imports, 2))
    """
    result = processes.run(processes.python(script))
    assert (result.stdout, result.stderr) == ("set() [set(), set()]\n", "")


def test_doctor_reports_and_says_what_to_fix():
    result = processes.run(
        ["rankwise", "doctor"], env=os.environ | {"NEURON_RT_VISIBLE_CORES": "3-1"}
    )
    lines = result.stdout.splitlines()
    for topic in ("CPU", "devices", "NCCL", "shared memory", "Ray", "self-test"):
        assert any(line.startswith(f"ok      {topic}") for line in lines), result.stdout
    (problem,) = [line for line in lines if line.startswith("PROBLEM")]
    assert "NEURON_RT_VISIBLE_CORES='3-1'" in problem
    assert "correct the mask" in problem
    assert result.returncode == 1


def test_shared_memory_on_a_python_without_memfd_create(monkeypatch):
    """Conda's are such."""
    monkeypatch.delattr(os, "memfd_create", raising=False)
    made = Segment.create(4096)
    attached = Segment.attach(made.address)
    made.map()[:2] = b"hi"
    assert attached.map()[:2] == b"hi"
    assert not os.get_inheritable(made.address.descriptor)
    made.close()
    attached.close()
