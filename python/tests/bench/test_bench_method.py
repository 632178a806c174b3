"""The method of comparing, on a simulated GPU whose clock counts what each call says that it costs."""

from types import SimpleNamespace

import pytest
import torch

from tileweft.bench import timing
from tileweft.bench.compare import compare
from tileweft.bench.suite import Case
from tileweft.bench.trial import Job, Setting, Trial, WrongResultError, check_agreement

GPU = torch.device("cuda")


class SimulatedGpu:
    """As on a real one, a captured kernel runs only when its graph is replayed."""

    def __init__(self):
        self.us, self.capturing, self.log = 0, None, []

    def launch(self, name, us, work=lambda: None):
        if self.capturing is not None:
            self.capturing.append((name, us, work))
            return
        self.us += us
        self.log.append(name)
        work()

    def graph(self):
        kernels = []
        return SimpleNamespace(
            capture_begin=lambda: setattr(self, "capturing", kernels),
            capture_end=lambda: setattr(self, "capturing", None),
            replay=lambda: [self.launch(*kernel) for kernel in kernels],
        )

    def event(self, enable_timing):
        event = SimpleNamespace(synchronize=lambda: None)
        event.record = lambda: setattr(event, "us", self.us)
        event.elapsed_time = lambda end: (end.us - event.us) / 1e3
        return event

    def call(self, name, us, value=1.0):
        """With a value of None, it writes nothing into an output that happens to be right."""

        def run():
            output = torch.ones(2)
            self.launch(name, us, lambda: value is None or output.fill_(value))
            return output

        return run


@pytest.fixture
def simulated(monkeypatch):
    gpu = SimulatedGpu()
    monkeypatch.setattr(torch.cuda, "CUDAGraph", gpu.graph)
    monkeypatch.setattr(torch.cuda, "Event", gpu.event)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(L2_cache_size=1000))
    spacers = timing.Burst([gpu.call("spacer", 2)], 5, None, on_gpu=True)
    monkeypatch.setattr(timing, "_spacers", lambda _: spacers)
    return gpu


def run(make, spaced=True, without=()):
    return compare(Job(Case("", (1,)), make), Setting(torch.bfloat16, GPU), timing.Timer(GPU, spaced), without)


@pytest.mark.parametrize("spaced", [True, False])
def test_both_sides_rotate_and_are_spaced_alike(simulated, spaced):
    def make(setting):
        ours, theirs = simulated.call(f"ours{setting.copy}", 100), simulated.call(f"theirs{setting.copy}", 150)
        return Trial(ours, {"rival": theirs}, flops=1, size=900)

    result = run(make, spaced)
    assert (result.ours_us, result.best.us) == pytest.approx((100, 150))
    for side in ("ours", "theirs"):
        turn = "".join(f"{side}{copy} {'spacer ' * spaced}" for copy in range(3))
        assert turn * 4 in " ".join(simulated.log)


def test_takes_the_best_mode_that_is_right_and_names_the_others(simulated):
    def refuse():
        raise KeyError("no such kernel")

    rivals = {f"a/{us}": simulated.call("a", us) for us in (900, 800, 700, 300, 600)}
    rivals |= {"a/wrong": simulated.call("a", 10, 2.0), "b": refuse, "idle": simulated.call("idle", 1, None)}
    rivals["unwanted/mode"] = simulated.call("unwanted", 20)
    baselines = {"ours-other": simulated.call("other", 50, 3.0)}
    result = run(lambda _: Trial(simulated.call("ours", 100), rivals, 1, 9000, None, baselines), without=["unwanted"])
    assert [(peer.label, round(peer.us)) for peer in result.peers] == [("a/300", 300), ("ours-other", 50)]
    assert result.ratio == pytest.approx(3)
    assert set(result.failures) == {"a/wrong", "b", "idle"}
    assert result.line("").endswith("a/300; ours-other 50.0 us, 0.500; b failed; idle failed")


@pytest.mark.parametrize("value", [None, 0.0])
def test_our_output_must_be_written_by_the_timed_calls(simulated, value):
    with pytest.raises(WrongResultError, match="no rival confirms"):
        run(lambda _: Trial(simulated.call("ours", 100, value), {"rival": simulated.call("rival", 100)}, 1, 9000))


def test_agreement_allows_rounding_but_not_a_dropped_block():
    right = torch.randn(1024, 1024)
    check_agreement(right.bfloat16(), right)
    dropped = right.clone()
    dropped[:16, :16] = 0
    for wrong in (dropped, right[:1], right * 1.06):
        with pytest.raises(WrongResultError):
            check_agreement(wrong, right)


def test_names_a_rival_that_leaves_the_gpu_unusable(simulated, monkeypatch):
    def fault():
        raise RuntimeError("an illegal memory access")

    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "synchronize", fault)
    with pytest.raises(RuntimeError, match="try --without a/fast"):
        run(lambda _: Trial(simulated.call("ours", 100), {"a/fast": fault}, 1, 9000))
