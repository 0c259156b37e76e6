"""The subprocess that explores one score table."""

from demur_calibration.fingerprints import encode_fingerprints
from demur_calibration.planning.exploration import (
    TRIAL_COUNT,
    build_exploration_attempts,
    compute_forecasts,
    split_pilot,
)
from demur_calibration.planning.forecasts import Exploration
from demur_calibration.tables.score_table import to_score_table
from demur_calibration.tables.writers import write_table
from demur_service.jobs.launcher import INPUT_ERRORS, initialize_subprocess, report_failure
from demur_service.jobs.specs import ExplorationFailure, ExplorationSpec


def write_exploration(spec: ExplorationSpec) -> None:
    """Split off a pilot, forecast from it, and write the files that `spec` names."""
    table = to_score_table(spec.upload_path, spec.labels, spec.columns)
    pilot, remainder = split_pilot(table, spec.options)
    remainder_path = spec.directory / "remainder.csv"
    # With the upload's column names, so that the same options calibrate it.
    write_table(remainder.source.frame.rename(table.source.original_names), remainder_path)
    attempts, fingerprints = build_exploration_attempts(table, pilot, spec.options)
    exploration = Exploration(
        pilot_cases=len(pilot),
        other_cases=len(remainder),
        trials=TRIAL_COUNT,
        forecasts=compute_forecasts(pilot, remainder, spec.options),
        other_table=remainder_path.read_bytes().decode(),
    )
    if fingerprints is not None:
        spec.fingerprints_path.write_bytes(encode_fingerprints(fingerprints))
    spec.attempts_path.write_bytes(b"\n".join(a.model_dump_json().encode() for a in attempts))
    spec.result_path.write_bytes(exploration.model_dump_json().encode())


def main() -> None:
    """Read a spec from standard input, and write its result or its failure."""
    spec = initialize_subprocess(ExplorationSpec)
    try:
        write_exploration(spec)
    except Exception as error:
        reported = report_failure(error, spec, job="exploration")
        failure = ExplorationFailure(
            code=reported.code,
            message=str(reported),
            is_input_error=isinstance(error, INPUT_ERRORS),
        )
        spec.failure_path.write_bytes(failure.model_dump_json().encode())


if __name__ == "__main__":
    main()
