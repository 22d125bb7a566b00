name: keep-logs
description: Saves the logs of the tests' heads and guests
runs:
  using: composite
  steps:
    - shell: bash
      run: sudo find target/test-runs -maxdepth 3 -name '*.log' | sudo tar --create --gzip --file logs.tar.gz --files-from -
    - uses: actions/upload-artifact@v4
      with:
        name: logs-${{ github.job }}
        path: logs.tar.gz
