version: 1
env:
  pass: [ASDF_DATA_DIR]
