"""Where CUDA source cannot be emulated, the other kernels are checked, and the user is told."""

import os
import subprocess
import sys

import pytest

pytestmark = pytest.mark.skipif(bool(os.environ.get("OPGRAPH_TEST_GPU")), reason="it is about the emulator")

# The gradient uses Softmax, whose first GPU kernel is CUDA source too.
OPERATOR = """
import opgraph as og
from opgraph.backends.gpu import CudaKernel

@og.register_op("LogSumExp")
class LogSumExp(og.Primitive):
    def infer_shape(self, ctx, x):
        ctx.require(x.shape[0] >= 1, "x cannot be empty")
        return ()

    def grad(self, g, dy, y, x):
        return dy * og.ops.Softmax()(x)

@og.register_kernel("LogSumExp", device=("cpu", "gpu"))
def plain(xp, op, x):
    return xp.log(xp.exp(x).sum())

@og.register_kernel("LogSumExp", device="gpu", priority=1)
def cuda(xp, op, x, out):
    CudaKernel("__global__ void nothing(float* out) {}", "nothing")(1, 1, out)
"""
SPEC = 'op = "LogSumExp"\n[[case]]\ninputs = ["float32[N]"]\noutputs = ["float32[]"]\n'
CHECK = ("opgraph", "check", "mine.py", "--input", "float32[N]", "--examples", "8")
RUN_SPEC = ("opgraph", "spec", "mine.toml", "--import", "mine.py")


@pytest.fixture
def run(tmp_path):
    """In a process of its own, since what the emulator has built stays loaded."""
    (tmp_path / "mine.py").write_text(OPERATOR)
    (tmp_path / "conftest.py").write_text("import mine")
    (tmp_path / "mine.toml").write_text(SPEC)

    def run(*arguments):
        environment = os.environ | {"PATH": str(tmp_path)}
        command = [sys.executable, "-m", *arguments]
        done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
        return done.returncode, done.stdout

    return run


def test_the_rest_is_checked(run):
    status, output = run(*CHECK)
    assert status == 0 and "plain on cpu, plain on gpu-emulated; gradient for x" in output
    assert "not run: cuda on gpu-emulated" in output and "install g++" in output


@pytest.mark.slow
@pytest.mark.parametrize("command", [RUN_SPEC, ("pytest", "mine.toml")], ids=["spec", "pytest"])
def test_a_spec_passes_and_says_what_did_not_run(run, command):
    status, output = run(*command)
    assert status == 0 and "not run" in output and "install g++" in output


@pytest.mark.slow
@pytest.mark.parametrize("command", [CHECK, RUN_SPEC], ids=["check", "spec"])
def test_a_device_that_was_asked_for_must_run(run, command):
    status, output = run(*command, "--device", "gpu-emulated")
    assert status == 1 and "was not checked on gpu-emulated" in output and "install g++" in output
