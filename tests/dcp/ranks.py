"""Running a function on several ranks, which talk through gloo on 127.0.0.1.

One server imports PyTorch, and forks the ranks of every job. It has no threads and never starts
CUDA, which cannot be said of the process that runs the tests.
"""

import os
import pickle
import signal
import subprocess
import sys
import tempfile
import traceback
from datetime import timedelta
from pathlib import Path

KILLED = "killed"
_PATIENCE = 240


class Ranks:
    def __init__(self):
        variables = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
        variables["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"  # so that no import starts CUDA
        self._server = subprocess.Popen(
            [sys.executable, "-m", __name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            cwd=Path(__file__).parents[2],
            env=os.environ | variables | {"AWS_EC2_METADATA_DISABLED": "true"},
        )

    def __call__(self, count, job, *arguments):
        """What `job(*arguments)` returns on each rank, or KILLED."""
        pickle.dump((count, job, arguments), self._server.stdin)
        self._server.stdin.flush()
        outcomes = pickle.load(self._server.stdout)
        errors = [f"rank {rank}: {error}" for rank, (_, error) in enumerate(outcomes) if error]
        assert not errors, "\n".join(errors)
        return [result for result, _ in outcomes]

    def close(self):
        self._server.communicate()


def _be_a_rank(rank, count, job, arguments, folder):
    import torch.distributed as dist

    from gpuarr.dcp import unfinished

    signal.alarm(_PATIENCE)
    try:
        meeting, limit = (folder / "meeting").as_uri(), timedelta(seconds=_PATIENCE)
        dist.init_process_group("gloo", meeting, limit, count, rank)
        dist.barrier()
        outcome = job(*arguments), None
        unfinished.abandon_those_that_failed()  # the exit hook
    except BaseException:
        outcome = None, traceback.format_exc()
    (folder / str(rank)).write_bytes(pickle.dumps(outcome))


def _run(count, job, arguments, folder):
    children = []
    for rank in range(count):
        children.append(os.fork())
        if not children[-1]:
            try:
                _be_a_rank(rank, count, job, arguments, folder)
            finally:
                os._exit(0)
    for rank, child in enumerate(children):
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if code == -signal.SIGKILL:
            yield KILLED, None
        elif (folder / str(rank)).exists():
            yield pickle.loads((folder / str(rank)).read_bytes())
        else:
            yield None, f"it ended with {code}"


def _serve():
    import gc

    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    import torch._dynamo  # noqa: F401  (or each rank's optimizer would)

    import tests.dcp.jobs  # noqa: F401

    gc.freeze()
    while sys.stdin.buffer.peek(1):
        with tempfile.TemporaryDirectory() as folder:
            pickle.dump(list(_run(*pickle.load(sys.stdin.buffer), Path(folder))), answers)
        answers.flush()


if __name__ == "__main__":
    _serve()
