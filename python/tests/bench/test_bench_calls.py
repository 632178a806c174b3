"""Each kind of case in the suites of calls, at a small size."""

from functools import partial

import pytest
import torch

from tileweft.bench import wgrad
from tileweft.bench.calls import products, sequences
from tileweft.bench.calls.suites import SUITES
from tileweft.bench.trial import Setting, check_agreement, tensors_of

KINDS = [
    (partial(products.product, layout="tn"), (5, 16, 24)),
    (products.product, (3, 8, 8, 8)),
    (products.scores_by_head, (2, 8, 3, 16)),
    (partial(products.linear_of_view, view=lambda x: x[:, :-1]), (2, 3, 16, 8)),
    (products.linear_training, (2, 5, 8, 16)),
    (products.four_bit, (2, 16, 132, 128)),
    (products.four_bit, (2, 16, 32, 1)),
    (partial(products.four_bit, training=True), (4, 16, 128, 128)),
    (partial(products.four_bit_layout, act_order=True, shards=2), (4, 16, 512, 128)),
    (products.four_bit_layout, (4, 16, 256, 32)),
    (partial(products.activation, name="gelu"), (4, 16, 32)),
    (products.int8, (32, 32, 32)),
    (products.tf32, (8, 16, 32)),
    (partial(sequences.batched, causal=True, sharpness=4, rise=8), (1, 2, 2, 40, 40, 64)),
    (partial(sequences.batched, entry=sequences.decode), (2, 4, 2, 3, 40, 64)),
    (partial(sequences.batched, entry=sequences.decode_by_starts), (2, 4, 2, 1, 40, 64)),
    (sequences.drop_in, (2, 4, 2, 1, 40, 64)),
    (sequences.windowed, (2, 4, 2, 40, 64, 8)),
    (partial(sequences.ragged, lengths=[3, 20, 9], causal=True), (4, 2, 64)),
    (partial(sequences.ragged, lengths=[3, 20, 9], causal=False), (4, 2, 64)),
    (partial(sequences.paged, lengths=[5, 70, 32]), (4, 2, 64, 16)),
    (sequences.mixed, (3, 20, 50, 4, 2, 64)),
    (partial(wgrad.trial, layout=torch.contiguous_format), (2, 9, 9, 8, 8, 3, 3, 2, 1, 8)),
]


def function_of(make):
    return getattr(make, "func", make)


@pytest.mark.parametrize(("make", "sizes"), KINDS, ids=[function_of(make).__name__ for make, _ in KINDS])
def test_every_side_solves_the_same_problem(make, sizes, device):
    trial = make(sizes, Setting(torch.bfloat16, torch.device(device)))
    ours = trial.ours()
    if trial.verify is not None:
        trial.verify(ours)
    for rival in trial.rivals.values():
        check_agreement(rival(), ours)
    for name, baseline in trial.baselines.items():
        outputs = tensors_of(baseline())
        assert all(output.isfinite().all() for output in outputs)
        if name.startswith("ours-apart"):
            check_agreement(torch.cat([output.flatten(0, 1) for output in outputs]), ours)


@pytest.mark.parametrize("name", SUITES)
def test_a_suite_has_distinct_cases_of_the_kinds_above(name):
    jobs = SUITES[name]()
    assert len({job.case for job in jobs}) == len(jobs)
    assert {job.make.func for job in jobs} <= {function_of(make) for make, _ in KINDS}
