"""The package as users get it, and the shape of its source."""

import ast
import graphlib
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

from fixed_inductor import patterns, testing

ROOT = Path(__file__).parents[1]
LAYERS = ["backend", "passes", "patterns", "lowering"]
PRIVATE = ("torch._dynamo", "torch._inductor", "torch._functorch", "torch._higher_order_ops", "torch._subclasses")
PRIVATE += ("triton._", "triton.compiler", "triton.runtime.autotuner")

#: A module imports only from its own entry and those after it. A name stands for a module, or for a folder's rest.
ORDER = [
    "__init__",
    "__main__",
    "testing",
    "cli",
    "exporting",
    "backend",
    "measure",
    "recorder",
    "base",
    "report",
    "passes.pipeline",
    "passes.lint",
    "passes.cache",
    "passes.stages",
    "passes.driver",
    "passes.review",
    "passes.regions",
    "passes.adapters",
    "passes.__init__",
    "patterns.rules",
    "patterns.__init__",
    "patterns.rule",
    "patterns.events",
    "patterns.pattern",
    "patterns.edits",
    "patterns.analysis",
    "patterns.graph",
    "patterns.kernels",
    "patterns.verdicts",
    "patterns.listing",
    "patterns.value",
    "patterns.memo",
    "patterns.location",
    "patterns.comments",
    "patterns.ops",
    "patterns.signature",
    "lowering",
]

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removeprefix("backend."): path
    for folder in LAYERS
    for path in (ROOT / folder).rglob("*.py")
}


def our_imports(module):
    """The modules of this package that one imports at run time, with the names that it takes from each."""
    tree = ast.parse(MODULES[module].read_text())
    for_types = [node for node in tree.body if isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"]
    for node in set(ast.walk(tree)) - {inner for block in for_types for inner in ast.walk(block)}:
        assert not (isinstance(node, ast.Import) and "fixed_inductor" in ast.unparse(node))
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "fixed_inductor":
            package = node.module.split(".")[1:]
            for alias in node.names:
                paths = ([*package, alias.name], [*package, alias.name, "__init__"], package, [*package, "__init__"])
                yield next(name for name in map(".".join, paths) if name in MODULES), node.module, alias.name


def rank(module):
    (index,) = (index for index, entry in enumerate(ORDER) if f"{module}.".startswith(f"{entry}."))
    return index


def test_imports_run_one_way():
    graph = {module: {target for target, _, _ in our_imports(module)} for module in MODULES}
    assert not [(module, target) for module in graph for target in graph[module] if rank(target) < rank(module)]
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)  # No cycle in a folder either.


def test_only_the_adapters_touch_the_compilers_internals():
    others = {module: path.read_text() for module, path in MODULES.items() if not module.startswith("passes.adapters")}
    assert others and not [(module, name) for module, text in others.items() for name in PRIVATE if name in text]


RULE_MODULES = [module for module in MODULES if module.startswith("patterns.rules.")]


def test_rules_use_only_what_any_author_may():
    for module in RULE_MODULES:
        for target, source, name in our_imports(module):
            is_own = target.split(".")[:3] == module.split(".")[:3]
            is_public = source == "fixed_inductor.patterns" and name in patterns.__all__
            assert is_own or is_public or target.startswith("lowering."), (module, source, name)


def test_every_rule_file_is_loaded():
    files = {module.split(".")[2] for module in RULE_MODULES} - {"__init__"}
    assert files == {rule.name.replace("-", "_") for rule in patterns.builtin_rules()}
    loaded = {name.removeprefix("fixed_inductor.") for name in sys.modules}
    assert {module.removesuffix(".__init__") for module in RULE_MODULES} <= loaded
    assert not [mistake for rule in patterns.builtin_rules() for mistake in rule.mistakes]


def test_the_passes_name_no_rule():
    names = [name for rule in patterns.builtin_rules() for name in (rule.name, type(rule).__name__)]
    texts = {module: path.read_text() for module, path in MODULES.items() if module.startswith("passes.")}
    assert texts and not [(module, name) for module, text in texts.items() for name in names if name in text]


def test_the_reference_page_names_all_that_authors_get():
    page = (ROOT / "docs" / "writing-rules.md").read_text()
    members = [
        *patterns.Trait.__members__,
        *patterns.Failure.__members__,
        *(n for n in vars(patterns.Facts) if n[0] != "_"),
    ]
    assert not [name for name in (*patterns.__all__, *testing.__all__, *members) if not re.search(rf"\b{name}\b", page)]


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
        [sys.executable, "-S", "-E", "-c", script], cwd=tmp_path, check=True, capture_output=True, text=True
    )
    assert done.stdout.splitlines() == ["[[0.25, 0.5, 0.75]]", f"{site / 'fixed_inductor' / '__init__.py'} False"]
