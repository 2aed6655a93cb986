# An API that YAML cannot describe: a list of files, each in JSON Lines.
stream: exports
python: connectors/exports.py:fetch
options: {url: "${EXPORTS_URL}", token: "${EXPORTS_TOKEN}"}
