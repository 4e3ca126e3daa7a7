"""The part of Ray's `runtime_env` that needs no Ray: environment variables."""

import re
from collections.abc import Mapping
from typing import Any

_REFERENCE = re.compile(r"\$(\w+)|\$\{([^}]*)\}", re.ASCII)


def variables_of(
    runtime_env: Mapping[str, Any] | None, inherited: Mapping[str, str]
) -> dict[str, str]:
    """The variables to set. As under Ray, `${PATH}` in a value is the inherited variable."""
    if others := [key for key in runtime_env or {} if key != "env_vars"]:
        raise ValueError(
            f"local workers take only 'env_vars' from a runtime_env, not {others[0]!r}; that needs "
            "Ray, so use launcher='ray'"
        )

    def expand(reference: re.Match[str]) -> str:
        name = reference[1] or reference[2]
        unset = "" if re.fullmatch(r"\$\{[A-Z0-9_]+\}", reference[0]) else reference[0]
        return inherited.get(name, unset)

    variables = (runtime_env or {}).get("env_vars") or {}
    return {name: _REFERENCE.sub(expand, value) for name, value in variables.items()}
