"""The package as users get it, and the shape of its source."""

import ast
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
LAYERS = ["backend", "passes", "patterns", "lowering"]
PRIVATE = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch._higher_order_ops", "torch._subclasses")


def imports(folder):
    for path in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                yield from ((path, f"{node.module}.{alias.name}") for alias in node.names)
            elif isinstance(node, ast.Import):
                yield from ((path, alias.name) for alias in node.names)


@pytest.mark.parametrize("folder", ["passes", "patterns", "lowering"])
def test_imports_run_one_way(folder):
    below = LAYERS[LAYERS.index(folder) :]
    ours = [(path, name) for path, name in imports(folder) if name.startswith("fixed_inductor.")]
    assert ours and not [(path.name, name) for path, name in ours if name.split(".")[1] not in below]


@pytest.mark.parametrize("folder", ["backend", "patterns", "lowering"])
def test_only_the_passes_touch_the_compilers_internals(folder):
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths and not [(path.name, name) for path in paths for name in PRIVATE if name in path.read_text()]


def test_a_wheel_holds_one_package_and_repairs_a_program(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info", "__pycache__"))
    build = "import setuptools.build_meta as m, sys; m.build_wheel(sys.argv[1])"
    subprocess.run([sys.executable, "-c", build, tmp_path], cwd=source, check=True, capture_output=True)
    (wheel,) = tmp_path.glob("*.whl")
    zipfile.ZipFile(wheel).extractall(site)
    assert [path.name for path in site.iterdir() if path.suffix != ".dist-info"] == ["fixed_inductor"]
    assert len(list(site.rglob("*.py"))) == sum(len(list((ROOT / folder).rglob("*.py"))) for folder in LAYERS)

    script = f"""
import sys
sys.path += [{str(site)!r}, {sysconfig.get_path("purelib")!r}]
import torch
look_up = torch.compile(lambda ids, table: table[ids].to(ids.dtype), backend="fixed_inductor")
print(look_up(torch.tensor([0]), torch.tensor([[0.25, 0.5, 0.75]])).tolist())
print(sys.modules["fixed_inductor"].__file__, "bitsandbytes" in sys.modules)
"""
    # Without `site`, the editable install is out of sight.
    done = subprocess.run(
        [sys.executable, "-S", "-c", script], cwd=tmp_path, check=True, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["[[0.25, 0.5, 0.75]]", f"{site / 'fixed_inductor' / '__init__.py'} False"]
