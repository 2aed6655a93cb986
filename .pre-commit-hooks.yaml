- id: headrace-check
  name: headrace check
  description: Lints a Headrace workspace, and runs its contracts' fixtures.
  entry: headrace check
  language: python
  files: (?i)\.(ya?ml|avsc)$
  pass_filenames: false
