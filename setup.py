"""What pyproject.toml cannot say: `benchmarks/` is installed inside rocmfx, for `rocmfx bench`."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["rocmfx*"]), "rocmfx.benchmarks"],
    package_dir={"rocmfx": "rocmfx", "rocmfx.benchmarks": "benchmarks"},
)
