"""`demur site`: from a site's unlabelled images to a certificate for that site."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from demur.cli import options
from demur.cli.columns import add_column_options
from demur.cli.exit_statuses import EXIT_STATUSES
from demur.cli.progress import print_status, show_progress
from demur.cli.state import open_attempt_log
from demur_core.constants import LabelScope
from demur_core.errors import BadInput, NotCertifiable

if TYPE_CHECKING:
    from demur_calibration.tables.column_mapping import ColumnMapping
    from demur_service.pipelines.site_directory import SiteDirectory
    from demur_service.schemas.site_samples import SiteSampleState

_SAMPLE_ARGUMENT = click.argument("sample")
_URL_OPTION = click.option(
    "--url", help="SAMPLE is the id of a sample in this service. The admin key is in DEMUR_KEY."
)
_REQUIRED_URL_OPTION = click.option(
    "--url", required=True, help="The service. The admin key is in DEMUR_KEY."
)
_WORKLIST_OPTION = click.option(
    "--worklist",
    "worklist_path",
    type=options.EXISTING_FILE,
    help="The filled worklist.  [default: SAMPLE/worklist.csv]",
)
_UNITS_OPTION = click.option(
    "--units",
    "unit_count",
    type=click.IntRange(min=1),
    required=True,
    help="The number of images, or of patients, to sample. `demur plan` estimates it.",
)
_POPULATION_OPTION = click.option(
    "--population", required=True, help="A description of the site's images."
)
_LABEL_ALL_OPTION = click.option(
    "--label-all", is_flag=True, help="Label both predicted classes, even if the targets need one."
)
_NEXT_STEP_BY_STATUS = {
    "sampling": "Wait for the site's traffic.",
    "sampled": "Next: demur site score {id} --url {url}",
    "labelling": "Reviewers label the rest on the console's Review page.",
    "labelled": "Next: demur site calibrate {id} --url {url}",
    "certified": "Next: demur site activate {id} --url {url} --deployment NAME",
}


@click.group()
def command() -> None:
    """Certify a model at a new site, on a random sample of that site's own images.

    \b
    From files:      sample, status, calibrate
    From a service:  start, status, score, calibrate, activate

    \b
    Example:
      demur site sample --images tiles --unit image --units 800 --target "fnr<=5%" \\
          --population "North laboratory" --out north
    """


@command.command("sample")
@click.option(
    "--scores", type=options.EXISTING_FILE, help="A table of y_pred,confidence or probability."
)
@add_column_options
@click.option(
    "--images", type=options.EXISTING_PATH, help="A directory of images, or a table with `path`."
)
@options.model
@options.device
@options.target
@options.delta
@options.group_by
@options.unit
@options.subgroup
@options.prevalence
@options.kind
@_UNITS_OPTION
@_POPULATION_OPTION
@_LABEL_ALL_OPTION
@click.option(
    "--confirmed-positives",
    is_flag=True,
    help="For fnr or miss: mark only the positives that were confirmed independently of the model.",
)
@click.option("--labels", type=options.LABELS, help="The class names, if no model states them.")
@click.option("--id-column", help="Identifies an image in the worklist.  [default: path, or id]")
@click.option("--seed", type=int, help="Seed of the draw.  [default: random]")
@click.option(
    "--out",
    "output_directory",
    type=options.OUTPUT_DIRECTORY,
    required=True,
    help="The directory to write.",
)
def draw_sample(
    scores: Path | None,
    columns: ColumnMapping,
    images: Path | None,
    model_directory: Path | None,
    device: str,
    unit_count: int,
    label_all: bool,
    confirmed_positives: bool,
    labels: tuple[str, str] | None,
    id_column: str | None,
    output_directory: Path,
    **calibration_options: Any,
) -> None:
    """Draw a sample from unlabelled images or scores, and write the worklist to label.

    \b
    Example:
      demur site sample --scores slides.csv --unit image --units 1500 --target "ppv>=97%" \\
          --population "North laboratory" --out north
    """
    from demur_calibration.label_scope import describe_label_scope
    from demur_calibration.options import CalibrationOptions
    from demur_calibration.site_design import SiteDesign
    from demur_scoring.model.artifact import BUNDLED_MODEL_DIRECTORY, Model
    from demur_service.pipelines.site_directory import WORKLIST_FILE, SiteDirectory
    from demur_service.pipelines.site_sample import sample_images, sample_score_table

    if bool(scores) == bool(images):
        raise click.UsageError("give either --scores or --images")
    if label_all and confirmed_positives:
        raise click.UsageError("give either --label-all or --confirmed-positives")
    scope: LabelScope | None = "all" if label_all else None
    scope = "confirmed_positives" if confirmed_positives else scope
    design = SiteDesign.create(
        CalibrationOptions.from_options(**calibration_options), unit_count, scope
    )
    SiteDirectory.check_unused(output_directory)
    model = (
        Model.load(model_directory or BUNDLED_MODEL_DIRECTORY)
        if images or model_directory
        else None
    )
    labels = (model.labels[0], model.labels[1]) if model else labels
    if images and model:
        from demur_scoring.file_scorer import FileScorer

        with show_progress("Scoring") as on_progress:
            sample = sample_images(images, design, FileScorer(model, device), on_progress)
    else:
        assert scores
        sample = sample_score_table(scores, design, labels, id_column, columns)
    SiteDirectory.create(output_directory, sample, labels, model, id_column)
    negative, positive = labels or ("0", "1")
    click.echo(f"Sampled {unit_count:,} units, which give {len(sample.table):,} calibration rows.")
    worklist_path = output_directory / WORKLIST_FILE
    if confirmed_positives:
        click.echo(f"Write {positive} as the label of each confirmed positive in {worklist_path}.")
    else:
        click.echo(
            f"Label the {sample.needs_label.sum():,} {describe_label_scope(design.label_scope)} in "
            f"{worklist_path} as {negative}, {positive} or unknown."
        )
    click.echo("Give reviewers that file alone: the others hold the model's answers.")


@command.command("start")
@_REQUIRED_URL_OPTION
@click.option("--key-id", help="The site's client key.  [default: all keys of the deployment]")
@click.option("--deployment", help="The deployment to sample.  [default: the key's, or default]")
@options.target
@options.delta
@click.option(
    "--unit",
    type=click.Choice(["image", "patient"]),
    required=True,
    help="patient samples whole groups. image states that no two images are of one patient.",
)
@_UNITS_OPTION
@click.option("--rate", type=float, help="The probability that a unit is sampled.  [default: 1]")
@_POPULATION_OPTION
@_LABEL_ALL_OPTION
@click.option(
    "--store-images",
    is_flag=True,
    help="Required: consent to storing the sampled images' pixels for keep_images_s.",
)
@options.as_json
def start_sample(
    url: str,
    key_id: str | None,
    deployment: str | None,
    target: tuple[str, ...],
    delta: str | None,
    unit_count: int,
    as_json: bool,
    **fields: Any,
) -> None:
    """Start to sample a site's traffic in a running service.

    \b
    Example:
      demur site start --url http://127.0.0.1:8000 --key-id KEY_ID --unit patient --units 500 \\
          --target "fnr<=5%" --population "North laboratory" --store-images
    """
    from demur.client.site_client import SiteClient
    from demur_calibration.targets import parse_fraction

    if not fields["store_images"]:
        raise click.UsageError(
            "a site sample stores its images' pixels: consent with --store-images"
        )
    fields |= {"key": key_id, "target": target, "units": unit_count}
    fields["delta"] = parse_fraction(delta) if delta else None
    with SiteClient(url) as client:
        _print_state(client.start_site_sample(deployment, fields), url, as_json)


@command.command("status")
@click.argument("sample", required=False)
@_URL_OPTION
@_WORKLIST_OPTION
@options.as_json
def show_status(
    sample: str | None, url: str | None, worklist_path: Path | None, as_json: bool
) -> None:
    """Show how many units and labels remain. With --url and no SAMPLE, list the samples.

    \b
    Example:
      demur site status north
    """
    if not url:
        progress = _load_directory(sample).get_label_progress(worklist_path)
        click.echo(progress.model_dump_json(indent=2) if as_json else str(progress))
        return
    from demur.client.site_client import SiteClient

    with SiteClient(url) as client:
        if sample:
            _print_state(client.get_site_sample(sample), url, as_json)
        elif as_json:
            click.echo(client.list_site_samples().model_dump_json(indent=2))
        else:
            for state in client.list_site_samples().samples:
                click.echo(f"{state.id}  {state.status}  {state.population!r}")


@command.command("score")
@_SAMPLE_ARGUMENT
@_REQUIRED_URL_OPTION
@options.as_json
def score_sample(sample: str, url: str, as_json: bool) -> None:
    """Fit the site's input check on a complete sample, and queue the images to label.

    \b
    Example:
      demur site score ID --url http://127.0.0.1:8000
    """
    from demur.client.site_client import SiteClient

    with SiteClient(url) as client:
        _print_state(_check_job(client.run_site_step(sample, "score")), url, as_json)


@command.command("calibrate")
@_SAMPLE_ARGUMENT
@_URL_OPTION
@_WORKLIST_OPTION
@click.option(
    "--out",
    "output_path",
    type=options.OUTPUT_FILE,
    help="The certificate to write.  [default: SAMPLE/certificate.json; none with --url]",
)
@options.as_json
def calibrate_sample(
    sample: str,
    url: str | None,
    worklist_path: Path | None,
    output_path: Path | None,
    as_json: bool,
) -> None:
    """Certify the sample's targets once every label is there. Exit status 3 if they fail.

    \b
    Example:
      demur site calibrate north --worklist labelled.xlsx
    """
    if url:
        from demur.client.site_client import SiteClient

        if worklist_path:
            raise click.UsageError("with --url, the labels come from the service's review queue")
        with SiteClient(url) as client:
            state = _check_job(client.run_site_step(sample, "calibrate"))
            certificate = client.certificate(str(state.certificate))
        print_status(_NEXT_STEP_BY_STATUS["certified"].format(id=sample, url=url))
    else:
        certificate = _load_directory(sample).calibrate(open_attempt_log(), worklist_path)
        output_path = output_path or Path(sample, "certificate.json")
    if output_path:
        certificate.save(output_path)
        print_status(f"Wrote {output_path}")
    click.echo(certificate.to_json().rstrip() if as_json else str(certificate))


@command.command("activate")
@_SAMPLE_ARGUMENT
@_REQUIRED_URL_OPTION
@click.option("--deployment", required=True, help="The name under which the site is served.")
@options.as_json
def activate_sample(sample: str, url: str, deployment: str, as_json: bool) -> None:
    """Serve the sample's certificate in a deployment, and bind the site's key to it.

    \b
    Example:
      demur site activate ID --url http://127.0.0.1:8000 --deployment north
    """
    from demur.client.site_client import SiteClient

    with SiteClient(url) as client:
        _print_state(client.activate_site_sample(sample, deployment), url, as_json)


@command.command("cancel")
@_SAMPLE_ARGUMENT
@_REQUIRED_URL_OPTION
@options.as_json
def cancel_sample(sample: str, url: str, as_json: bool) -> None:
    """Stop sampling and labelling.

    \b
    Example:
      demur site cancel ID --url http://127.0.0.1:8000
    """
    from demur.client.site_client import SiteClient

    with SiteClient(url) as client:
        _print_state(client.cancel_site_sample(sample), url, as_json)


def _load_directory(sample: str | None) -> SiteDirectory:
    from demur_service.pipelines.site_directory import SiteDirectory

    if sample is None:
        raise click.UsageError("give a sample's directory, or --url")
    return SiteDirectory.load(Path(sample))


def _check_job(state: SiteSampleState) -> SiteSampleState:
    """Return `state`, or exit as the local command would if its job has failed."""
    if not (state.job and state.job.error):
        return state
    if state.job.error_code != NotCertifiable.code:
        raise BadInput(state.job.error)
    click.echo(f"demur: {state.job.error}", err=True)
    raise click.exceptions.Exit(EXIT_STATUSES[NotCertifiable])


def _print_state(state: SiteSampleState, url: str, as_json: bool) -> None:
    if as_json:
        click.echo(state.model_dump_json(indent=2))
        return
    lines = [
        f"Sample {state.id}: {state.status}",
        f"Sampled {state.unit}s: {state.sampled_units:,} of {state.units:,}.",
        state.status == "sampling"
        and state.closes_at
        and f"The last group closes at {state.closes_at:%F %T %Z}.",
        state.labels,
        state.problem or (state.job and state.job.error),
        state.activated_in and f"The deployment {state.activated_in} serves {state.certificate}.",
        _NEXT_STEP_BY_STATUS.get(state.status, "").format(id=state.id, url=url),
    ]
    click.echo("\n".join(str(line) for line in lines if line))
