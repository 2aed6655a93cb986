- id: headrace-check
  name: headrace check
  description: Lints a Headrace workspace, and runs its contracts' fixtures.
  entry: headrace check
  language: python
  # A pattern of files would miss a commit that only deletes one.
  always_run: true
  pass_filenames: false
