"""One module for each baseline server. None has authentication, input checks or an audit log.

Each module defines:

- `ROUTE`, to which an image is posted as the raw body;
- `list_configs(cpu_count)`, the sets of keyword arguments of `run_server` to try;
- `run_server(port, **config)`, which listens on loopback. Its processes read the model directory
  from the environment variable MODEL_VARIABLE, and torch's device from DEVICE_VARIABLE.
"""

MODEL_VARIABLE = "BASELINE_MODEL"
DEVICE_VARIABLE = "BASELINE_DEVICE"
