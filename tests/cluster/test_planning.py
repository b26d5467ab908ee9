"""Worker pool planning and validation, which run before Ray starts."""

import socket
import sys

import pytest

from cutline import CutlineError
from cutline.cli.main import main
from cutline.runtime.cluster.connection import open_executor
from cutline.runtime.cluster.ray_executor import PoolConfig, plan_pool


@pytest.mark.parametrize(
    ("nodes", "use_gpus", "expected_pool"),
    [
        ([{"CPU": 16}, {}, {"CPU": 8}], True, PoolConfig(6, 4, 0)),
        ([{"CPU": 6}], True, PoolConfig(2, 3, 0)),
        ([{"CPU": 8, "GPU": 4}, {"CPU": 32, "GPU": 1}, {"CPU": 64}], True, PoolConfig(5, 2, 1)),
        ([{"CPU": 8, "GPU": 4}], False, PoolConfig(2, 4, 0)),
    ],
)
def test_pool_uses_the_available_resources_without_oversubscription(nodes, use_gpus, expected_pool):
    assert plan_pool(nodes, use_gpus) == expected_pool


def test_a_missing_extra_names_its_install_command(monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setitem(sys.modules, "ray.data", None)
    with pytest.raises(CutlineError, match=r"extra ray\. Install it with: .*pip install"), open_executor(True):
        pass


def test_an_invalid_address_is_rejected_before_any_work(squares_table, capsys):
    pytest.importorskip("ray")
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        assert main(["caption", str(squares_table), "--ray", f"127.0.0.1:{bound_socket.getsockname()[1]}"]) == 2
    assert "No Ray cluster responds at 127.0.0.1:" in capsys.readouterr().err
    assert main(["caption", str(squares_table), "--ray", "photos/"]) == 2
    assert "pass --ray as the last argument" in capsys.readouterr().err
