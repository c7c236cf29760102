name: Tests

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1" # weekly, with the full suite
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: ${{ contains(fromJSON('["push", "pull_request"]'), github.event_name) && 90 || 360 }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Make room for three installs of torch
        run: sudo rm -rf /usr/share/dotnet /usr/local/lib/android /opt/ghc
      # The tests start a SLURM cluster, which needs root. Debian has Chromium as an ordinary package.
      - name: Run the checks and the tests
        env:
          ARGUMENTS: ${{ contains(fromJSON('["push", "pull_request"]'), github.event_name) && ' ' || '--full' }}
        run: |
          docker run --rm --init --privileged --shm-size=4g --env ARGUMENTS --volume "$PWD:/tuneharness" \
            --workdir /tuneharness python:3.11-bookworm \
            bash -c 'git config --global --add safe.directory /tuneharness && .ci/run $ARGUMENTS'
