name: CPU
on:
  push:
    branches: [main]
  pull_request:
permissions:
  contents: read
concurrency:
  group: cpu-${{ github.ref }}
  cancel-in-progress: true
jobs:
  test:
    runs-on: ubuntu-24.04
    container: # Debian has Chromium, Slurm and the site to crawl as plain packages
      image: debian:bookworm
      options: --init
    timeout-minutes: 75
    steps:
      - run: apt-get update -qq && apt-get install -qq bzip2 ca-certificates curl git
      - uses: actions/checkout@v4
      - run: git config --global --add safe.directory '*'
      - uses: mamba-org/setup-micromamba@v2
      - run: .ci/run
