"""The rules of the source tree that import-linter can't state."""

import ast
import collections
import pickle
from pathlib import Path

import msgspec
import pytest

from rankwise.comm.runtime.failures import Failure
from rankwise.comm.runtime.resharding import Reply

ROOT = Path(__file__).parent.parent
TREES = {
    path: ast.parse(path.read_text()) for path in ROOT.glob("packages/*/src/rankwise/*/**/*.py")
}


def package_of(path):
    return path.relative_to(ROOT).parts[1]


def type_names(tree):
    for node in tree.body:
        match node:
            case ast.ClassDef(name=name) | ast.Assign(targets=[ast.Name(id=name)]):
                if name[0].isupper() and not name.isupper():
                    yield name


def test_no_type_name_is_defined_twice():
    files = collections.defaultdict(list)
    for path, tree in TREES.items():
        for name in type_names(tree):
            files[name].append(path.name)
    assert "WorkerGroup" in files
    assert {name: each for name, each in files.items() if len(each) > 1} == {}


def test_no_package_uses_a_private_attribute_of_another():
    defined, used = collections.defaultdict(set), set()
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            match node:
                case (
                    ast.FunctionDef(name=name)
                    | ast.AsyncFunctionDef(name=name)
                    | ast.Attribute(attr=name, ctx=ast.Store(), value=ast.Name(id="self"))
                    | ast.AnnAssign(target=ast.Name(id=name))
                ):
                    defined[name].add(package_of(path))
                case ast.Attribute(attr=name) if name[0] == "_" and not name.endswith("__"):
                    used.add((name, path))
    assert used
    # The standard library's, of named tuples and futures; and torch's, of modules and tensors.
    for name in ("_replace", "_state", "_buffers", "_version"):
        defined.pop(name, None)
    foreign = [(n, p.name) for n, p in used if defined[n] and package_of(p) not in defined[n]]
    assert foreign == []


def test_only_the_codec_decodes_a_pickled_error():
    """Anyone can write to a store, and a trainer doesn't trust the server's answer."""
    failure = {"type": "Failed", "kind": "broken", "message": "", "pickled": pickle.dumps(1)}
    with pytest.raises(msgspec.ValidationError, match="pickled"):
        msgspec.msgpack.decode(msgspec.msgpack.encode(failure), type=Failure)
    with pytest.raises(msgspec.ValidationError, match="pickled"):
        msgspec.json.decode(msgspec.json.encode(failure), type=Reply)
