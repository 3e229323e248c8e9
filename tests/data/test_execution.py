import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
from distributed import Client, LocalCluster
from logs import epsilon_greedy, toy

import offline_eval as oe

# Dask leaves sockets for the garbage collector when a worker dies.
pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
LAKE = toy("FrozenLake-v1")
TARGET = epsilon_greedy(LAKE, 0.3)


@pytest.fixture(scope="module")
def client():
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **options) as cluster,
        Client(cluster, set_as_default=False) as connected,
    ):
        yield connected


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    files = [tmp_path_factory.mktemp("logs") / "lake.h5" for _ in range(6)]
    for seed, path in enumerate(files):
        oe.collect("FrozenLake-v1", epsilon_greedy(LAKE, 0.4), 300, path, seed)
    return files


def numbers(estimate):
    return estimate.value, estimate.stderr, *estimate.interval


def test_a_cluster_gives_the_local_results(client, paths):
    workers = (
        oe.load_dataset(paths).on(client).reduce(lambda _: {os.getpid()}, lambda x: set().union(*x))
    )
    assert os.getpid() not in workers
    for method in (oe.evaluate, oe.WPDIS().evaluate, oe.MAGIC().evaluate, oe.SMIS().evaluate):
        remote, local = (method(oe.load_dataset(paths), TARGET, client=x) for x in (client, None))
        assert numbers(remote) == pytest.approx(numbers(local), abs=1e-10)


def test_the_command_line_takes_a_scheduler(client, paths, tmp_path):
    oe.save_policy(TARGET, tmp_path / "target.npy")
    words = [*paths, tmp_path / "target.npy", "--json", "--scheduler", client.scheduler.address]
    command = [Path(sys.executable).with_name("offline-eval"), "evaluate", *words]
    (found,) = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)[
        "policies"
    ]
    assert found["value"] == pytest.approx(oe.evaluate(oe.load_dataset(paths), TARGET).value)


def test_a_worker_that_dies_midway_changes_nothing(client, paths, tmp_path):
    marker, here = tmp_path / "died", os.getpid()

    @dataclass
    class Fatal:
        part: object
        endings: object

        def read(self, with_probs=True):
            if os.getpid() != here and not marker.exists():
                marker.touch()
                os._exit(1)
            return self.part.read(with_probs)

    data = oe.load_dataset(paths)
    parts = [Fatal(x, x.endings) if i == 3 else x for i, x in enumerate(data.parts)]
    remote = oe.evaluate(oe.Dataset(data.metadata, parts), TARGET, client=client)
    assert marker.exists()
    assert numbers(remote) == pytest.approx(numbers(oe.evaluate(data, TARGET)), abs=1e-10)
