name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  DEBIAN_FRONTEND: noninteractive

jobs:
  test:
    runs-on: ubuntu-24.04
    container: nvidia/cuda:13.0.1-devel-ubuntu24.04
    timeout-minutes: 45
    steps:
      - run: apt-get update -qq && apt-get install -qq -y git python3-dev python3-venv
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: .ci/run

  wheels:
    runs-on: ubuntu-24.04
    # An older C library, so that the wheels install more widely.
    container: nvidia/cuda:13.0.1-devel-ubuntu22.04
    timeout-minutes: 30
    env:
      CXX: g++-12
      CUDAHOSTCXX: g++-12
    steps:
      - run: apt-get update -qq && apt-get install -qq -y git g++-12
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: |
            3.11
            3.12
      - run: make wheel
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist
