name: speedgap
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - pip
  # conda-forge's TensorFlow Probability pins an old TensorFlow, so the packages come from PyPI.
  - pip:
      - --constraint constraints.txt
      - --editable .[notebooks,tensorflow,peers,dev]
