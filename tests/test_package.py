"""The package as users get it."""

import ast
import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

USE = """
import sys, torch
layer, x = torch.nn.Linear(32, 16).bfloat16(), torch.ones(2, 32).bfloat16()
options = {"emulate": "mi300x", "select": "force", "strict": True}
assert "rocmfx" not in sys.modules
with torch.no_grad():
    got = torch.compile(layer, backend="rocmfx", options=options)(x)
    torch.testing.assert_close(got, layer(x))
import rocmfx
print(rocmfx.__file__, rocmfx.report().decisions[0].kernel)
"""


def run(*command, **kwargs):
    done = subprocess.run(command, capture_output=True, text=True, **kwargs)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_elsewhere_the_backend_is_found_by_name(source, tmp_path):
    project, site = tmp_path / "project", tmp_path / "site"
    shutil.copytree(
        ROOT, project, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__")
    )
    pip = sys.executable, "-m", "pip"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, project)
        (requirement,) = tmp_path.glob("rocmfx-*.whl")
    else:
        git = "git", "-c", "user.name=test", "-c", "user.email=test@example.com"
        for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "test"]):
            run(*git, *step, cwd=project)
        requirement = f"git+{project.as_uri()}"
    run(*pip, "install", "--no-deps", "--no-compile", "--target", site, requirement)
    installed = {path.name for path in site.iterdir() if path.suffix != ".dist-info"}
    assert installed - {"bin"} == {"rocmfx"} and (site / "rocmfx" / "py.typed").exists()
    assert "rocmfx = rocmfx.backend" in next(site.glob("*.dist-info/entry_points.txt")).read_text()
    output = run(
        sys.executable, "-c", USE, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(site)}
    )
    assert output.split() == [str(site / "rocmfx" / "__init__.py"), "triton.linear"]


def test_importing_changes_no_global_setting():
    code = """
import os, sys, rocmfx
assert "torch" not in sys.modules
import torch, torch._dynamo, torch._inductor.config, torch._functorch.config
def settings():
    layers = torch._dynamo, torch._inductor, torch._functorch, torch.compiler
    configs = repr([layer.config.get_config_copy() for layer in layers])
    matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
    return configs, dict(os.environ), matmul.allow_tf32, cudnn.benchmark
before = settings()
import rocmfx.backend, rocmfx.pipeline
from rocmfx import *
assert settings() == before and "aiter" not in sys.modules and not torch.cuda.is_initialized()
"""
    run(sys.executable, "-c", code)


def test_a_torch_that_is_too_old_gets_one_warning_and_inductor():
    code = """
import warnings, torch, torch._inductor.compile_fx, rocmfx
torch.__version__ = type(torch.__version__)("2.8.0a0+git")
with warnings.catch_warnings(record=True) as caught:
    for function in (lambda x: x + 1, lambda x: x * 2):
        assert torch.compile(function, backend="rocmfx")(torch.ones(1)) == 2
print(*(x.message for x in caught if "rocmfx" in str(x.message)), sep="\\n")
assert len(rocmfx.report().decisions) == 2
try:
    rocmfx.explain
except ImportError as error:
    print(error)
"""
    lines = run(sys.executable, "-c", code).splitlines()
    assert len(lines) == 2 and all("install torch 2.9 or later" in line for line in lines)


def test_no_requirement_names_a_version_of_torch_or_asks_for_triton():
    needs = [x for x in importlib.metadata.requires("rocmfx") if "extra" not in x]
    assert [x for x in needs if x.startswith(("torch", "triton"))] == ["torch"]


def imports(folder):
    for path in (ROOT / "rocmfx" / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.relative_to(ROOT), start + alias.name) for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("passes", ("rocmfx.kernels", "rocmfx.targets", "rocmfx._triton", "triton")),
        ("kernels", ("rocmfx.passes", "rocmfx.graph", "rocmfx.options", "torch.fx")),
        ("problems", ("rocmfx.passes", "rocmfx.kernels", "rocmfx.targets", "torch.fx", "triton")),
    ],
)
def test_passes_know_no_hardware_and_kernels_no_graphs(folder, forbidden):
    assert [found for found in imports(folder) if found[1].startswith(forbidden)] == []


def test_private_modules_are_imported_in_one_place_each():
    def is_private(name):
        library, *rest = name.split(".")
        return library in ("torch", "triton") and any(x[0] == "_" != x[1] for x in rest)

    found = [x for x in imports("") if is_private(x[1])]
    assert found and [x for x in found if x[0].parts[1] != "_" + x[1].split(".")[0]] == []


def test_importing_the_passes_loads_no_kernel_and_few_files_lie_loose():
    code = """
import sys, rocmfx.passes.registry
print([name for name in sys.modules if name.startswith(("rocmfx.kernels", "rocmfx._triton"))])
"""
    assert run(sys.executable, "-c", code).strip() == "[]"
    assert sum(path.is_file() for path in (ROOT / "rocmfx").iterdir()) <= 14
