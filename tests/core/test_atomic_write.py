import os
import subprocess
import sys

from ocl_recur.core.atomic_write import replace_atomically, write_bytes_atomically

CRASHING_WRITER_SCRIPT = """
import os, sys
from ocl_recur.core.atomic_write import replace_atomically

with replace_atomically(sys.argv[1]) as temporary_path:
    temporary_path.write_text("half")
    os._exit(9)
"""


def test_next_write_removes_temporary_files_of_killed_process(tmp_path):
    write_bytes_atomically(tmp_path / "monday", b"whole")
    (tmp_path / ".notes.draft").write_text("the user's own")
    assert subprocess.run([sys.executable, "-c", CRASHING_WRITER_SCRIPT, tmp_path / "monday"]).returncode == 9
    assert len(os.listdir(tmp_path)) > 2
    (stale_lock := tmp_path / ".sunday.0123abcd.draft.lock").touch()
    os.utime(stale_lock, (0, 0))
    write_bytes_atomically(tmp_path / "tuesday", b"whole")
    assert sorted(os.listdir(tmp_path)) == [".notes.draft", "monday", "tuesday"]
    assert (tmp_path / "monday").read_bytes() == b"whole"


def test_concurrent_write_preserves_locked_temporary_file(tmp_path):
    with replace_atomically(tmp_path / "model") as temporary_path:
        temporary_path.write_text("slow")
        write_bytes_atomically(tmp_path / "model", b"quick")
    assert os.listdir(tmp_path) == ["model"] and (tmp_path / "model").read_text() == "slow"
