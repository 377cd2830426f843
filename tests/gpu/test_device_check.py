"""`opgraph check --device gpu` passes what is right, and names what is planted."""

import attrs
import pytest

import opgraph as og
from opgraph.backends.gpu.trials import forget_trials
from opgraph.backends.kernel import Decline
from opgraph.cli import main
from opgraph.dtypes import FLOAT32
from opgraph.testing import device_check, sample_networks
from opgraph.testing.emulator.addresses import RecordedView


@pytest.fixture
def check(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)  # so that it must find the specs by itself
    monkeypatch.setattr(device_check, "FLOATS", [FLOAT32])

    def call(device, *ops, status=0):
        returned = main(["check", "--device", device.name, *(f"--op={op}" for op in ops)])
        report = capsys.readouterr().out
        assert returned == status, report
        return report

    yield call
    forget_trials()


def break_array_kernel(op, spoil):
    """The CPU's kernel, which is the same code, stays as it is."""
    record = og.registry.lookup(op).kernels["gpu"][-1]

    class Broken(og.KernelMod):
        def launch(self, inputs, workspace, outputs, stream):
            right = record.factory()
            right.op, right.device = self.op, self.device
            right.launch(inputs, workspace, outputs, stream)
            spoil(outputs[0])

    og.registry.add_kernel(op, "gpu", attrs.evolve(record, factory=Broken))


def test_the_report_has_versions_and_counts(gpu, check):
    report = check(gpu, "CumSum", "_Swish", "Loop")
    assert "NumPy " in report and "Card: " in report and report.endswith("3 passed, 0 failed, 0 not run\n")


@pytest.mark.parametrize("op", ["CumSum", "_Swish"])
def test_a_wrong_kernel_is_named(gpu, check, op):
    break_array_kernel(op, lambda y: y.ravel()[-1:].fill(3))
    report = check(gpu, op, "Det", status=1)
    assert f"FAIL {op}: " in report and "the kernel 'array'" in report and "1 failed" in report


def test_a_kernel_that_declines_has_not_passed(gpu, check):
    def decline(y):
        raise Decline("its library is missing")

    break_array_kernel("_Swish", decline)
    report = check(gpu, "_Swish", "Det")
    assert report.endswith("not run: _Swish (array): its library is missing\n1 passed, 0 failed, 1 not run\n")


def test_a_faulty_replay_is_a_failure_though_the_results_are_right(emulated, check, monkeypatch):
    def sums(net):
        return net.fed(3, 4).cumsum(0).cumsum(1)

    monkeypatch.setattr(device_check, "NETWORKS", [sums])
    monkeypatch.setattr(og.registry, "records", lambda: [og.registry.lookup("CumSum")])
    assert "ok   1 small networks, 1 of them as CUDA graphs" in check(emulated)
    open = RecordedView.open
    monkeypatch.setattr(RecordedView, "open", lambda self: open(self).copy())
    assert "FAIL CUDA graph replay failed on this GPU" in check(emulated, status=1)


@pytest.mark.parametrize("arguments", [[], ["--device", "cpu"], ["--device", "gpu-emulated", "--seed", "1"]])
def test_it_needs_a_module_or_only_a_gpu(arguments, capsys):
    assert main(["check", *arguments]) == 1 and "MODULE" in capsys.readouterr().err


def test_the_networks_reach_each_internal_operator_that_has_a_tuned_kernel(emulated):
    tuned = {r.name for r in og.registry.records() if r.name[0] == "_" and len(r.kernels.get("gpu", ())) > 1}
    networks = [sample_networks.Network(layers, FLOAT32).graph.draft.program() for layers in sample_networks.NETWORKS]
    lowered = [device_check.lower(program, device_check.Settings(emulated.name)) for program in networks]
    assert tuned and tuned <= {node.op.op_name for program in lowered for node in program.nodes}
