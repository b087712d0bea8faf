"""Parsing of user-supplied YAML, with limits on nesting depth and alias expansion."""

from itertools import chain
from typing import NamedTuple

from ruamel.yaml import YAML, YAMLError
from ruamel.yaml.composer import ComposerError
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode

from pipeline.utils.errors import UserError, get_first_line

MAX_DEPTH = 50
# Aliases may expand a document to this multiple of its length, plus the allowance. Both are in characters.
_EXPANSION_FACTOR = 10
_EXPANSION_ALLOWANCE = 200_000

_MAX_DEPTH_MESSAGE = f"it is nested over the limit of {MAX_DEPTH} levels"


class _Extent(NamedTuple):
    """The size in characters and the depth of a node, with every alias expanded."""

    size: int
    depth: int


def _measure_node(node: Node, max_size: int, extents: dict[int, _Extent | None]) -> _Extent:
    """Return the extent of `node`, or raise if it exceeds `max_size` or `MAX_DEPTH`.

    `extents` memoizes by node id, so an aliased node is visited once. None marks an ancestor of `node`.
    """
    if isinstance(node, ScalarNode):
        return _Extent(size=1 + len(node.value), depth=0)
    if id(node) in extents:
        if (extent := extents[id(node)]) is None:
            problem = f"the anchor &{node.anchor} contains its own alias"
            raise ComposerError(problem=problem, problem_mark=node.start_mark)
        return extent
    extents[id(node)] = None
    children = chain.from_iterable(node.value) if isinstance(node, MappingNode) else node.value
    child_extents = [_measure_node(child, max_size, extents) for child in children]
    size = 1 + sum(child.size for child in child_extents)
    depth = 1 + max((child.depth for child in child_extents), default=0)
    if depth > MAX_DEPTH:
        raise ComposerError(problem=_MAX_DEPTH_MESSAGE, problem_mark=node.start_mark)
    if size > max_size:
        problem = f"its aliases expand to over the limit of {max_size:,} characters"
        raise ComposerError(problem=problem, problem_mark=node.start_mark)
    extents[id(node)] = extent = _Extent(size, depth)
    return extent


def parse_yaml(text: str, origin: str) -> object:
    """Parse `text`. `origin` names the file or the override key in error messages."""
    yaml = YAML(typ="safe", pure=True)
    try:
        if (root := yaml.compose(text)) is None:
            return None
        _measure_node(root, _EXPANSION_FACTOR * len(text) + _EXPANSION_ALLOWANCE, {})
        return yaml.constructor.construct_document(root)
    except RecursionError:
        raise UserError(f"{origin}: not valid YAML: {_MAX_DEPTH_MESSAGE}") from None
    # ruamel.yaml raises built-in exceptions for an unhashable key, a mistagged value or a bad directive.
    except (YAMLError, ValueError, TypeError, LookupError, AssertionError) as error:
        mark = getattr(error, "problem_mark", None)
        problem = (getattr(error, "problem", None) or get_first_line(error)).split(" with value")[0]
        location = f"{origin}, line {mark.line + 1}" if mark else origin
        raise UserError(f"{location}: not valid YAML: {problem}") from None
