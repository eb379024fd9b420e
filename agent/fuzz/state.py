"""Fuzzes the description of a state, which a joiner gets from its donor and a checkpoint holds."""

import json
import sys

import atheris
import numpy
import torch

with atheris.instrument_imports(include=["reknit"]):
    from reknit._state import _codec

REFUSALS = (ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RuntimeError)
TYPES = [torch.float32, torch.bfloat16, torch.int64, torch.bool, torch.complex64]


def value(data, depth=0):
    def several():
        return [value(data, depth + 1) for _ in range(data.ConsumeIntInRange(0, 3 * (depth < 4)))]

    def tensor():
        shape = data.ConsumeIntListInRange(data.ConsumeIntInRange(0, 3), 0, 3)
        whole = torch.arange(torch.Size(shape).numel()).view(shape).to(data.PickValueInList(TYPES))
        return whole.movedim(0, -1)[..., :: data.ConsumeIntInRange(1, 2)] if shape else whole

    makers = [
        *(data.ConsumeBool, data.ConsumeFloat, lambda: data.ConsumeInt(9), lambda: None),
        *(lambda: data.ConsumeUnicode(6), lambda: data.ConsumeBytes(4), tensor, several),
        lambda: tuple(several()),
        lambda: {data.ConsumeUnicode(3): item for item in several()},
        lambda: frozenset(data.ConsumeIntList(3, 1)),
        lambda: numpy.array(data.ConsumeIntList(data.ConsumeIntInRange(0, 3), 1), numpy.int16),
        lambda: data.PickValueInList(TYPES),
    ]
    return data.PickValueInList(makers)()


def test_one(raw):
    """A state comes back as it was, and a damaged description is read or refused."""
    data = atheris.FuzzedDataProvider(raw)
    text = json.dumps(_codec.to_json(value(data), "state"))
    assert json.dumps(_codec.to_json(_codec.from_json(json.loads(text)), "state")) == text
    start = data.ConsumeIntInRange(0, len(text))
    end = start + data.ConsumeIntInRange(0, 8)
    try:
        _codec.from_json(json.loads(text[:start] + data.ConsumeUnicodeNoSurrogates(8) + text[end:]))
    except REFUSALS:
        return


atheris.Setup(sys.argv, test_one)
atheris.Fuzz()
