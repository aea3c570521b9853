"""Holds the table of known names against whichever of its packages are installed, and fails if one has changed.

    python scripts/check_known_names.py [-v]
    python scripts/check_known_names.py --missing timm.layers

It reads the packages' source and imports none of it, so `pip install --no-deps --target DIR` with DIR on PYTHONPATH is
enough, also for a package that needs a GPU. A name fails if it has become an import of something that the table lacks,
if it has become an enum or stopped being one, or if unpickling it runs a method that nobody has read.
"""

import argparse
import ast
import sys
from collections import Counter
from functools import cache
from importlib.machinery import PathFinder
from importlib.util import resolve_name
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from ckpt_doctor.analyzer.safety.risk import usage
from ckpt_doctor.analyzer.safety.risk.known import ENTRIES, known
from ckpt_doctor.pickles.nodes import Global

HOOKS = {"__new__", "__setstate__", "__setattr__", "__getattr__", "__del__"}
"""The methods that run when an object is created and filled in without its constructor, or dropped."""
REVIEWED = set(Path(__file__).with_name("reviewed_hooks.txt").read_text().split("\n"))
ENUMS = {"enum.Enum", "enum.IntEnum", "enum.StrEnum", "enum.Flag", "enum.IntFlag"}


def source_of(module):
    """The module's .py file, or None if it is compiled, part of Python or not installed."""
    package, *inner = module.split(".")
    spec = None if package in sys.stdlib_module_names else PathFinder.find_spec(package)
    for root in (spec and spec.submodule_search_locations) or ():
        path = Path(root, *inner)
        for file in (path / "__init__.py", path.with_suffix(".py")):
            if file.is_file():
                return file
    return None


def top_level(statements):
    for statement in statements:
        if isinstance(statement, (ast.If, ast.Try, ast.With, ast.ExceptHandler)):
            for part in ("body", "handlers", "orelse"):
                yield from top_level(getattr(statement, part, ()))
        else:
            yield statement


@cache
def namespace(module):
    """What a module defines, as syntax trees, and what it imports or renames, as dotted names. "*" lists modules."""
    file, names = source_of(module), {"*": []}
    if file is None:
        return names
    package = module if file.name == "__init__.py" else module.rpartition(".")[0]
    for statement in top_level(ast.parse(file.read_bytes()).body):
        match statement:
            case ast.ClassDef(name=name) | ast.FunctionDef(name=name):
                if not isinstance(names.get(name), ast.ClassDef):
                    names[name] = statement
            case ast.Import(names=aliases):
                names |= {each.asname: each.name for each in aliases if each.asname}
            case ast.ImportFrom(names=aliases):
                home = resolve_name("." * statement.level + (statement.module or ""), package)
                if aliases[0].name == "*":
                    names["*"].append(home)
                else:
                    names |= {each.asname or each.name: f"{home}.{each.name}" for each in aliases}
            case ast.Assign(targets=[ast.Name(id=name)], value=ast.Name() | ast.Attribute() as value):
                names.setdefault(name, dotted(value, module, names))
            case ast.Assign(targets=[ast.Name(id=name)]) | ast.AnnAssign(target=ast.Name(id=name)):
                names.setdefault(name, statement)
    return names


def dotted(expression, module, names):
    """The full name of an expression such as `nn.Module` or `Space[int]`."""
    first, dot, rest = ast.unparse(expression).partition("[")[0].partition(".")
    meaning = names.get(first, first if dot else None)
    return f"{meaning if isinstance(meaning, str) else f'{module}.{first}'}{dot}{rest}"


@cache
def definition(name, depth=0):
    """Follow imports to where a name is defined. Gives its name there, and its tree or None."""
    module, _, short = name.rpartition(".")
    if not module or depth > 12:
        return name, None
    found = namespace(module).get(short)
    if isinstance(found, str):
        return definition(found, depth + 1)
    if found is not None:
        return name, found
    through_stars = (definition(f"{home}.{short}", depth + 1) for home in namespace(module)["*"])
    return next((each for each in through_stars if each[1]), (name, None))


def ancestry(name, seen=()):
    """The class and all its bases, each with its tree or None."""
    name, tree = definition(name)
    if name not in seen:
        yield name, tree
        module = name.rpartition(".")[0]
        for base in getattr(tree, "bases", ()):
            yield from ancestry(dotted(base, module, namespace(module)), (*seen, name))


def unread_hooks(name):
    methods = ((owner, each) for owner, tree in ancestry(name) if isinstance(tree, ast.ClassDef) for each in tree.body)
    hooks = {f"{owner}.{method.name}" for owner, method in methods if getattr(method, "name", "") in HOOKS}
    return sorted(hooks - REVIEWED)


def faults_of(name, entry):
    home, tree = definition(name)
    has_only_moved = (home.split(".")[0], home.split(".")[-1]) == (name.split(".")[0], name.split(".")[-1])
    if not has_only_moved and not known(Global(*home.rsplit(".", 1))):
        yield f"it is an import of {home}, which the table lacks"
    if not isinstance(tree, ast.ClassDef) or entry.usage is usage.mentioned:
        return
    is_enum = any(base in ENUMS for base, _ in ancestry(name))
    if is_enum != (entry.usage is usage.member):
        yield "it is an enum" if is_enum else "it is no enum"
    for hook in unread_hooks(name):
        yield f"loading it runs {hook}; read that, then add it to reviewed_hooks.txt"


def check(is_verbose):
    checked, absent, faults = Counter(), {}, []
    for module, short in sorted({member for entry in ENTRIES for member in entry.members()}):
        package, name = module.partition(".")[0], f"{module}.{short}"
        if source_of(package) is None:
            continue
        home, tree = definition(name)
        if tree is None and home.partition(".")[0] == package:
            absent.setdefault(package, []).append(name)
        else:
            checked[package] += 1
            faults += [f"{name}: {fault}" for fault in faults_of(name, known(Global(module, short)))]
    for package in sorted({*checked, *absent}):
        others = absent.get(package, [])
        print(f"{package}: {checked[package]} checked, {len(others)} compiled or of other releases")
        if is_verbose:
            print("".join(f"  {name}\n" for name in others), end="")
        if not checked[package]:
            faults.append(f"{package}: it defines none of the table's names")
    print("\n".join(faults) or "The table matches the installed packages.")
    return 1 if faults else 0


def modules_under(prefix):
    file = source_of(prefix)
    if file is None or file.name != "__init__.py":
        return [prefix]
    inner = (path.relative_to(file.parent).with_suffix("").parts for path in sorted(file.parent.rglob("*.py")))
    return [".".join([prefix, *parts]).removesuffix(".__init__") for parts in inner]


def list_missing(prefix):
    """Print the classes that the table lacks, with their bases and the hooks to read first."""
    for module in modules_under(prefix):
        for short, tree in namespace(module).items():
            if isinstance(tree, ast.ClassDef) and not known(Global(module, short)):
                _, *bases = dict(ancestry(f"{module}.{short}"))
                print(f"{module}: {short} ({', '.join(bases)})", *unread_hooks(f"{module}.{short}"))
    return 0


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("-v", "--verbose", action="store_true", help="list the names that no source file defines")
    parser.add_argument("--missing", metavar="MODULE", help="list the classes under MODULE that the table lacks")
    arguments = parser.parse_args()
    return list_missing(arguments.missing) if arguments.missing else check(arguments.verbose)


if __name__ == "__main__":
    sys.exit(main())
