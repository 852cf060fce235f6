# The same checks as CI, from the same pinned tools. Needs tox on the PATH.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: tox -q -e lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
