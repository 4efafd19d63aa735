"""Data flows one way: a layer imports only itself and those before it."""

import ast
from importlib.util import resolve_name
from pathlib import Path

import pytest

import ratefit
from ratefit.families import FAMILIES
from ratefit.latent import LATENT_TERMS

PACKAGE = Path(ratefit.__file__).parent
LAYERS = ["data", "linalg", "families", "latent", "sampling", "formula", "model", "optimization"]
LAYERS += ["posterior", "validation", "covariance"]
LAYERS += ["results postestimation epidemiology", "serialization", "presentation", "api"]
# The public namespaces come next, and the command line may use them as any program would.
LAYERS += ["priors", "datasets", "plot", "cli", "__init__", "__main__"]
SOURCES = {path.relative_to(PACKAGE).as_posix(): path for path in sorted(PACKAGE.rglob("*.py"))}


def get_rank(name):
    """The layer of something directly under `ratefit`. Small modules come before all the others."""
    for index, layer in enumerate(LAYERS):
        if name in layer.split():
            return index
    assert not (PACKAGE / name).is_dir(), f"{name} is missing from LAYERS"
    return -1 if (PACKAGE / f"{name}.py").exists() else LAYERS.index("__init__")


def list_imports(source, text):
    """What a file imports from directly under `ratefit`, wherever in the file it does so."""
    package = ".".join(["ratefit", *Path(source).parent.parts])
    for node in ast.walk(ast.parse(text)):
        names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        if isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{module}.{alias.name}" for alias in node.names]
        yield from (f"{name}.__init__".split(".")[1] for name in names if name.split(".")[0] == "ratefit")


def list_upward_imports(source, text):
    own = get_rank(Path(source).parts[0].removesuffix(".py"))
    return {name for name in list_imports(source, text) if get_rank(name) > own}


def test_imports_go_only_to_earlier_layers():
    violations = {
        source: list_upward_imports(source, path.read_text("utf-8")) for source, path in SOURCES.items()
    }
    assert {source: names for source, names in violations.items() if names} == {}


@pytest.mark.parametrize(
    "text",
    ["import ratefit", "from ratefit import fit", "from ..api import x", "def f(): import ratefit.cli"],
)
def test_an_upward_import_would_be_seen(text):
    assert list_upward_imports("data/frames.py", text)


def test_nothing_is_evaluated_as_python():
    uses = [
        f"{source}:{node.lineno}"
        for source, path in SOURCES.items()
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Name) and node.id in ("eval", "exec", "compile", "__import__")
    ]
    assert uses == []


def test_the_samplers_import_no_model_code():
    sources = [source for source in SOURCES if source.startswith("sampling/")]
    names = {name for source in sources for name in list_imports(source, SOURCES[source].read_text("utf-8"))}
    assert {name for name in names if get_rank(name) >= 0} == {"sampling"}


def test_no_code_tests_which_family_or_latent_term_it_has():
    names = {*FAMILIES, *LATENT_TERMS}
    names |= {kind.__name__ for kind in (*FAMILIES.values(), *LATENT_TERMS.values())}
    branches = [
        f"{source}:{node.lineno}"
        for source, path in SOURCES.items()
        if not source.startswith(("families/", "latent/", "serialization/migrations"))
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Compare | ast.MatchValue | ast.MatchClass)
        or (isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"))
        if any(getattr(item, "id", getattr(item, "value", None)) in names for item in ast.walk(node))
    ]
    assert branches == []
