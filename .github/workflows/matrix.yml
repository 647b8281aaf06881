name: matrix

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

env:
  UV_TORCH_BACKEND: cpu

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
      - run: pipx run tox -e lint,types
      # The matrix leaves these out, since it writes the records.
      - run: pipx run tox -e torch216 -- tests/compat/test_records.py

  clients:
    name: ${{ matrix.environment }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # The drop-ins with real mmcv, mmcls, mmengine, torchscale, fair-esm, fvcore and peft.
        environment: [torch212-clients, torch113-mmcv]
    env:
      ENVIRONMENT: ${{ matrix.environment }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run tox -e "$ENVIRONMENT"

  list:
    runs-on: ubuntu-latest
    timeout-minutes: 5
    outputs:
      steps: ${{ steps.list.outputs.steps }}
    steps:
      - uses: actions/checkout@v4
      - id: list
        run: echo "steps=$(python3 -m compat steps)" >> "$GITHUB_OUTPUT"

  test:
    name: ${{ matrix.step }}
    needs: list
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        step: ${{ fromJSON(needs.list.outputs.steps) }}
    env:
      STEP: ${{ matrix.step }}
    steps:
      - uses: actions/checkout@v4
      - run: pipx run tox -e matrix -- "$STEP" --again
      - if: always()
        run: cat "build/compat/$STEP.log"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: result-${{ matrix.step }}
          path: compat/results/${{ matrix.step }}.json
