"""Imports run one way, and what depends on Linux or on another library's private names stays in designated modules."""

import ast
import graphlib
import re
from pathlib import Path

import envfactory

PACKAGE = Path(envfactory.__file__).parent
SOURCES = {path.relative_to(PACKAGE): path.read_text() for path in PACKAGE.rglob("*.py")}
MODULES = {".".join(path.with_suffix("").parts).removesuffix(".__init__"): path for path in SOURCES}
LAYERS = [
    {"core.errors"},
    {"utils"},
    {"config"},
    {"core", "ipc"},
    {"serialization", "transforms", "randomization"},
    {"tasks"},
    {"single_env"},
    {"simulator"},
    {"run"},
    {"simulators", "wrappers", "recording"},
    {"pipeline", "registry"},
    {"execution"},
    {"vector", "preparation"},
    {"factory"},
    {"adapters", "testing", "vector_env_factory"},
    {"bench"},
    {"cli"},
    {"__init__"},
    {"__main__"},
]


def find_imports(module):
    """Return the package's modules that `module` imports, anywhere in its file."""
    imports = set()
    for node in ast.walk(ast.parse(SOURCES[MODULES[module]])):
        if isinstance(node, ast.ImportFrom) and not node.level and node.module.partition(".")[0] == "envfactory":
            source = node.module.removeprefix("envfactory").lstrip(".")
            for name in node.names:
                submodule = f"{source}.{name.name}".lstrip(".")
                imports.add(submodule if submodule in MODULES else source or "__init__")
    return imports - {module}


def get_package(module):
    return module if module == "core.errors" else module.partition(".")[0]


def get_layer_index(module):
    return next(index for index, names in enumerate(LAYERS) if get_package(module) in names)


def test_a_package_imports_only_from_the_layers_below_it():
    upward_imports = [
        f"{module} imports {other}"
        for module in MODULES
        for other in find_imports(module)
        if get_package(other) != get_package(module) and get_layer_index(other) >= get_layer_index(module)
    ]
    assert upward_imports == []


def test_there_is_no_import_cycle():
    order = graphlib.TopologicalSorter({module: find_imports(module) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


def test_only_the_registry_and_commands_import_simulators():
    users = {
        path.parts[0]
        for path, text in SOURCES.items()
        if "envfactory.simulators." in text and path.stem != "stored_names"
    }
    assert users <= {"simulators", "registry.py", "cli", "bench"}


def test_linux_only_calls_are_in_one_package():
    linux_only = r"IS_LINUX|sys\.platform|sched_[gs]et|memfd_create|[\"']/proc|[\"']/sys|[\"']/dev/shm|os\.waitid"
    users = {path for path, text in SOURCES.items() if re.search(linux_only, text)}
    assert {str(path) for path in users if path.parts[0] != "ipc"} == {"utils/system.py"}


def test_other_libraries_private_names_are_only_in_the_modules_for_them():
    def is_private(node):
        return isinstance(node, ast.Attribute) and re.match("_[a-z]", node.attr)

    nodes = {path: list(ast.walk(ast.parse(text))) for path, text in SOURCES.items() if "private" not in path.stem}
    defined_names = {"_replace", "_asdict", "_fields"}  # of named tuples, which are public
    for node in (node for file_nodes in nodes.values() for node in file_nodes):
        if isinstance(node, ast.FunctionDef | ast.Name):
            defined_names.add(getattr(node, "name", None) or node.id)
        elif is_private(node) and isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
            defined_names.add(node.attr)
    uses = [
        (str(path), node)
        for path in nodes
        for node in nodes[path]
        if is_private(node) and node.attr not in defined_names
    ]
    # A subclass may use what its base class provides for it.
    assert [(path, node.attr) for path, node in uses if ast.unparse(node.value) != "self"] == []
