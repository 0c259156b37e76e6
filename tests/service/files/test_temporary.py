import subprocess
import sys

from demur_service.files.temporary import create_locked_directory, remove_abandoned_directories

EXIT_WITHOUT_CLEANUP_SCRIPT = """
import os, pathlib, sys, demur_service.files.temporary
with demur_service.files.temporary.create_locked_directory(pathlib.Path(sys.argv[1])):
    os._exit(0)
"""


def test_only_directory_of_dead_process_is_removed(tmp_path):
    subprocess.run([sys.executable, "-c", EXIT_WITHOUT_CLEANUP_SCRIPT, tmp_path], check=True)
    with create_locked_directory(tmp_path) as locked_directory:
        assert len(list(tmp_path.iterdir())) == 2
        remove_abandoned_directories(tmp_path)
        assert list(tmp_path.iterdir()) == [locked_directory]
    assert not locked_directory.exists()
