name: Qdrant server

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  server:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        qdrant: [download/v1.19.0, latest/download]
        part: [suites, cluster]
    env:
      QDRANT_BIN: /tmp/qdrant
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install --constraint constraints.txt --editable ".[all,dev]"
      - name: Fetch Qdrant's own release
        run: >
          curl --fail --silent --show-error --location --retry 3
          https://github.com/qdrant/qdrant/releases/${{ matrix.qdrant }}/qdrant-x86_64-unknown-linux-musl.tar.gz
          | tar --extract --gzip --directory /tmp qdrant
        shell: bash
      - name: Run the suites over REST and gRPC
        if: matrix.part == 'suites'
        run: |
          pytest -n 2 --dist loadfile integration/{qdrant,conformance,migration,cli} -k qdrant
          MEANBIT_QDRANT_ENGINE=rest pytest integration/frameworks -k qdrant
          MEANBIT_QDRANT_ENGINE=grpc pytest integration/frameworks -k qdrant
      - name: Migrate on three nodes that are killed and restarted
        if: matrix.part == 'cluster'
        run: python -m benchmarks.qdrant_cluster outages --rounds 20
