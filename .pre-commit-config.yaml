# The hooks use the checkout's own environment, and so the versions that CI has.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: bash -c 'source tools/env.sh && ruff check --fix --force-exclude "$@"' --
        language: system
        types_or: [python, pyi]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: bash -c 'source tools/env.sh && ruff format --force-exclude "$@"' --
        language: system
        types_or: [python, pyi, markdown]
        require_serial: true
      - id: types-and-imports
        name: mypy and import-linter
        entry: bash -c 'source tools/env.sh && mypy && lint-imports --no-cache'
        language: system
        files: ^(packages/[^/]+/src/|pyproject\.toml$)
        pass_filenames: false
