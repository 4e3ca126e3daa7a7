"""Which weights a model has, by role, and their names and shapes in a checkpoint or a push."""

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from rankwise.serve._models.families.family import Family, ParameterName
from rankwise.serve._models.loaders.checkpoint import QUANTIZED, Header
from rankwise.serve._models.spec import ModelSpec

Shape = tuple[int, ...]

# As safetensors names them, and as torch does.
_FLOATS = ("F16", "BF16", "F32", "F64", "float", "bfloat", QUANTIZED)
# A role that a family lacks may be the first or the second half of another's outputs.
_HALVES = {
    "gate": ("gate_up", 0),
    "up": ("gate_up", 1),
    "expert_gate": ("experts_gate_up", 0),
    "expert_up": ("experts_gate_up", 1),
    "expert_down": ("experts_down", 0),
}


class Role(NamedTuple):
    shape: Shape  # outputs first
    has_bias: bool = False


class WeightId(NamedTuple):
    role: str
    layer: int = 0
    expert: int = 0


def roles(spec: ModelSpec, layer: int) -> dict[str, Role]:
    """All that a layer, or the model around it, may have. A family uses some of them."""
    hidden, norm = spec.hidden_size, Role((spec.hidden_size,), spec.layer_norm)
    queries, kv = spec.heads * spec.head_size, spec.kv_heads * spec.head_size
    return {
        **dict.fromkeys(["embedding", "head"], Role((spec.vocab_size, hidden))),
        "positions": Role((spec.max_positions, hidden)),
        **dict.fromkeys(["attention_norm", "mlp_norm", "final_norm"], norm),
        **dict.fromkeys(["attention_post_norm", "mlp_post_norm"], norm),
        "query": Role((queries, hidden), spec.qkv_bias),
        **dict.fromkeys(["key", "value"], Role((kv, hidden), spec.qkv_bias)),
        "qkv": Role((queries + 2 * kv, hidden), spec.qkv_bias),
        "query_norm": Role((queries if spec.norms_across_heads else spec.head_size,)),
        "key_norm": Role((kv if spec.norms_across_heads else spec.head_size,)),
        "attention_out": Role((hidden, queries), spec.attention_out_bias),
        **_mlp_roles(spec, layer),
    }


def _mlp_roles(spec: ModelSpec, layer: int) -> dict[str, Role]:
    hidden = spec.hidden_size

    def mlp(prefix: str, size: int, has_bias: bool = False) -> dict[str, Role]:
        return {
            **dict.fromkeys([f"{prefix}gate", f"{prefix}up"], Role((size, hidden), has_bias)),
            f"{prefix}gate_up": Role((2 * size, hidden), has_bias),
            f"{prefix}down": Role((hidden, size), has_bias),
        }

    if (experts := spec.experts_of(layer)) is None:
        return mlp("", spec.mlp_size, spec.mlp_bias)
    shared = {"shared_router": Role((1, hidden)), **mlp("shared_", experts.shared_size)}
    return {
        "router": Role((experts.count, hidden)),
        **mlp("expert_", experts.size),
        "experts_gate_up": Role((experts.count, 2 * experts.size, hidden)),
        "experts_down": Role((experts.count, hidden, experts.size)),
        **(shared if experts.shared_size else {}),
    }


def naming_for(family: Family, spec: ModelSpec, names: Collection[str]) -> "Naming":
    """The one of the family's namings that has most of `names`."""
    short = set(map(family.short_name, names))
    namings = (Naming(family, spec, each) for each in (family.modules, *family.other_modules))
    return max(namings, key=lambda each: len(short & each.shapes.keys()))


class Naming:
    """One way to store a model. Its methods take and give short names."""

    def __init__(self, family: Family, spec: ModelSpec, modules: Mapping[str, str]) -> None:
        self._family, self._spec, self._modules = family, spec, modules
        self._roles = [roles(spec, layer) for layer in range(spec.layers)]
        stored = dict(self._stored_shapes())
        self._full_names = {family.short_name(name): name for name in stored}
        self.shapes = {short: stored[name] for short, name in self._full_names.items()}

    def _stored_shapes(self) -> Iterator[tuple[str, Shape]]:
        experts = self._spec.experts.count if self._spec.experts else 0
        for role, module in self._modules.items():
            for layer in range(self._spec.layers if "{}" in module else 1):
                if role not in self._roles[layer]:
                    continue
                shape, has_bias = self._roles[layer][role]
                stored = shape[::-1] if self.is_transposed(role, layer) else shape
                for expert in range(experts if module.count("{}") == 2 else 1):
                    yield self._full_name(WeightId(role, layer, expert)), stored
                    if has_bias:
                        yield self._full_name(WeightId(role, layer, expert), "bias"), shape[:1]

    def _full_name(self, weight: WeightId, kind: str = "weight") -> str:
        module = self._modules[weight.role]
        name = module.format(weight.layer, weight.expert)
        return name if isinstance(module, ParameterName) else f"{name}.{kind}"

    def name(self, weight: WeightId, kind: str = "weight") -> str:
        return self._family.short_name(self._full_name(weight, kind))

    def role(self, weight: WeightId) -> Role:
        return self._roles[weight.layer][weight.role]

    def is_transposed(self, role: str, layer: int) -> bool:
        is_matrix = len(self._roles[layer][role].shape) == 2
        return self._family.is_transposed and is_matrix and "{}" in self._modules[role]

    def locate(self, weight: WeightId, outputs: range) -> tuple[WeightId, range]:
        """The stored weight that has those outputs, and its rows that they are."""
        if weight.role in self._modules:
            return weight, outputs
        whole, half = _HALVES[weight.role]
        offset = half * self.role(weight).shape[0]
        return weight._replace(role=whole), range(offset + outputs.start, offset + outputs.stop)

    def mismatch(self, headers: Mapping[str, Header], is_partial: bool = False) -> str | None:
        """Describes a weight that is missing, misshapen, doubled or left over, if there is one."""
        family, layers, shapes = self._family, range(self._spec.layers), dict(self.shapes)
        short = {key: family.short_name(key) for key in headers}
        short = {
            k: name for k, name in short.items() if not name.startswith(family.ignored_prefixes)
        }
        keys = {name: key for key, name in short.items()}
        spare = {family.short_name(name.format(i)) for name in family.buffers for i in layers}
        needs_head = self._spec.has_head and not self._spec.tied_embeddings
        if not needs_head and (head := self.name(WeightId("head"))) not in keys:
            del shapes[head]  # it may be saved anyway
        if is_partial:
            embedding, head = (self.name(WeightId(role)) for role in ("embedding", "head"))
            if self._spec.tied_embeddings and head in keys and embedding not in keys:
                return f"has the tied {keys[head]} without {self._full_names[embedding]}"
            shapes = {name: shape for name, shape in shapes.items() if name in keys}
        unknown = (key for key, name in short.items() if name not in shapes and name not in spare)
        left_over = next(unknown, None)
        left_over = left_over and f"has the weight {left_over}, which the model has no place for"
        for name, shape in shapes.items():
            full_name = self._full_names[name]
            if (key := keys.get(name)) is None:
                return f"lacks the weight {full_name}" + (f", and {left_over}" if left_over else "")
            found, dtype = headers[key]
            is_float = dtype.startswith(_FLOATS) and (dtype != QUANTIZED or len(shape) == 2)
            if found != shape or not is_float:
                return f"has {full_name} as {found} of {dtype}, not {shape} of floats"
        for key, name in short.items():
            if keys[name] != key:
                return f"has one weight twice, as {key} and as {keys[name]}"
        return left_over or (None if shapes else "has none of the model's weights")
