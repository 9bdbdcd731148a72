# The hooks run the project's own environment, so their versions are those of constraints.txt.
repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import contracts
        entry: make lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
