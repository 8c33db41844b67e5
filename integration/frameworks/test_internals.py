"""The private members of the frameworks that we rely on are listed, and exist."""

import ast
import inspect

import pytest

from meanbit.adapters import langchain, llamaindex
from meanbit.adapters.langchain import _internals as langchain_internals
from meanbit.adapters.llamaindex import _internals as llamaindex_internals
from meanbit.core.errors import MissingExtra


def private_names(kind):
    nodes = ast.walk(ast.parse(inspect.getsource(kind)))
    names = {getattr(node, "attr", None) or getattr(node, "name", None) or "" for node in nodes}
    return {name for name in names if name.startswith("_") and not name.endswith("__")}


@pytest.mark.parametrize(
    ("package", "internals"), [(langchain, langchain_internals), (llamaindex, llamaindex_internals)]
)
def test_every_private_member_in_use_is_listed_and_exists(package, internals):
    for name in package.__all__:
        ours = getattr(package, name)
        theirs = ours.__bases__[-1]
        shared = private_names(ours) & {*dir(theirs), *private_names(theirs)}
        assert shared <= set(internals.USED.get(name, ()))
        if name in internals.USED:
            internals.check(theirs)


def test_a_missing_member_is_named():
    class FAISS:
        def __init__(self):
            self._normalize_L2 = self._select_relevance_score_fn = None

    with pytest.raises(MissingExtra, match="_FAISS__add"):
        langchain_internals.check(FAISS)
