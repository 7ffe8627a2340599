"""Lets SGLang's server be imported on a machine that has none of its compiled kernel packages."""

import importlib.abc
import importlib.machinery
import sys
import types

ABSENT = {"sgl_kernel"}


class _AbsentName(type):
    """A name from an absent package. It can be imported and subclassed, but calling it is an error."""

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _AbsentName(f"{cls.__name__}.{name}", (), {})

    def __call__(cls, *args, **kwargs):
        if sys._getframe(1).f_code.co_name == "<module>":  # some modules make constants as they are imported
            return cls
        raise NotImplementedError(f"{cls.__name__} is not installed, and has no stand-in")


class _AbsentModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return _AbsentName(f"{self.__name__}.{name}", (), {})


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Answers an import of one of `packages`, or of anything inside one, with a new `module_class`."""

    def __init__(self, packages, module_class):
        self._packages, self._module_class = packages, module_class

    def find_spec(self, name, path, target=None):
        if any(name == package or name.startswith(f"{package}.") for package in self._packages):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return self._module_class(spec.name)

    def exec_module(self, module):
        pass


def install():
    """Call this before the first `import sglang`."""
    # PyPI's torchvision is built for CUDA. Its Python half works if it does not register its native operators.
    sys.modules["torchvision._meta_registrations"] = types.ModuleType("torchvision._meta_registrations")
    sys.meta_path.append(Finder(ABSENT, _AbsentModule))
