name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 180
    env:
      # torch comes as a CUDA build of several GB, and the disk has no room for a second copy.
      PIP_NO_CACHE_DIR: "1"
      # The heavy tests run each night, and when the workflow is started by hand.
      ALL: ${{ contains(fromJSON('["schedule", "workflow_dispatch"]'), github.event_name) && '--all' || '' }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0  # a heavy test builds the first release from its commit
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - name: Install Graphviz
        run: sudo apt-get update -qq && sudo apt-get install -qq --yes graphviz
      - run: .ci/run $ALL
