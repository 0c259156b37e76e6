import json
import subprocess
import sys

SCRIPT = """
import logging, os, sys, warnings
from demur_service.jobs.redacted_logging import configure_redacted_logging, log_redacted_error

configure_redacted_logging("debug")
name = sys.argv[1]
logging.getLogger("tifffile").error(name)
warnings.warn(name)
os.write(2, name.encode())
try:
    os.stat(name)
except OSError as error:
    log_redacted_error("a job failed", error, job="id")
"""


def test_log_has_error_type_and_stack_but_no_input():
    command = [sys.executable, "-c", SCRIPT, "Doe_Jane"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "Doe_Jane" not in output
    line = json.loads(output)
    assert (line["error_type"], line["errno"], line["job"]) == ("FileNotFoundError", 2, "id")
    assert "line 11" in line["traceback"]
