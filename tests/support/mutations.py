"""Hypothesis strategies that spoil a JSON tree or a file's bytes a little."""

import copy
import math

from hypothesis import strategies as st

NUMBERS = [0, 1, -1, 2, 0.5, 4096, 2**31, 2**53, 2**62, 2**63, 2**64, 10**400, 1e-320, 1e308]
NUMBERS += [math.inf, -math.inf, math.nan]
TEXTS = ["", ".", "..", "/", "../outside.safetensors", "a/../../outside.safetensors", "\0", "é"]
TEXTS += ["\ud800", "\udcff", "x" * 300, "optimizer", "fastoffload.json", "model.safetensors"]
TEXTS += ["F16", "BF16", "F32", "F64", "I16", "I32", "I64", "U8", "BOOL", "C64", "F8_E5M2"]
TEXTS += ["dict", "tuple", "tensor", "params", "lr", "step", "loss_scale", "__metadata__"]

VALUES = st.recursive(
    st.sampled_from([None, True, False, *NUMBERS]) | st.sampled_from(TEXTS),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(TEXTS), inner, max_size=2)
    ),
    max_leaves=4,
)


def _places(node):
    """Each (container, key) in the tree."""
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(len(node)):
            yield node, key
            yield from _places(node[key])


def _nearby(value):
    if type(value) in (int, float) and abs(value) < 2**64:
        return st.sampled_from([value + 1, value - 1, value + 8, value * 2, -value, str(value)])
    if isinstance(value, str):
        return st.sampled_from([value[:-1], value + "0", value.upper(), f"./{value}", f"/{value}"])
    return st.sampled_from([[value], {"tuple": value}])


@st.composite
def trees(draw, tree, values=VALUES):
    """`tree`, with one to three of its nodes replaced, removed, renamed or swapped."""
    root = [copy.deepcopy(tree)]
    for _ in range(draw(st.sampled_from([1, 1, 1, 2, 3]))):
        places = list(_places(root))
        node, key = draw(st.sampled_from(places[::-1]))
        other = draw(st.sampled_from([k for each, k in places if each is node]))
        how = draw(st.sampled_from(["nudge", "replace", "remove", "rename", "copy", "swap"]))
        if how == "nudge":
            node[key] = draw(_nearby(node[key]))
        elif how == "remove" and node is not root:
            del node[key]
        elif how == "rename" and isinstance(node, dict):
            node[str(draw(_nearby(key) | st.sampled_from(TEXTS)))] = node.pop(key)
        elif how == "copy" and other != key:
            node[key] = copy.deepcopy(node[other])
        elif how == "swap" and other != key:
            node[key], node[other] = node[other], node[key]
        else:
            node[key] = copy.deepcopy(draw(values))
    return root[0]


@st.composite
def byte_strings(draw, data, within=None):
    """`data` with a bit flipped, a run replaced, or its end cut off, in its first bytes."""
    at = draw(st.integers(0, (within or len(data)) - 1))
    how = draw(st.sampled_from(["flip", "splice", "cut"]))
    if how == "flip":
        return data[:at] + bytes([data[at] ^ 1 << draw(st.integers(0, 7))]) + data[at + 1 :]
    if how == "splice":
        return data[:at] + draw(st.binary(max_size=8)) + data[at + draw(st.integers(0, 8)) :]
    return data[:at]
