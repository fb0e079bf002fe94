"""Clusters whose `ps` tasks are momentumd, or stock for comparison, and whose other tasks and clients are stock.

Stock processes are forked from one that has imported TensorFlow, which saves ten seconds for each.
"""

import json
import multiprocessing
import os
import socket
import subprocess
import sys
import traceback
from contextlib import ExitStack, suppress

from benchmarks.processes import reserve_port
from tests.support import wait_until

ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "-1",
    "JAX_PLATFORMS": "cpu",
    "KERAS_BACKEND": "tensorflow",
    "no_grpc_proxy": "127.0.0.1,localhost",
}
_forks = multiprocessing.get_context("forkserver")
_forks.set_forkserver_preload(["tests.integration.tensorflow.preloaded"])


def _serve(jobs, job, index):
    import tensorflow as tf

    tf.distribute.Server(jobs, job_name=job, task_index=index, protocol="grpc").join()


def _answer(pipe, function, arguments):
    try:
        for item in function(*arguments):
            pipe.send(("item", item))
            pipe.recv()
        pipe.send(("end", None))
    except BaseException:
        pipe.send(("failure", traceback.format_exc()))
    os._exit(0)


def _is_listening(address):
    host, _, port = address.rpartition(":")
    with suppress(OSError), socket.create_connection((host, int(port)), 1):
        return True
    return False


class Cluster(ExitStack):
    def __init__(self, counts, folder, *, standalone=False, stock_ps=False, flags=()):
        super().__init__()
        self.jobs = {job: [f"127.0.0.1:{reserve_port(self)}" for _ in range(count)] for job, count in counts.items()}
        self.folder = folder
        self.processes = {}
        self._standalone, self._stock_ps, self._flags = standalone, stock_ps, flags

    def __enter__(self):
        try:
            for job, addresses in self.jobs.items():
                for index in range(len(addresses)):
                    self._launch(job, index)
            wait_until(lambda: all(_is_listening(each) for job in self.jobs.values() for each in job), 90)
        except BaseException:
            self.close()
            raise
        return self

    def kill(self, job, index):
        _end(self.processes[job, index])

    def restart(self, job, index):
        self._launch(job, index)
        wait_until(lambda: _is_listening(self.jobs[job][index]), 60)

    def client(self, function, *arguments, timeout_s=90):
        """Yields what `function(jobs, *arguments)` yields in a new process, which waits until it is asked for more."""
        ours, theirs = _forks.Pipe()
        self._fork(_answer, theirs, function, (self.jobs, *arguments))
        theirs.close()
        while True:
            assert ours.poll(timeout_s), "the client hangs"
            kind, item = ours.recv()
            assert kind != "failure", item
            if kind == "end":
                return
            yield item
            ours.send(None)

    def _fork(self, function, *arguments):
        (process := _forks.Process(target=function, args=arguments)).start()
        self.callback(_end, process)
        return process

    def _launch(self, job, index):
        jobs, own_index = ({job: [self.jobs[job][index]]}, 0) if self._standalone else (self.jobs, index)
        if job != "ps" or self._stock_ps:
            self.processes[job, index] = self._fork(_serve, jobs, job, own_index)
            return
        tf_config = {"cluster": jobs, "task": {"type": job, "index": own_index}}
        flags = [each.format(folder=self.folder, index=index) for each in self._flags]
        self.processes[job, index] = process = subprocess.Popen(
            [sys.executable, "-m", "momentumd_server", "serve", f"--parent-pid={os.getpid()}", *flags],
            env=os.environ | ENVIRONMENT | {"TF_CONFIG": json.dumps(tf_config)},
        )
        self.callback(_end, process)


def _end(process):
    process.kill()
    process.wait() if isinstance(process, subprocess.Popen) else process.join()
