# Python and PyTorch come from conda-forge, which picks the CPU or the CUDA build to suit the
# machine. Everything else is listed in pyproject.toml and installed by pip.
name: megatron-bootcamp
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - pytorch>=2.11,<2.15
  - pip
