"""Every public name says how to call it."""

import inspect
from functools import cached_property

import tensorlink
from tensorlink import pipeline, testing
from tensorlink.split._stage import SplitStage

TORCHS_OWN = {"extra_repr"}  # which only torch calls


def public_names():
    exported = [getattr(package, name) for package in (tensorlink, pipeline, testing) for name in package.__all__]
    for each in filter(callable, [*exported, SplitStage]):
        yield each.__name__, each
        for name in dir(each) if inspect.isclass(each) else ():
            owner = next(base for base in each.__mro__ if name in vars(base))
            is_public = not name.startswith("_") and name not in TORCHS_OWN
            if is_public and owner.__module__.startswith("tensorlink"):
                member = getattr(each, name)
                if inspect.isroutine(member) or isinstance(member, property | cached_property):
                    yield f"{each.__name__}.{name}", member


def test_every_public_name_has_a_docstring():
    names = dict(public_names())
    assert {"split", "run_peers", "GroupClient.send", "GroupServer.address", "SplitStage.generate"} <= names.keys()
    assert [name for name, each in names.items() if not each.__doc__] == []
