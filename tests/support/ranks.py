"""The command on two CPU ranks, on loopback."""

import os
import socket
import subprocess
import sys

LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
# The command, with a count of the tokens embedded and the weights rounded, and a rank that may die.
RANK = """
import atexit, json, os, signal, sys
from fp4mix.calibration import calibrate
from fp4mix.cli import main
from fp4mix.quantize.formats.vllm import VLLM_FORMATS

work = {"tokens": 0, "weights": 0}
def counted(function, key, amount):
    def wrapper(*arguments, **options):
        work[key] += amount(arguments)
        return function(*arguments, **options)
    return wrapper
calibrate.embed = counted(calibrate.embed, "tokens", lambda arguments: sum(map(len, arguments[2])))
nvfp4 = VLLM_FORMATS["nvfp4-w4a16"]
nvfp4.encode = counted(nvfp4.encode, "weights", lambda arguments: arguments[0].size)
nvfp4.grid = counted(nvfp4.grid, "weights", lambda given: given[0].numel())
atexit.register(lambda: print(json.dumps(work)))
run = calibrate.Calibration.observe
def run_or_die(self, stage, *others):
    if os.environ.get("DIE") == f"{os.environ['RANK']}:{stage}":
        os.kill(os.getpid(), signal.SIGKILL)
    return run(self, stage, *others)
calibrate.Calibration.observe = run_or_die
main()
"""


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def two_ranks(*arguments, **variables):
    """Started as on two machines, where no launcher ends one rank when the other dies."""
    shared = (
        os.environ | LOOPBACK | {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": free_port()}
    )
    command = [sys.executable, "-c", RANK, *arguments]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    ranks = [subprocess.Popen(command, env=shared | variables | {"RANK": rank}, **pipes) for rank in "01"]
    try:
        return [(*rank.communicate(timeout=600), rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
