# Copy this to .github/workflows/. It expects requirements.txt to pin Headrace.
name: contracts
on: pull_request
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      # A pull request is checked out as a merge, whose first parent is the branch that it goes into.
      - uses: actions/checkout@v4
        with:
          fetch-depth: 2
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
      - run: pip install --requirement requirements.txt
      - run: headrace check --base HEAD^1 --format github
