"""Imports every module on whichever Python runs this, with stand-ins for all libraries.

GPU images have Python 3.12. It has no lazy imports, evaluates annotations at once, and lacks newer syntax and names.
"""

import sys
from importlib import import_module
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType

ROOT = Path(__file__).parents[1]


class Anything(type):
    """A class that can be subclassed, called, indexed and combined, and that has every attribute."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return StandIn

    def __iter__(cls):
        return iter(())

    def _another(cls, *arguments, **options):
        return StandIn

    __call__ = __getitem__ = __truediv__ = __mul__ = __rmul__ = __add__ = __radd__ = __sub__ = __neg__ = _another


class StandIn(metaclass=Anything):
    def __init_subclass__(cls, **options):
        pass


class Library(ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (StandIn,), {})


class Libraries:
    def find_spec(self, name, path, target=None):
        is_library = name.partition(".")[0] not in {*sys.stdlib_module_names, "trl_watermark"}
        return ModuleSpec(name, self, is_package=True) if is_library else None

    def create_module(self, spec):
        return Library(spec.name)

    def exec_module(self, module):
        pass


sys.dont_write_bytecode = True
sys.path.insert(0, str(ROOT))
sys.meta_path.append(Libraries())
paths = [path for path in sorted(ROOT.glob("trl_watermark/**/*.py")) if path.stem != "__main__"]
for path in paths:
    import_module(".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"))
print(f"{len(paths)} modules import on Python {sys.version.split()[0]}.")
