"""`load` opens any architecture, replaces what it knows, and leaves the rest stock."""

import copy

import pytest
from architectures import ARCHITECTURES, assert_as_accurate_as_stock, prefill_and_decode, tiny_model, with_weights_of

from tileweft.transformers import load


def saved(folder, kind, **settings):
    model = tiny_model(kind, **settings)
    copy.deepcopy(model).save_pretrained(folder)
    return model


def four_bit_layers(model):
    return {name for name, layer in model.named_modules() if hasattr(layer, "unpack")}


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_an_architecture_is_as_accurate_as_stock_in_16_and_4_bits(kind, device, tmp_path):
    model = saved(tmp_path, kind)
    for quantize in (False, True):
        ours = load(tmp_path, device=device, quantize=quantize, group_size=32)
        assert type(ours) is type(model)
        assert bool(four_bit_layers(ours)) == quantize
        assert_as_accurate_as_stock(prefill_and_decode(ours), with_weights_of(ours, model))
