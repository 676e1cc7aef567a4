"""Named data sets, tested against a loopback server. A fixture replaces every URL in `REMOTE_FILES`."""

import gzip
import hashlib
import io
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pooch
import pytest

from ocl_recur.streams import Scenario, load_scenario, shipped
from ocl_recur.streams.scenarios import datasets

CSV = b"acid,quality,type\n" + b"".join(b"%d,%d,%d\n" % (row, row % 2, row // 50) for row in range(100))
SHA256 = "sha256:" + hashlib.sha256(CSV).hexdigest()


class CountingFileServer(HTTPServer):
    def __init__(self, directory):
        super().__init__(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=directory))
        self.directory, self.url, self.request_count = directory, f"http://127.0.0.1:{self.server_port}", 0

    def verify_request(self, *_):
        self.request_count += 1
        return True


@pytest.fixture(autouse=True)
def file_server(tmp_path, monkeypatch):
    (tmp_path / "served").mkdir()
    server = CountingFileServer(tmp_path / "served")
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    files = {name: (server.url, checksum) for name, (_, checksum) in datasets.REMOTE_FILES.items()}
    monkeypatch.setattr(datasets, "REMOTE_FILES", files | {"wine.csv": (server.url, SHA256)})
    monkeypatch.setitem(datasets.TABULAR_DATASETS, "wine", ("wine.csv", *datasets.TABULAR_DATASETS["wine"][1:]))
    monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path / "cache")
    monkeypatch.delenv("OCL_RECUR_DATA", raising=False)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    yield server
    server.shutdown()
    server.server_close()


def test_dataset_is_downloaded_once_and_again_if_cache_is_corrupt(file_server, tmp_path):
    (file_server.directory / "wine.csv").write_bytes(CSV)
    assert load_scenario("wine").rows == load_scenario("wine").rows == 90
    assert file_server.request_count == 1
    (tmp_path / "cache" / "wine.csv").write_bytes(CSV[:-20])
    assert (load_scenario("wine").rows, file_server.request_count) == (90, 2)


def test_download_with_wrong_checksum_is_not_cached(file_server, tmp_path):
    (file_server.directory / "wine.csv").write_bytes(CSV + b"1,1,1\n")
    with pytest.raises(OSError, match="wrong checksum"):
        load_scenario("wine")
    assert not list((tmp_path / "cache").iterdir())


def test_git_blob_id_is_accepted_as_checksum(file_server):
    (file_server.directory / "a.txt").write_bytes(b"hello\n")
    datasets.REMOTE_FILES["a.txt"] = (
        file_server.url,
        "git:ce013625030ba8dba906f756967f9e9ca394464a",
    )  # from `git hash-object`
    assert datasets.fetch_file("a.txt").read_bytes() == b"hello\n"


def test_offline_error_names_url_and_target_path(file_server, tmp_path):
    file_server.shutdown()
    file_server.server_close()
    with pytest.raises(OSError) as error_info:
        load_scenario("wine")
    message = str(error_info.value)
    assert f"{file_server.url}/wine.csv" in message and str(tmp_path / "cache" / "wine.csv") in message
    assert "OCL_RECUR_DATA" in message and "\n" not in message


def test_data_directory_is_verified_and_disables_download(file_server, tmp_path, monkeypatch):
    (directory := tmp_path / "my [data]" / "contexts").mkdir(parents=True)
    monkeypatch.setenv("OCL_RECUR_DATA", str(directory.parent))
    with pytest.raises(OSError, match=r"OCL_RECUR_DATA has no wine\.csv: save http"):
        load_scenario("wine")
    (directory / "wine.csv").write_bytes(CSV[:-3])
    with pytest.raises(OSError, match=r"wine\.csv has the wrong checksum"):
        load_scenario("wine")
    (directory / "wine.csv").write_bytes(CSV)
    assert (load_scenario("wine").rows, file_server.request_count) == (90, 0)


def test_fashion_mnist_is_read_from_alternative_files(tmp_path, monkeypatch):
    contents = (bytes(16) + np.repeat(np.arange(10, dtype=np.uint8), 784).tobytes(), bytes(8) + bytes(range(10)))
    for file, content in zip(
        (datasets.FASHION_IMAGES_FILE, datasets.FASHION_LABELS_FILE), map(gzip.compress, contents), strict=True
    ):
        monkeypatch.setitem(datasets.ALTERNATIVE_FILES, file, (file, "sha256:" + hashlib.sha256(content).hexdigest()))
        (tmp_path / file).write_bytes(content)
    monkeypatch.setenv("OCL_RECUR_DATA", str(tmp_path))
    scenario = Scenario(source={"dataset": "fashion-mnist"})
    X, y, _ = scenario.arrays()
    assert scenario.shape == (1, 28, 28) and X.mean(axis=1) * 255 == pytest.approx(y, abs=1e-3)


@pytest.mark.parametrize(
    ("name", "class_count", "task_count", "members"),
    [("cifar10", 10, 5, ["data_batch_2", "test_batch", "data_batch_1"]), ("cifar100", 100, 10, ["test", "train"])],
)
def test_cifar_scenarios_stream_all_training_rows_and_hold_out_test_set(
    name, class_count, task_count, members, file_server
):
    file_name, label_byte_count = datasets.CIFAR_DATASETS[name]
    with tarfile.open(path := file_server.directory / file_name, "w:gz") as archive:
        for member in members:  # the red channel holds the class, and the blue one tells a test image
            records = b"".join(
                bytes([7, label][-label_byte_count:] + [label] * 1024 + [0] * 1024 + [255 * ("test" in member)] * 1024)
                for label in [*range(class_count)] * 2
            )
            (info := tarfile.TarInfo(f"cifar/{member}.bin")).size = len(records)
            archive.addfile(info, io.BytesIO(records))
    datasets.REMOTE_FILES[file_name] = file_server.url, "sha256:" + hashlib.sha256(path.read_bytes()).hexdigest()
    row_count, scenario = 2 * class_count * (len(members) - 1), load_scenario(f"{name}-split")
    X, y, tasks = scenario.arrays()
    assert X[:, 0] * 255 == pytest.approx(y) and not X[:, -1].any() and scenario.shape == (3, 32, 32)
    assert tasks.tolist() == np.repeat(range(task_count), row_count // task_count).tolist()
    test_X, test_y = scenario.held_out(0, None)
    assert sorted(test_y) == sorted([*set(y[tasks == 0])] * 2) and (test_X.iloc[:, -1] == 1).all()
    assert len(test_y) == 2 * class_count // task_count
    assert set(load_scenario(f"{name}-split", seed=1).held_out(0, None)[1]) != set(test_y)
    for variant in ("split-repeating", "domains", "relabelled"):
        assert load_scenario(f"{name}-{variant}").rows == row_count


@pytest.mark.parametrize("name", [name for name, description in shipped().items() if "download" in description])
def test_scenario_marked_download_requests_one_file(name, file_server):
    with pytest.raises(OSError, match="could not download"):
        load_scenario(name)
    assert file_server.request_count == 1
