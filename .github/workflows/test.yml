name: Test

on: [push, pull_request]

permissions:
  contents: read

jobs:
  bounds:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { versions: oldest, python: "3.11" }
          - { versions: newest, python: "3.13" }
    runs-on: ubuntu-latest
    timeout-minutes: 60
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: make test-${{ matrix.versions }}

  test:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
        torch: ["2.11", "2.14"]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      OMP_NUM_THREADS: "1"
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install
        run: |
          python -m pip install 'torch==${{ matrix.torch }}.*' --index-url https://download.pytorch.org/whl/cpu
          python -m pip install -e '.[dev]'
      - name: Test on the CPU
        run: python -m pytest -n 2 tests --ignore tests/gpu
      # A process has one accelerator, so the simulated GPU and real MPS run apart.
      - name: Test on the simulated GPU
        if: ${{ !cancelled() }}
        run: python -m pytest -n 2 tests/gpu --ignore tests/gpu/mps
      - name: Test on MPS, or on its simulation
        if: ${{ !cancelled() }}
        run: python -m pytest tests/gpu/mps
