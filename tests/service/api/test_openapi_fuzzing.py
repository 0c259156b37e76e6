from tests.support.fuzzing import run_schemathesis
from tests.support.server import Server


def test_generated_requests_get_only_documented_responses_and_no_server_error(tmp_path, certified):
    with Server(tmp_path, **certified.settings) as server:
        result = run_schemathesis(server, "--seed=0", "--max-examples=8", "--phases=fuzzing")
    assert result.returncode == 0, result.stdout[-6000:] + result.stderr
    assert "Traceback" not in server.output
