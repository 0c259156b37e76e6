"""`NAME` describes a baseline as JSON; `NAME MODEL_DIRECTORY CONFIG_JSON --port PORT` runs it."""

import importlib
import json
import os
import sys

from benchmarks.serving.baselines import MODEL_VARIABLE
from demur_scoring.cpu_count import get_available_cpu_count

if __name__ == "__main__":
    os.environ["BENTOML_DO_NOT_TRACK"] = "True"
    name, *arguments = sys.argv[1:]
    baseline = importlib.import_module(f"{__package__}.{name}")
    if arguments:
        os.environ[MODEL_VARIABLE], config, _, port = arguments
        baseline.run_server(int(port), **json.loads(config))
    else:
        configs = baseline.list_configs(get_available_cpu_count())
        print(json.dumps({"route": baseline.ROUTE, "configs": configs}))
