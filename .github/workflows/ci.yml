# Every check is a nox session, so each can be run the same way on a developer's machine. See docs/development.md.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["qkit-*-v*"] # such as qkit-routing-v0.2.0, which publishes that package
  workflow_dispatch:
    inputs:
      gpu:
        description: Also test on the self-hosted GPU runner
        type: boolean
      release:
        description: Also build and check this package, without publishing it
        type: choice
        options: [none, blockwise, codebooks, layouts, routing, modules]

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        session:
          - lint
          - types
          - sanitize
          - cpu(blockwise)
          - cpu(codebooks)
          - cpu(layouts)
          - cpu(routing)
          - cpu(modules)
          - bitsandbytes
          - mistral_common
          - trl
          - writers
          - gptqmodel
          - vllm
          - harness
          - soak
          - neon
          - cross
          - install
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with: { python-version: "3.11", enable-cache: false }
      - if: matrix.session == 'neon'
        run: sudo apt-get update && sudo apt-get install -y g++-aarch64-linux-gnu qemu-user
      - run: uvx nox -s "${{ matrix.session }}"

  gpu: # on request only: a pull request must not run code on a self-hosted machine
    if: inputs.gpu
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with: { python-version: "3.11", enable-cache: false }
      - run: nvidia-smi # without a GPU, nox would skip and pass
      - run: uvx nox -s gpu

  release:
    if: (github.event_name == 'push' && github.ref_type == 'tag') || (inputs.release && inputs.release != 'none')
    runs-on: ubuntu-latest
    timeout-minutes: 90
    env:
      PACKAGE: ${{ inputs.release }}
      QKIT_MANYLINUX: "1" # cibuildwheel builds the wheels of the three native packages
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with: { python-version: "3.11", enable-cache: false }
      - name: Read the package from the tag, which must name its version
        if: github.event_name == 'push'
        run: |
          name=${GITHUB_REF_NAME%-v*}
          test "$GITHUB_REF_NAME" = "$name-v$(uv version --short --package "$name")"
          echo "PACKAGE=${name#qkit-}" >> "$GITHUB_ENV"
      - name: Make room for two builds of torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: uvx nox -s "release($PACKAGE)"
      - uses: actions/upload-artifact@v4
        with: { name: dist, path: dist/*/*, if-no-files-found: error }

  publish:
    if: github.event_name == 'push' && github.ref_type == 'tag'
    needs: [check, release]
    runs-on: ubuntu-latest
    environment: release
    permissions:
      id-token: write # trusted publishing: no token is stored
    steps:
      - uses: astral-sh/setup-uv@v6
        with: { enable-cache: false }
      - uses: actions/download-artifact@v4
        with: { name: dist, path: dist }
      - run: uv publish --trusted-publishing always dist/*/*
