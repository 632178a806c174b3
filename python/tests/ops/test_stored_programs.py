"""Exported programs, pickles and states that format version 1 wrote give the outputs that they gave then."""

import gzip
import io
from pathlib import Path

import pytest
import torch
from torch.export.passes import move_to_device_pass

import tileweft

STORED = Path(__file__).parents[1] / "fixtures" / "format-1"


@pytest.fixture(scope="module")
def values():
    return torch.load(STORED / "programs-values.pt")


def assert_same(ours, stored):
    """Last bits depend on the processor."""
    torch.testing.assert_close(ours, stored, rtol=4e-3, atol=4e-3, check_device=False)


def test_every_schema_stands():
    schemas = {str(each) for each in torch._C._jit_get_all_schemas()}
    assert set((STORED / "programs-schemas.txt").read_text().splitlines()) - schemas == set()


def test_the_overloads_for_later_options_stand():
    """They are generated from the options' declarations. A release adds its own to the file, and changes no line."""
    schemas = {str(each) for each in torch._C._jit_get_all_schemas()}
    assert set((STORED.parent / "overloads.txt").read_text().splitlines()) - schemas == set()


def test_an_exported_program_runs(values, device):
    program = torch.export.load(io.BytesIO(gzip.decompress((STORED / "programs-exported.pt2.gz").read_bytes())))
    assert_same(move_to_device_pass(program, device).module()(values["x"].to(device)), values["outputs"]["exported"])


def test_pickled_layers_run(values):
    layers = torch.load(STORED / "programs-layers.pt", weights_only=False)
    assert [type(layer) for layer in layers] == [tileweft.Conv2d, tileweft.nn.Linear]
    assert_same(layers(values["x"]), values["outputs"]["layers"])


def test_the_state_of_parallel_layers_loads(values):
    zeros = torch.zeros(32, 64, dtype=torch.float16)
    with tileweft.World.from_environment(device="cpu", heap_bytes=1 << 20) as world, torch.no_grad():
        options = {"world": world, "return_bias": False}
        model = torch.nn.Sequential(
            tileweft.nn.ColumnParallelLinear.from_shard(zeros, zeros[:, 0], **options),
            tileweft.nn.RowParallelLinear.from_shard(tileweft.quantize(zeros[:8, :32]), zeros[0, :8], **options),
        )
        model.load_state_dict(values["parallel"])
        assert_same(model(values["x"]), values["outputs"]["parallel"])
