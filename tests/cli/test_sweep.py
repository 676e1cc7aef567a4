import json
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
from distributed import Client, LocalCluster, Security

from ocl_recur.core import extras
from ocl_recur.experiments import cluster, sweep_command
from ocl_recur.experiments.config import BUILTIN_CONFIG_DIRECTORY, SweepConfig, read_config
from ocl_recur.streams import shipped

SMALL_SCENARIO = '{name = "small", concepts = 2, source = {generator = "sine"}, schedule = {visits = 2, rows = 100}}'


@pytest.fixture(scope="module")
def scheduler():
    loopback_options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "protocol": "tcp"}
    with LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **loopback_options) as local_cluster:
        yield local_cluster.scheduler_address


def test_local_workers_bind_to_loopback_and_survive_failure_and_kill(run_cli_ok, run_cli, custom_method, monkeypatch):
    custom_spec = '{name = "custom_method.py:Custom", parameters = {failure = ["raise", "kill once"]}}'
    Path("custom/sweep.toml").write_text(f'methods = [{custom_spec}, "finetune"]\nscenarios = [{SMALL_SCENARIO}]')
    addresses = set()
    original_write = sweep_command._write_cell_results

    def record_addresses_and_write(*args):
        for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
            if process.status() != psutil.STATUS_ZOMBIE:
                addresses.update(socket.laddr for socket in process.net_connections() if socket.laddr)
        original_write(*args)

    monkeypatch.setattr(sweep_command, "_write_cell_results", record_addresses_and_write)
    assert "1 of 3 cells failed" in run_cli("sweep custom/sweep.toml --workers 1 --out out").status
    assert len(addresses) > 3
    assert {address.ip for address in addresses} == {"127.0.0.1"}
    assert Path("custom/killed").exists()
    results = pd.read_parquet("out/results.parquet")
    assert results["method"].tolist() == ["Custom", "Custom", "finetune"]
    assert results["error"].fillna("").tolist() == ["RuntimeError: injected failure", "", ""]
    assert results["accuracy"][1] == results["accuracy"][2]


def test_local_cluster_rejects_client_without_its_keys():
    with cluster.connect_client(0, None) as client:
        address = client.scheduler.address
        assert address.startswith("tls://127.0.0.1:") and client.scheduler_info()["address"] == address
        with pytest.raises(OSError):
            Client(address, security=Security.temporary(), timeout=0.5)


def test_cluster_results_match_single_runs(run_cli_ok, sales_frame, scheduler):
    file_spec = '{source = "sales.csv", label = "sold", concept = "season", time = "at"}'
    Path("sweep.toml").write_text(
        f'methods = ["pool"]\nscenarios = [{file_spec}]\nseeds = 2\n[parameters]\ndelay = [0, "1d"]'
    )
    run_cli_ok(f"sweep sweep.toml --scheduler {scheduler} --out out")
    run_cli_ok("run sales.csv --label sold --concept season --time at --delay 1d --seed 1 --out single")
    results = pd.read_parquet("out/results.parquet")
    single_metrics = json.loads(Path("single/metrics.json").read_text())
    assert results[["delay", "seed"]].to_numpy().tolist() == [["0", 0], ["0", 1], ["1d", 0], ["1d", 1]]
    last_row = results.iloc[-1]
    for key in ("accuracy", "kappa", "context_f1", "forgetting"):
        assert last_row[key] == single_metrics[key]
    assert json.loads(last_row["config"]) == single_metrics["run"]["config"]
    assert "numpy" in json.loads(last_row["versions"])
    assert min(last_row["cpu_seconds"], last_row["model_bytes"]) > 0


def test_sweep_folds_match_run_folds(run_cli_ok, sales_frame, scheduler):
    file_spec = 'source = "sales.csv", label = "sold", folds = 3, fold_scheme = "split"'
    Path("sweep.toml").write_text(f'methods = ["finetune"]\nscenarios = [{SMALL_SCENARIO}, {{{file_spec}}}]\nfolds = 2')
    Path("run.toml").write_text(file_spec.replace(", ", "\n") + '\nmethods = ["finetune"]')
    run_cli_ok(f"sweep sweep.toml --scheduler {scheduler} --out out")
    run_cli_ok("run run.toml --out single")
    results = pd.read_parquet("out/results.parquet")
    assert results["fold"].tolist() == [1, 2, 1, 2, 3]
    single_metrics = json.loads(Path("single/finetune-fold-3/metrics.json").read_text())
    assert results["log_loss"].tolist()[-1] == single_metrics["log_loss"] != results["log_loss"].tolist()[-2]


def test_repeated_sweep_runs_only_missing_cells(run_cli_ok, run_cli, scheduler, monkeypatch):
    def write_config(seeds, scenario=SMALL_SCENARIO):
        Path("sweep.toml").write_text(f'methods = ["finetune"]\nscenarios = [{scenario}]\nseeds = {seeds}')

    def write_and_interrupt(*args):
        original_write(*args)
        raise KeyboardInterrupt

    command_line = f"sweep sweep.toml --scheduler {scheduler} --out out"
    original_write = sweep_command._write_cell_results
    write_config(3)
    with monkeypatch.context() as patch:
        patch.setattr(sweep_command, "_write_cell_results", write_and_interrupt)
        assert run_cli(command_line).status == 130
    assert len(pd.read_parquet("out/results.parquet")) == 1
    assert "unfinished sweep" in run_cli("report out --out page").status
    run_cli_ok("report out/cells --out page", write_report=True)
    assert "3 cells, 2 to run" in run_cli_ok(command_line).err
    run_cli_ok("report out --out out")
    write_config(4)
    assert "4 cells, 1 to run" in run_cli_ok(command_line).err
    assert "4 cells, 0 to run" in run_cli_ok(command_line).err
    write_config(2)
    assert "--overwrite" in run_cli(command_line).status
    write_config(4, SMALL_SCENARIO.replace("100", "90"))
    assert "another source" in run_cli(command_line).status
    assert pd.read_parquet("out/results.parquet")["seed"].tolist() == [0, 1, 2, 3]
    assert "4 cells, 4 to run" in run_cli_ok(f"{command_line} --overwrite").err


def test_quick_sweep_has_cells_and_needs_no_download(tmp_path):
    config = read_config(SweepConfig, BUILTIN_CONFIG_DIRECTORY / "sweep-quick.toml")
    assert len(sweep_command._create_cell_jobs(config, BUILTIN_CONFIG_DIRECTORY, tmp_path)) >= 4
    assert not any("download" in shipped()[scenario.source] for scenario in config.scenarios)


@pytest.mark.parametrize(
    ("origin", "expected_arguments"),
    [
        ({"url": "file:///my%20clone", "dir_info": {"editable": True}}, "-e '/my clone[sweep]'"),
        ({"url": "file:///a.whl", "archive_info": {}}, "'/a.whl[sweep]'"),
        (
            {"url": "file:///r", "vcs_info": {"vcs": "git", "commit_id": "c1"}},
            "'ocl-recur[sweep] @ git+file://localhost/r@c1'",
        ),
    ],
)
def test_missing_dask_error_gives_install_command(run_cli, monkeypatch, origin, expected_arguments):
    monkeypatch.setattr(cluster, "find_spec", lambda name: None)
    monkeypatch.setattr(extras, "distribution", lambda name: SimpleNamespace(read_text=lambda _: json.dumps(origin)))
    assert run_cli("sweep sweep-quick --out out").status.endswith(f"-m pip install {expected_arguments}")
