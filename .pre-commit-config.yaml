# The hooks use the tools in .venv, which `scripts/test` creates, so they have the versions that CI has.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types: [python]
      - id: update-reference
        name: update the table of arguments
        entry: .venv/bin/python scripts/update_reference.py
        language: system
        files: ^envfactory/(config/options|factory)\.py$
        pass_filenames: false
